"""`evaluation.env`: the keys of `env` that differ where scores are made."""

from typing import Any, TypeVar

from pydantic import ValidationError

from ..core.errors import suggest
from .fields import Section, explain

Env = TypeVar("Env", bound=Section)
_KEYS = (
    *("id", "kwargs", "wrappers", "fields", "mask", "max_episode_steps"),
    *("native", "metrics", "sticky_actions"),
)


def lay_over(env: Env, own: dict[str, Any]) -> Env:
    """The environment with evaluation's `own` keys. A `ValueError` names any that is wrong."""
    if not own:
        return env
    settings = env.model_dump()
    for name, value in own.items():
        if name not in _KEYS:
            raise ValueError(
                f"evaluation.env.{name}: is no key that may differ for evaluation."
                f"{suggest(name, _KEYS)} Those are {', '.join(_KEYS)}."
            )
        merges = name in ("kwargs", "metrics") and isinstance(value, dict)
        settings[name] = _merged(settings[name], value) if merges else value
    try:
        return env.model_validate(
            {name: one for name, one in settings.items() if one is not None or name == "mask"}
        )
    except ValidationError as error:
        problems = [(".".join(map(str, one["loc"])), one) for one in error.errors()]
        raise ValueError(
            "\n".join(explain(f"evaluation.env.{key}", one) for key, one in problems)
        ) from None


def _merged(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Merges by key at every depth. A `null` above takes its key out."""
    merged = dict(below)
    for key, value in above.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(below.get(key), dict):
            merged[key] = _merged(below[key], value)
        else:
            merged[key] = value
    return merged
