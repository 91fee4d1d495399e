"""One spec for all seats of a game, whose own spaces may differ.

Spaces that differ only in size are padded to the largest. Others lie side by side, each under a key
such as `seat_2`, after the first seat that has it. That needs a network for each role.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...core.action_space import ActionLeaf, ActionSpace
from ...core.errors import ConfigError
from ...core.leaves import MASK, ItemSet, Leaf
from ...core.spec import EnvSpec
from ...core.teams import OwnSpaces, Team

Key = tuple[str, ...]


def common_spec(seats: list[EnvSpec], takes_turns: bool) -> EnvSpec:
    """The spec of a game's rows, from that of each seat."""
    seen, spaces = [one.leaves for one in seats], [one.action_space.leaves for one in seats]
    team = Team(tuple(seat.actions for seat in seats), takes_turns)
    seen_keys = action_keys = [()] * len(seats)
    if leaves := _padded_leaves(seen):
        team = replace(team, seat_widths=_unless_equal(list(map(_widths, seats))))
    else:
        seen_keys, keyed = _side_by_side(seen)
        leaves = tuple(replace(leaf, path=path) for path, leaf in keyed.items())
    if actions := _padded_actions(seats):
        team = replace(team, seat_trees=_unless_equal([seat.action_tree for seat in seats]))
    else:
        action_keys, keyed = _side_by_side(spaces)
        actions = tuple(
            replace(leaf, path=path, in_dict=(True, *leaf.in_dict)) for path, leaf in keyed.items()
        )
    source, key = place = _mask_place(seats[0])
    if seen_keys[0] or action_keys[0] or any(_mask_place(seat) != place for seat in seats):
        own = tuple(map(OwnSpaces, seen, spaces, seen_keys, action_keys))
        team, source, key = replace(team, own_spaces=own), "info", (MASK,)
    common = EnvSpec.of(leaves, ActionSpace(actions))
    return replace(
        common,
        actions=common.actions + takes_turns,
        mask_source=source,
        mask_key=key,
        detects_masks=any(seat.detects_masks for seat in seats),
        mask_is_flags=seats[0].mask_is_flags,
        players=len(seats),
        team=team,
        sets=_common_sets(seats, team),
    )


def require_one_network(env_id: str, spec: EnvSpec) -> None:
    """Raises ConfigError unless the seats' spaces are padded to one, as those of a team must be."""
    if not (spec.team and spec.team.own_spaces):
        return
    own, need = spec.team.own_spaces[0], "they should have one kind of mask"
    if own.observation_key:
        need = "their observation spaces may differ only in the lengths of Box vectors"
    elif own.action_key:
        need = "their action spaces may differ only in sizes, bounds and the lengths of vectors"
    raise ConfigError(
        f"env.id: the players of {env_id} share one network, so {need}. Give them one space in a "
        "wrapper, or set env.sides=auto for a network for each role."
    )


def _common_sets(seats: list[EnvSpec], team: Team) -> tuple[ItemSet, ...]:
    """The sets, which are never padded: that would move the actions that follow their items."""

    def form(seat: EnvSpec) -> tuple[Any, ...]:
        others = [leaf for leaf in seat.leaves if leaf not in seat.plain_leaves]
        return seat.sets, others, seat.further_actions

    differ = team.own_spaces or any(form(seat) != form(seats[0]) for seat in seats)
    if differ and any(seat.sets for seat in seats):
        raise ConfigError(
            "env.sets: players need the same sets, with room for as many items, and one kind of "
            "action and mask. Give them one space in a wrapper: a set may be empty, and a mask can "
            "forbid the actions that a player lacks."
        )
    return seats[0].sets


def _widths(seat: EnvSpec) -> tuple[int, ...]:
    return tuple(math.prod(one.shape) * (one in seat.plain_leaves) for one in seat.leaves)


def _mask_place(seat: EnvSpec) -> tuple[Any, Any]:
    return seat.mask_source or "info", seat.mask_key


def _unless_equal(values: list[Any]) -> tuple[Any, ...]:
    return tuple(values) if len(set(values)) > 1 else ()


def _side_by_side(spaces: Sequence[tuple[Any, ...]]) -> tuple[list[Key], dict[Any, Any]]:
    """Each seat's key, and the leaves of all distinct spaces by their paths under those keys."""
    keys: list[Key] = [(f"seat_{spaces.index(own)}",) for own in spaces]
    keyed = zip(keys, spaces, strict=True)
    return keys, {key + leaf.path: leaf for key, own in keyed for leaf in own}


def _padded_leaves(seen: list[tuple[Leaf, ...]]) -> tuple[Leaf, ...] | None:
    """The longest of the seats' versions of each leaf. None unless they differ only as vectors."""

    def form(leaf: Leaf) -> Leaf:
        return replace(leaf, shape=(0,)) if len(leaf.shape) == 1 and not leaf.sizes else leaf

    if len({tuple(map(form, own)) for own in seen}) > 1:
        return None
    return tuple(max(alike, key=lambda one: one.shape) for alike in zip(*seen, strict=True))


def _padded_actions(seats: list[EnvSpec]) -> tuple[ActionLeaf, ...] | None:
    """The longest of the seats' versions of each array, with the most choices in each dimension.

    None if they differ in kind, or are `Discrete` with other first actions.
    """

    def form(leaf: ActionLeaf) -> tuple[Any, ...]:
        return leaf.path, leaf.kind, bool(leaf.sizes), len(leaf.shape) == 1 or leaf.shape

    if len({(one.action_start, *map(form, one.action_space.leaves)) for one in seats}) > 1:
        return None
    leaves = []
    for alike in zip(*(seat.action_space.leaves for seat in seats), strict=True):
        sizes = map(max, itertools.zip_longest(*(one.sizes for one in alike), fillvalue=1))
        longest = max(alike, key=lambda one: one.shape)
        leaves.append(replace(longest, sizes=tuple(sizes)))
    return tuple(leaves)
