"""The types of configuration values, and the bases of sections and of an algorithm's options."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import to_jsonable_python

from ..core.errors import ConfigError, suggest
from ..core.figures import MAX_NAME_LENGTH, is_name
from .import_paths import ImportPath, is_import_path

PREFIX = "algorithm.kwargs."
_QUOTED = re.compile(r"'-?\d[\d_.e-]*'")


def _whole(value: Any) -> Any:
    """A float that is a whole number, as an int. YAML reads the count `2e6` as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"\s*[\d.]+\s*[A-Za-z]*\s*", value):  # ByteSize would drop the rest
        raise ValueError("should be a size such as 1.5 GiB, with no commas")
    return int(TypeAdapter(ByteSize).validate_python(value))


def _import_path_or(*built_in: str, any_word: bool = False) -> BeforeValidator:
    """Reads `NAME` or `{id: NAME, kwargs: {…}}`. With `any_word`, others check a bare name."""

    def read(value: Any) -> Any:
        value = {"id": value} if isinstance(value, str) else value
        if isinstance(value, dict) and value.keys() <= {"id", "kwargs"}:
            if "id" not in value:
                raise ValueError("has arguments, so set it to the name of what they are for too")
            name = str(value["id"])
            if name in built_in or is_import_path(name) or (any_word and name.isidentifier()):
                if json.loads(json.dumps(value, default=repr)) != value:  # as policy files keep it
                    raise ValueError("should have only text as keys, and only plain values")
                return value
        names = "".join(f"{name}, " for name in built_in) or "a built-in name, " * any_word
        raise ValueError(
            f"should be {names}my_module:name, or {{id: my_module:name, kwargs: {{…}}}}"
        )

    return BeforeValidator(read)


def or_words(kind: Any, *words: str) -> BeforeValidator:
    """For a union of a `kind` of value and some words, whose errors would name both branches."""
    adapter = TypeAdapter(kind)

    def read(value: Any) -> Any:
        if isinstance(value, str) and value.isalpha() and value not in words:
            raise ValueError(f"should be {' or '.join(words)}, if it is a word")
        return value if value is None or value in words else adapter.validate_python(value)

    return BeforeValidator(read)


def _function_or_dataset(value: Any) -> Any:
    if isinstance(value, str) and value.strip():
        return {"id": value}
    return _import_path_or().func(value)  # pyright: ignore


def _figure_name(text: str) -> str:
    if not is_name(name := text.removeprefix("info/")):
        raise ValueError(f"should be a name from info, of up to {MAX_NAME_LENGTH} characters")
    return name


_SHORTEST_FORM = PlainSerializer(lambda path: vars(path) if path.kwargs else path.id)

ImportPathField = Annotated[ImportPath, _import_path_or()]
_CORES = ["lstm", "gru", "attention", "linear", "hybrid"]
_OPTIMIZERS = ["adam", "soap", "adamw", "rmsprop", "sgd"]
AlgorithmName = Annotated[ImportPath, _import_path_or(any_word=True), _SHORTEST_FORM]
CoreName = Annotated[ImportPath, _import_path_or(*_CORES), _SHORTEST_FORM, Field(examples=_CORES)]
OptimizerName = Annotated[
    ImportPath, _import_path_or(*_OPTIMIZERS), _SHORTEST_FORM, Field(examples=_OPTIMIZERS)
]
Demonstrations = Annotated[ImportPath, BeforeValidator(_function_or_dataset), _SHORTEST_FORM]
FigureName = Annotated[str, AfterValidator(_figure_name)]
Count = Annotated[int, Field(strict=True, lt=2**63), BeforeValidator(_whole)]
Positive = Annotated[Count, Field(ge=1)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
Bytes = Annotated[Positive, BeforeValidator(_bytes)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    def replacing(self, values: Mapping[str, Any]) -> Self:
        """A copy with these values, by dotted key. They are not checked."""
        update: dict[str, Any] = {}
        for key, value in values.items():
            name, _, inner = key.partition(".")
            section = update.get(name, getattr(self, name))
            update[name] = section.replacing({inner: value}) if inner else value
        return self.model_copy(update=update)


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
        return model.model_validate_json(json.dumps({k: _whole(v) for k, v in kwargs.items()}))
    except ValidationError as error:
        raise ConfigError(explain(error, prefix)) from None


def option_defaults(model: type[Options]) -> dict[str, Any]:
    """As plain values, which a config can hold."""
    return {
        name: to_jsonable_python(field.get_default(call_default_factory=True))
        for name, field in model.model_fields.items()
        if not field.is_required()
    }


def explain(error: ValidationError, prefix: str = "", fields: Mapping[str, Any] = {}) -> str:
    """Pydantic's errors, as lines that name the key and the value. `fields` are by dotted key."""
    lines = []
    for problem in error.errors():
        key, kind = prefix + ".".join(map(str, problem["loc"])), problem["type"]
        text = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        text = text.replace("a valid tuple", "a list").replace("a valid array", "a list")
        if kind == "string_pattern_mismatch" and key in fields:
            text = f"should be {fields[key].description.split('. ')[0]}"
        line = f"{key.removesuffix('.')}: {text} (got {reprlib.repr(problem['input'])})"
        if kind == "missing":
            line = f"{key}: this is required"
        elif not key or any(one.startswith(f"{key}.") for one in fields):
            line = text  # about several keys, which it names
        elif kind in ("int_type", "float_type") and _QUOTED.fullmatch(repr(problem["input"])):
            line += ". In quotes, a number is text."
        lines.append(line)
    return "\n".join(lines)


def built_in(name: str) -> Any:
    """The field of a part whose default is this built-in one."""
    return Field(default=name, validate_default=True)
