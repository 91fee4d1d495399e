"""From random play to what `check` says of sets, and the settings of `env.sets` that would fit."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..configs.sets import SetConfig, field_name
from ..configs.yaml_text import flow_yaml
from ..core.experience import Arrays
from ..core.leaves import MASK, ItemSet, Leaf
from ..core.sets import presence, rooms
from ..core.spec import EnvSpec
from ..envs.batched import Step

_KEPT_BYTES = 2**24
_LEAST_ROWS = 4  # of a table that could be a set
_MOST_FURTHER = 3  # actions beyond a table's rows, for those to look like its indices
_BOARD_VALUES = 3  # as for an empty cell and two sides' pieces
_FLAG_NAMES = re.compile("presen|valid|exist|active|alive|mask", re.IGNORECASE)


class Sample:
    """An even sample of the observations in which a player acts, without their images."""

    def __init__(self, spec: EnvSpec) -> None:
        self._names = [one.name for one in spec.game_leaves if one.height_axis is None]
        self._names += [MASK] * spec.has_masks
        self._kept: list[Arrays] = []
        self._steps, self._stride, self._bytes = 0, 1, 0

    def add(self, step: Step) -> None:
        self._steps += 1
        if (self._steps - 1) % self._stride:
            return
        acts = ~step.last[:, None].repeat(step.reward.shape[1], 1)
        if MASK in step.observation:
            acts &= step.observation[MASK].any(-1)
        self._kept.append(rows := {name: step.observation[name][acts] for name in self._names})
        self._bytes += sum(one.nbytes for one in rows.values())
        if self._bytes > _KEPT_BYTES:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
            self._bytes //= 2

    def columns(self) -> Arrays:
        """`[observation, ...]` arrays."""
        return {name: np.concatenate([one[name] for one in self._kept]) for name in self._names}


def describe_sets(spec: EnvSpec, seen: Arrays) -> Iterator[dict[str, Any]]:
    for items in spec.sets:
        counts = presence(spec, items, seen).sum(-1)
        flags = spec.leaf_at(items.flags) if items.flags else None
        absent = f"a row of {items.padding:g} is padding"
        if flags:
            absent = "a Sequence" if flags.sequence else f"{flags.name} marks its items"
        yield {
            "name": items.name,
            "form": absent,
            "room": rooms(spec)[items.name],
            "items": {"least": int(min(counts)), "mean": counts.mean(), "most": int(max(counts))},
            "pick": items.pick,
            "further_actions": spec.further_actions if items.pick else None,
        }


def format_set(found: dict[str, Any]) -> str:
    further = found["further_actions"]
    others = {0: "", 1: ", or is the last and no item"}
    picks = "picks one" + others.get(further, f", or is one of the last {further}, which are none")
    return (
        "set {name}: {form}, with room for {room:,} items; seen {least:,} to {most:,}, and "
        "{mean:.1f} on average; the action {picks}"
    ).format(**found, **found["items"], picks=picks if found["pick"] else "picks none")


def advise_on_sets(
    spec: EnvSpec, named: dict[str, SetConfig], seen: Arrays
) -> Iterator[tuple[list[Leaf], str]]:
    """Each warning, with the leaves that it is about."""
    free = [one for one in spec.plain_leaves if one.name in seen and one.shape]
    free = [one for one in free if (spec.mask_source, spec.mask_key) != ("observation", one.path)]
    for items in spec.sets:
        beside = [one for one in free if one.shape[0] == rooms(spec)[items.name]]
        free = [one for one in free if one not in beside]
        yield from (([], text) for text in _on_set(spec, items, named, beside, seen))
    can_pick = not spec.picked
    for rows in dict.fromkeys(one.shape[0] for one in free if one.shape[0] >= _LEAST_ROWS):
        group = [one for one in free if one.shape[0] == rows]
        pick = can_pick and not spec.action_tree and 0 <= spec.actions - rows <= _MOST_FURTHER
        if text := _on_tables(spec, sorted(group, key=_rank), pick, seen):
            can_pick &= not pick
            yield group, text


def _rank(leaf: Leaf) -> tuple[bool, bool]:
    """Tables of numbers come first, since their padding is the easiest to tell."""
    return len(leaf.shape) != 2, bool(leaf.sizes)


def _on_tables(spec: EnvSpec, group: list[Leaf], pick: bool, seen: Arrays) -> str | None:
    """For plain leaves with equally many rows. With `pick`, the actions could be their indices."""
    flags = next((one for one in group if _is_flags(one, seen)), None)
    if not (tables := [one for one in group if one is not flags]):
        return None
    first, *others = tables
    values, is_table = seen[first.name], len(first.shape) == 2
    if len(np.unique(values)) <= _BOARD_VALUES or len(first.shape) > 2:
        return None
    filler = _filler(values) if is_table else None
    varies = filler is not None or (flags and (is_table or others))
    if not (varies or (pick and (is_table or others))):
        return None
    entry: dict[str, Any] = {"pick": True} if pick else {}
    if flags:
        entry["present"] = field_name(flags.path)
    elif filler is not None:
        absent = _rows_of(values, filler)
        others = [one for one in others if _rows_of(seen[one.name], filler)[absent].all()]
        entry |= {"padding": filler} if filler else {}
    entry |= {"fields": [field_name(one.path) for one in others]} if others else {}
    signs = ["rows that look like padding"] * bool(varies)
    signs += [f"{values.shape[1]:,} rows for {spec.actions:,} actions"] * pick
    return (
        f"{first.name} has {', and '.join(signs)}, and the network learns each row apart. If its "
        f"rows are items in no order{', and an action picks one' * pick}, set "
        f"{_setting(field_name(first.path), entry)}."
    )


def _on_set(
    spec: EnvSpec, items: ItemSet, named: dict[str, SetConfig], beside: list[Leaf], seen: Arrays
) -> Iterator[str]:
    """`beside` are the plain leaves with as many rows as the set has room for."""
    name, config = items.name, named.get(items.name, SetConfig())
    key, first, room = f"env.sets.{name}", spec.leaves_of(items)[0], rooms(spec)[name]
    present = presence(spec, items, seen)
    most = int(present.sum(-1).max())
    if not most:
        yield f"{name} never had an item in random play, so the agent may learn nothing from it."
        return
    filler = None if items.flags or len(first.shape) < 2 else _filler(seen[first.name])
    if filler is not None and present[_rows_of(seen[first.name], filler)].any():
        fix = f"set {key}.padding={filler:g}"
        if filler == items.padding:
            fix = f"give its other fields that value there too, or name flags in {key}.present"
        yield f"Rows of {name} that are all {filler:g} count as items. If they are padding, {fix}."
    flags = None if items.flags else next((one for one in beside if _is_flags(one, seen)), None)
    if flags and ((seen[flags.name] != 0) != present).any():
        yield (
            f"{flags.name} marks other rows than those of {name} that count as items. If it says "
            f"which are there, set {key}.present={field_name(flags.path)}."
        )
    if others := [field_name(one.path) for one in beside if one is not flags]:
        fix = f"set '{key}.fields={flow_yaml([*config.fields, *others])}'"
        yield (
            f"As many rows as {name} has are in {', '.join(others)}, and the network cannot tell "
            "which belongs to which item. If they describe its items, "
            f"{'move them into the items of the Sequence' if first.sequence else fix}."
        )
    unstated = first.sequence and items.pick and config.further_actions is None
    if unstated and not items.masked and 0 < room - most <= _MOST_FURTHER:
        yield (
            f"{name} never had more than {most:,} items, and there are {spec.actions:,} actions. "
            f"If the last ones are no items, set {key}.further_actions to their number, and else "
            "to 0. Until then the agent never takes them."
        )
    if not (spec.picked or spec.action_tree or "pick" in config.model_fields_set):
        further = _further_actions(spec, present, seen.get(MASK), bool(first.sequence))
        if further is not None:
            entry = config.model_dump(exclude_defaults=True) | {"pick": True}
            entry |= {"further_actions": further} if further and first.sequence else {}
            yield (
                f"The actions could be the indices of {name}, which the agent cannot tell in a "
                f"set. If they are, set {_setting(name, entry)}."
            )


def _further_actions(
    spec: EnvSpec, present: np.ndarray, mask: np.ndarray | None, sequence: bool
) -> int | None:
    """How many actions would follow a set's items. None if the others are unlike its indices."""
    if not sequence:
        further = spec.actions - present.shape[-1]
        return further if 0 <= further <= _MOST_FURTHER else None
    counts = present.sum(-1)
    if counts.max() > spec.actions:
        return None
    if mask is None or mask.all():
        return 0
    beyond = np.flatnonzero((mask & (np.arange(spec.actions) >= counts[:, None])).any(0))
    further = spec.actions - int(beyond.min(initial=spec.actions))
    return further if further <= min(_MOST_FURTHER, spec.actions - counts.max()) else None


