"""`env.sets`, and its entries."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ..core.errors import suggest
from ..core.sets import rooms
from ..core.spec import EnvSpec
from ..core.trees import Path
from .fields import Count, Number, Positive, Section

MAX_ITEMS = 2**16
WHOLE = "observation"  # the name of a bare observation


class SetConfig(Section):
    pick: bool = False
    """Whether the action is the index of one of its items."""
    further_actions: Annotated[Count, Field(ge=0)] | None = None
    """How many of the last actions are no items. `null` is those beyond a table's rows, and none
    for a `Sequence`."""
    max_items: Annotated[Positive, Field(le=MAX_ITEMS)] | None = None
    """The most items in a `Sequence` that is not picked from. `null` is 1,024, or fewer of large
    items."""
    padding: Number | None = None
    """The value that fills a table's rows without an item. `null` is 0."""
    present: Annotated[str, Field(min_length=1)] | None = None
    """A field with a flag for each row that holds an item, which then counts in place of
    `padding`."""
    fields: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Further fields that have a row for each of the same items."""


def field_name(path: Path) -> str:
    """The name of a part of the observation in `env.sets`."""
    return "/".join(map(str, path)) or WHOLE


def named_sets(spec: EnvSpec) -> dict[str, dict[str, Any]]:
    """The value of `env.sets` that finds an agent's sets, in an instance of any size."""
    named = {}
    for items in spec.sets:
        passes = bool(spec.team and spec.team.takes_turns)
        entry: dict[str, Any] = {"pick": True, "further_actions": spec.further_actions - passes}
        named[items.name] = entry = entry if items.pick else {}
        if spec.leaves_of(items)[0].sequence:
            entry |= {} if items.pick else {"max_items": rooms(spec)[items.name]}
            continue
        names = [*map(field_name, items.paths)]
        if others := [one for one in names if not f"{one}/".startswith(f"{items.name}/")]:
            entry["fields"] = others
        if items.flags is not None:
            entry["present"] = field_name(items.flags)
        elif items.padding or not items.masked:  # left unstated, its mask is checked
            entry["padding"] = items.padding
    return named


def set_configs(spec: EnvSpec) -> dict[str, SetConfig]:
    return {name: SetConfig(**entry) for name, entry in named_sets(spec).items()}


def _explained(value: Any) -> Any:
    """Refuses the likely ways to miswrite `env.sets`, with the right one."""
    if not isinstance(value, dict):
        first = value[0] if value and isinstance(value, list | tuple) else value
        name = first if isinstance(first, str) else "NAME"
        raise ValueError(f"should give each name its settings: {_forms(name)}")
    for name, entry in value.items():
        if name in SetConfig.model_fields and not isinstance(entry, dict | SetConfig):
            raise ValueError(f"{name} belongs under a field's name, or {WHOLE} for a bare one")
        if not isinstance(entry, dict | SetConfig):
            raise ValueError(f"{name} should have its settings: {_forms(name)}")
        keys = SetConfig.model_fields
        for key in entry.keys() - keys.keys() if isinstance(entry, dict) else ():
            hint = suggest(str(key), keys) or f" Its keys are {', '.join(keys)}."
            raise ValueError(f"{name} has the unknown key {key}.{hint}")
    return value


def _forms(name: str) -> str:
    return f"{{{name}: {{pick: true}}}} if the action is an item's index, and else {{{name}: {{}}}}"


Sets = Annotated[dict[Annotated[str, Field(min_length=1)], SetConfig], BeforeValidator(_explained)]
