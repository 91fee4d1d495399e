"""`env.sets`, and its entries."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ..core.errors import suggest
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
