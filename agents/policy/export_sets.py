"""Sets in an ONNX graph, whose inputs and outputs have the environment's form.

It does in tensors what `core/sets.py` does for an actor, but leaves each item in its row.
"""

import torch
from torch import Tensor

from ...core.experience import ACTION
from ...core.leaves import MASK, ItemSet
from ...core.spec import EnvSpec
from ..tensors import Tensors
from .sizes import ABSENT


def open_sets(spec: EnvSpec, rows: Tensors) -> Tensors:
    """`[batch, ...]` rows with each set's flags, and one more absent row so that none is empty."""
    opened = rows.copy()
    for items in spec.sets:
        opened[items.column] = _with_blank(_presence(spec, items, rows))
        opened |= {leaf.name: _with_blank(rows[leaf.name]) for leaf in spec.leaves_of(items)}
    return opened


def _with_blank(table: Tensor) -> Tensor:
    return torch.cat([table, table.new_zeros(table.shape[0], 1, *table.shape[2:])], 1)


def _presence(spec: EnvSpec, items: ItemSet, rows: Tensors) -> Tensor:
    if items.flags is not None:
        return rows[spec.leaf_at(items.flags).name].bool()
    filled = []
    for leaf in spec.leaves_of(items):
        table = _with_blank(rows[leaf.name])  # ONNX Runtime cannot reshape an empty one
        differs = (table if table.is_floating_point() else table.double()) != items.padding
        filled.append(differs[..., None].flatten(2))
    return torch.cat(filled, 2).any(2)[:, :-1]


class Picks:
    """Between the environment's actions and the agent's, for `[batch, ...]` rows."""

    def __init__(self, spec: EnvSpec, rows: Tensors) -> None:
        assert spec.picked
        self._present, self._further = _presence(spec, spec.picked, rows), spec.further_actions
        count, room = self._present.shape
        self.room = torch.ones_like(self._present, dtype=torch.long).sum(1)
        """`[batch]` numbers of rows, as a tensor since the exporter cannot multiply by a size."""
        allowed = rows.get(MASK)
        if allowed is None:
            allowed = torch.ones(count, room + self._further, dtype=torch.bool)
        items, further = allowed.split([room, self._further], 1)
        items = _with_blank(self._present & items)
        self.no_choice = ~torch.cat([further, items], 1).any(1, keepdim=True)
        self._first_allowed = _with_blank(allowed).float().argmax(1, keepdim=True)
        self.mask = torch.cat([further, self.no_choice, items], 1)
        """The agent's, for the rows of `open_sets`."""

    def for_env(self, decision: Tensors) -> Tensors:
        """A `[batch, 1, ...]` decision, with its action and its outputs for each action."""
        own, further = decision[ACTION], self._further
        action = torch.where(own < further, own + self.room[:, None], own - (further + 1))
        ordered = decision | {ACTION: action.where(own != further, self._first_allowed)}
        forced = self.no_choice & (torch.arange(self._present.shape[1]) == self._first_allowed)
        for name in sorted(decision.keys() & ABSENT.keys()):
            values = decision[name][:, 0]
            absent = values[:, further : further + 1].where(forced, ABSENT[name])
            items = values[:, further + 1 : -1].where(self._present, absent)
            ordered[name] = torch.cat([items, values[:, :further]], 1)[:, None]
        return ordered
