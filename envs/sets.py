"""Finds an observation's sets: each `Sequence`, and the padded tables that `env.sets` names."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..configs.sets import MAX_ITEMS, SetConfig, field_name
from ..core.errors import BadValueError, ConfigError, suggest
from ..core.experience import Arrays
from ..core.leaves import MASK, InSequence, ItemSet, Leaf
from ..core.sets import legal_picks, presence, resized, rooms
from ..core.spec import EnvSpec
from ..core.trees import Path

_FLAGS = "qtroupe present"  # the last key of a `Sequence`'s flags
# A step copies the whole room, so large items get less of it.
_USUAL_ROOM, _LEAST_ROOM, _ROOM_BYTES = 1024, 32, 2**17
_TELLING_STEPS = 16


def sequence_leaves(path: Path, stacked: bool, item: list[Leaf]) -> list[Leaf]:
    """The tables for a `Sequence` whose items have these leaves, and then their flags."""
    size = sum(math.prod(leaf.shape) * leaf.numpy_dtype.itemsize for leaf in item)
    room = min(_USUAL_ROOM, max(_LEAST_ROOM, _ROOM_BYTES // size))
    places = [InSequence(path, leaf.path[len(path) :], stacked) for leaf in item]
    tables = [
        replace(leaf, shape=(room, *leaf.shape), in_set=True, sequence=place)
        for leaf, place in zip(item, places, strict=True)
    ]
    counted = replace(places[0], counts=True, beside=tuple(one.inner for one in places[1:]))
    return [*tables, Leaf((*path, _FLAGS), (room,), "bool", in_set=True, sequence=counted)]


def with_sets(spec: EnvSpec, named: Mapping[str, SetConfig]) -> EnvSpec:
    """The spec with its `sets`, or a ConfigError if `env.sets` does not fit its spaces."""
    places = {name: _find(spec, f"env.sets.{name}", name) for name in named}
    sequences = [leaf.sequence.path for leaf in spec.leaves if leaf.sequence]
    places |= {field_name(path): path for path in sequences if path not in places.values()}
    if sum(one.pick for one in named.values()) > 1:
        raise ConfigError("env.sets: an action picks from one set, so only one can have pick")
    # In the order of the space, so that the order of the keys changes no network.
    for name in sorted(places, key=lambda name: _under(spec, places[name])[0][0]):
        add = _with_sequence if places[name] in sequences else _with_table
        spec = add(spec, f"env.sets.{name}", places[name], named.get(name, SetConfig()))
    return spec


def rests_on_defaults(spec: EnvSpec, named: Mapping[str, SetConfig]) -> bool:
    """Whether the environment has a mask, and no setting says which of its actions are items."""
    if not (spec.picked and spec.mask_source):
        return False
    config = named[spec.picked.name]
    if spec.leaves_of(spec.picked)[0].sequence:
        return config.further_actions is None
    return config.padding is None and not config.present


def with_masked_set(spec: EnvSpec, seen: Arrays) -> EnvSpec:
    """The spec whose picked set is `masked`, if the environment's own masks in these
    `[step, ...]` columns follow its items. Another kind of mask may allow any row without one."""
    assert spec.picked
    present = presence(spec, spec.picked, seen)
    mask, counts = seen[MASK][:, : present.shape[1]], present.sum(1, keepdims=True)
    forbids = ~(present | mask).all(1)
    allowed, rows = (mask > present)[forbids], np.arange(present.shape[1])
    if spec.leaves_of(spec.picked)[0].sequence:  # neither a further action, nor the next item
        arbitrary = (allowed & (rows < counts.max()) & (rows != counts[forbids])).any()
    else:
        arbitrary = (allowed.sum(1) > 1).any() and (present > mask).any()
    masked = bool(forbids.sum() >= _TELLING_STEPS and not arbitrary)
    sets = (replace(one, masked=masked and one.pick) for one in spec.sets)
    return replace(spec, sets=tuple(sets))


def checked_picks(spec: EnvSpec, observation: Arrays, last: np.ndarray) -> np.ndarray:
    """`legal_picks` for `[batch, ...]` columns, of which the `last` rows end their episodes.

    For a `masked` set, it raises BadValueError if the environment's mask allows one row without an
    item, and forbids another. That row then has a meaning, and the agent would never choose it.
    """
    items, legal, mask = spec.picked, legal_picks(spec, observation), observation.get(MASK)
    if not (items and items.masked) or mask is None or not (lost := mask > legal).any():
        return legal
    absent = ~presence(spec, items, observation)
    singled = lost.any(-1) & (absent > mask[..., : absent.shape[-1]]).any(-1)
    singled = np.transpose(np.transpose(singled) & ~last)
    if not singled.any():
        return legal
    row, key = int(lost[singled][0].argmax()), f"env.sets.{items.name}"
    allows = f"{spec.mask_name} allows the action {row + spec.action_start}"
    if items.flags is None:
        raise BadValueError(
            f"{allows}, whose row of {items.name} is all zeros, and so counts as padding. If it is "
            f"an item, name a field of flags in {key}.present, or pad with another value and set "
            f"{key}.padding to that. If it is none, set {key}.padding=0."
        )
    raise BadValueError(
        f"{allows}, and {items.name} has only {(~absent)[singled][0].sum()} items. "
        + (
            f"If the last actions are no items, such as a wait, set {key}.further_actions="
            f"{spec.actions - row}, or to their number if there are more."
            if lost[singled][0, row:].all() or not mask[singled][0, row - 1]
            else "If it opens a new item, show a blank one for it in the Sequence."
        )
        + f" If it means nothing, set {key}.further_actions=0."
    )


def _under(spec: EnvSpec, path: Path) -> list[tuple[int, Leaf]]:
    return [(i, leaf) for i, leaf in enumerate(spec.leaves) if leaf.path[: len(path)] == path]


def _find(spec: EnvSpec, key: str, name: str) -> Path:
    ends = [leaf.sequence.path if leaf.sequence else leaf.path for leaf in spec.leaves]
    known = {field_name(end[:depth]): end[:depth] for end in ends for depth in range(len(end) + 1)}
    known |= {field_name(end[:1]): end[:1] for end in ends}  # a field may be called "observation"
    if name not in known:
        raise ConfigError(
            f"{key}: the observation has no {name}.{suggest(name, known)} It has "
            f"{', '.join(known)}."
        )
    return known[name]


def _with_sequence(spec: EnvSpec, key: str, path: Path, config: SetConfig) -> EnvSpec:
    for name in ("padding", "present", "fields"):
        if getattr(config, name):  # a padding of 0 may come from a policy for a table
            raise ConfigError(f"{key}.{name}: is for a padded table, and this is a Sequence")
    *tables, flags = (leaf.path for _, leaf in _under(spec, path))
    items = ItemSet(field_name(path), tuple(tables), flags)
    spec = replace(spec, sets=(*spec.sets, items))
    room = config.max_items or rooms(spec)[items.name]
    if config.pick:
        if config.max_items:
            raise ConfigError(
                f"{key}.max_items: follows from the actions here. If the last of those are no "
                "items, give their number as further_actions."
            )
        room = max(1, _actions(spec, key) - (config.further_actions or 0))
    return _picking(resized(spec, {items.name: room}), key, config)


def _with_table(spec: EnvSpec, key: str, path: Path, config: SetConfig) -> EnvSpec:
    if config.max_items:
        raise ConfigError(f"{key}.max_items: is for a Sequence, and a table has its rows")
    flags = _find(spec, f"{key}.present", config.present) if config.present else None
    parts = [path, *(_find(spec, f"{key}.fields", name) for name in config.fields)]
    others = flags, spec.mask_key if spec.mask_source == "observation" else None
    found = dict(one for part in parts for one in _under(spec, part) if one[1].path not in others)
    tables = [found[index] for index in sorted(found)]
    if not tables:
        raise ConfigError(f"{key}: names only flags. Name the table with the items' numbers.")
    rows = tables[0].shape[:1]
    for leaf in tables:
        if leaf.in_set:
            raise ConfigError(f"{key}: {leaf.name} belongs to another set")
        if not rows or leaf.shape[:1] != rows or rows[0] > MAX_ITEMS:
            raise ConfigError(
                f"{key}: {leaf.name} has the shape {leaf.shape}. Each array of a set should have "
                f"one row for each item, and as many as the others, up to {MAX_ITEMS:,}."
            )
    if flags is not None and [(one.path, one.shape) for _, one in _under(spec, flags)] != [
        (flags, rows)
    ]:
        raise ConfigError(f"{key}.present: {config.present} should have the shape {rows}")
    leaves = tuple(_as_table(key, leaf) if leaf in tables else leaf for leaf in spec.leaves)
    items = ItemSet(
        field_name(path), tuple(one.path for one in tables), flags, config.padding or 0.0
    )
    return _picking(replace(spec, leaves=leaves, sets=(*spec.sets, items)), key, config)


def _as_table(key: str, leaf: Leaf) -> Leaf:
    rows, each = leaf.shape[0], math.prod(leaf.shape[1:])
    starts, sizes = leaf.starts[:each], leaf.sizes[:each]
    if (starts * rows, sizes * rows) != (leaf.starts, leaf.sizes):
        raise ConfigError(f"{key}: the rows of {leaf.name} should have the same categories")
    return replace(leaf, starts=starts, sizes=sizes, in_set=True)


def _actions(spec: EnvSpec, key: str) -> int:
    if spec.action_tree:
        raise ConfigError(
            f"{key}.pick: needs a Discrete action, which is the item's index. To choose more about "
            "the item, give each such choice a row, or a step of its own."
        )
    return spec.actions


def _picking(spec: EnvSpec, key: str, config: SetConfig) -> EnvSpec:
    """The spec in which the action picks from its last set, if the config says so."""
    *others, items = spec.sets
    if not config.pick:
        if config.further_actions:
            raise ConfigError(f"{key}.further_actions: needs pick")
        return spec
    actions, room = _actions(spec, key), rooms(spec)[items.name]
    if actions < room or config.further_actions not in (None, actions - room):
        raise ConfigError(
            f"{key}.pick: {actions} actions do not fit {room} rows and "
            f"{config.further_actions or 'any'} further actions"
        )
    return replace(spec, sets=(*others, replace(items, pick=True)))
