"""Observations that are sets, between an environment's form and the agent's.

An environment has a table with a row for each item that there is room for, and its actions count
those rows, with any further actions after them. The agent gets only the items that are there, side
by side. Its actions are the further ones, then one for when nothing else is legal, and then the
items. So nothing in the agent depends on the room.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .action_space import ActionSpace
from .leaves import MASK, ItemSet, Leaf
from .spec import EnvSpec

_Arrays = dict[str, np.ndarray]
_NARROWEST = 4


def presence(spec: EnvSpec, items: ItemSet, observation: _Arrays) -> np.ndarray:
    """`[..., row]` flags of the rows that hold an item, from `[..., *leaf.shape]` columns."""
    if items.flags is not None:
        return observation[spec.leaf_at(items.flags).name] != 0
    leaves = spec.leaves_of(items)
    first = observation[leaves[0].name]
    present = np.zeros(first.shape[: first.ndim - len(leaves[0].item.shape)], bool)
    for leaf in leaves:  # ten times as quick as `any`, for short rows
        filled = np.flatnonzero(observation[leaf.name] != items.padding)
        present.ravel()[filled // math.prod(leaf.item.shape)] = True
    return present


def legal_picks(spec: EnvSpec, observation: _Arrays) -> np.ndarray:
    """The environment's mask, if it has one, without the rows that hold no item.

    An environment needs some action. So if that leaves none, it is the first that the mask allows.
    """
    assert spec.picked
    return _legal(spec, presence(spec, spec.picked, observation), observation.get(MASK))


def _legal(spec: EnvSpec, present: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """The mask may count more rows than `present` has, and those hold no item."""
    room, further = present.shape[-1], spec.further_actions
    legal = np.zeros((*present.shape[:-1], room + further) if mask is None else mask.shape, bool)
    legal[..., :room], legal[..., legal.shape[-1] - further :] = present, True
    legal &= True if mask is None else mask
    if (stuck := ~legal.any(-1)).any():
        allowed = ~legal[stuck] if mask is None else mask[stuck]
        legal[stuck] = allowed & (allowed.cumsum(-1) == 1)
    return legal


class Gathered(NamedTuple):
    """Observations in the agent's form."""

    rows: _Arrays
    actions: np.ndarray | None  # [..., action]: the environment's for each of the agent's


def gather_items(spec: EnvSpec, observation: _Arrays) -> Gathered:
    """`[batch, player, ...]` columns with each set's items side by side, and blanks after them."""
    unseen = {leaf.name for leaf in spec.leaves} - {leaf.name for leaf in spec.plain_leaves}
    rows, actions = {name: one for name, one in observation.items() if name not in unseen}, None
    for items in spec.sets:
        present = presence(spec, items, observation)
        leading, room = present.shape[:-1], present.shape[-1]
        places = np.flatnonzero(present)
        counts = np.bincount(places // room, minlength=math.prod(leading))
        # A power of two, so that an inference server can join most requests.
        width = max(_NARROWEST, 1 << int(counts.max(initial=1) - 1).bit_length())
        rows[items.column] = filled = np.arange(width) < counts.reshape(*leading, 1)
        for leaf in spec.leaves_of(items):
            table = observation[leaf.name].reshape(-1, *leaf.item.shape)
            rows[leaf.name] = _spread(table.take(places, 0), filled)
        if items.pick:
            legal = _legal(spec, present, observation.get(MASK))
            picks = _spread(legal[..., :room].ravel()[places], filled)
            further = legal[..., (end := legal.shape[-1] - spec.further_actions) :]
            stuck = legal.any(-1) & ~(picks.any(-1) | further.any(-1))
            rows[MASK] = np.concatenate([further, np.expand_dims(stuck, -1), picks], -1)
            beyond = np.broadcast_to(np.arange(end, legal.shape[-1]), further.shape)
            parts = beyond, legal.argmax(-1)[..., None], _spread(places % room, filled)
            actions = np.concatenate(parts, -1)
    return Gathered(rows, actions)


def _spread(values: np.ndarray, filled: np.ndarray) -> np.ndarray:
    spread = np.zeros(filled.shape + values.shape[1:], values.dtype)
    spread[filled] = values
    return spread


def agent_actions(spec: EnvSpec, rows: _Arrays) -> ActionSpace:
    """The space of the agent's actions, for rows in its form."""
    return ActionSpace.discrete(rows[MASK].shape[-1]) if spec.picked else spec.action_space


def rooms(spec: EnvSpec) -> dict[str, int]:
    """The most items of each set, by its name."""
    return {items.name: spec.leaves_of(items)[0].shape[0] for items in spec.sets}


def with_rows(leaf: Leaf, rows: int) -> Leaf:
    """A set's table, flags or mask, with so many rows."""
    # Flags may be categories, which then have a start and a size for each row.
    each = {"starts": leaf.starts[:1] * rows, "sizes": leaf.sizes[:1] * rows}
    return replace(leaf, shape=(rows, *leaf.shape[1:]), **{} if leaf.in_set else each)


def as_tables(spec: EnvSpec, like: EnvSpec) -> EnvSpec:
    """The spec with a table padded with zeros for each `Sequence` that is such a table in `like`.

    A `Sequence` is read into just that, unless some category begins elsewhere than at 0.
    """
    for items in spec.sets:
        table, leaves = replace(items, flags=None), spec.leaves_of(items)
        if leaves[0].sequence and table in like.sets and not any(one.blank.any() for one in leaves):
            sets = tuple(table if one == items else one for one in spec.sets)
            kept = tuple(one for one in spec.leaves if one.path != items.flags)
            spec = replace(spec, leaves=kept, sets=sets)
    return spec


def resized(spec: EnvSpec, room: Mapping[str, int]) -> EnvSpec:
    """The spec of a larger or smaller instance, in which these sets have so many rows."""
    now, before = rooms(spec), spec.leaves  # two sets may share their flags
    for items in spec.sets:
        if not (change := room.get(items.name, now[items.name]) - now[items.name]):
            continue
        paths = {*items.paths, items.flags}
        if items.pick and spec.mask_source == "observation":
            paths.add(spec.mask_key)
        leaves = [
            with_rows(old, old.shape[0] + change) if one.path in paths else one
            for old, one in zip(before, spec.leaves, strict=True)
        ]
        spec = replace(spec, leaves=tuple(leaves), actions=spec.actions + change * items.pick)
        if items.pick and (team := spec.team):
            counts = tuple(count + change for count in team.seat_actions)
            spec = replace(spec, team=replace(team, seat_actions=counts))
    return spec