def _filler(tables: np.ndarray) -> float | None:
    """The value that fills some rows of `[n, row, feature]` tables, if the others look like items.

    Those of a picture of a few things are mostly background too.
    """
    even = (tables == tables[..., :1]).all(-1)
    if tables.shape[-1] < 2 or even.all() or not even.any():
        return None
    values, counts = np.unique(tables[even][:, 0], return_counts=True)
    filler = values[counts.argmax()]
    absent = _rows_of(tables, filler)
    dense = (tables[~absent] != filler).mean() > 1 / 3
    # Rows of a few small integers are even by chance, but not mostly with one value.
    return float(f"{filler:.7g}") if dense and counts.max() > 0.9 * counts.sum() else None


def _rows_of(tables: np.ndarray, value: float) -> np.ndarray:
    """`[n, row]` flags of the rows that hold nothing but this value."""
    return (tables == value).reshape(*tables.shape[:2], -1).all(-1)


def _is_flags(leaf: Leaf, seen: Arrays) -> bool:
    named = len(leaf.shape) == 1 and _FLAG_NAMES.search(field_name(leaf.path))
    return bool(named) and np.unique(seen[leaf.name]).tolist() == [0, 1]


def _setting(name: str, entry: dict[str, Any]) -> str:
    return f"'env.sets.{name}={flow_yaml(entry)}'"
