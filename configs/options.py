"""An algorithm's own options: the base of their model, and their validation."""

import json
from typing import Any, get_args

from pydantic import ConfigDict, ValidationError
from pydantic_core import to_jsonable_python

from ..core.errors import ConfigError, suggest
from .fields import Section, explain, whole

PREFIX = "algorithm.kwargs."


class Options(Section):
    """Typed fields with defaults, each followed by its docstring. It is a pydantic model."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


def validate_options(
    model: type[Options], kwargs: dict[str, Any], prefix: str = PREFIX, owner: str = "algorithm"
) -> Options:
    """The options, checked. One that cannot be null goes back to its default if it is."""
    fields = model.model_fields
    nullable = {name for name in fields if type(None) in get_args(fields[name].annotation)}
    kwargs = {name: one for name, one in kwargs.items() if one is not None or name in nullable}
    for name in kwargs.keys() - fields.keys():
        known = f" Its options are {', '.join(fields)}." * bool(fields)
        hint = suggest(name, fields) or known or " It has none."
        raise ConfigError(f"{prefix}{name}: unknown option of this {owner}.{hint}")
    try:
        # As JSON, where a strict model still takes a list for a tuple.
        return model.model_validate_json(json.dumps({k: whole(v) for k, v in kwargs.items()}))
    except ValidationError as error:
        problems = [
            explain(prefix + ".".join(map(str, problem["loc"])), problem)
            for problem in error.errors()
        ]
        raise ConfigError("\n".join(problems)) from None


def option_defaults(model: type[Options]) -> dict[str, Any]:
    """As plain values, which a config can hold."""
    return {
        name: to_jsonable_python(field.get_default(call_default_factory=True))
        for name, field in model.model_fields.items()
        if not field.is_required()
    }
