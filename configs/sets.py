"""An entry of `env.sets`."""

from typing import Annotated

from pydantic import Field

from .fields import Count, Number, Positive, Section

MAX_ITEMS = 2**16


class SetConfig(Section):
    pick: bool = False
    """Whether the action is the index of one of its items."""
    further_actions: Annotated[Count, Field(ge=0)] | None = None
    """How many of the last actions are no items. `null` is those beyond a table's rows, and none
    for a `Sequence`."""
    max_items: Annotated[Positive, Field(le=MAX_ITEMS)] | None = None
    """The most items in a `Sequence` that is not picked from. `null` is 1,024, or fewer of large
    items."""
    padding: Number = 0.0
    """The value that fills a table's rows without an item."""
    present: Annotated[str, Field(min_length=1)] | None = None
    """A field with a flag for each row that holds an item, which then counts in place of
    `padding`."""
    fields: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Further fields that have a row for each of the same items."""
