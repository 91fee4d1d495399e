"""Between one player's own spaces and those of its game, which fit every seat."""

import dataclasses
from typing import Any

import numpy as np

from .action_space import ActionSpace
from .leaves import Leaf
from .spec import EnvSpec
from .teams import SEAT, OwnSpaces, Sides
from .trees import Path, Tree, at_rows, part_at


def own_actions(spec: EnvSpec, seat: int) -> EnvSpec:
    """The spec with the actions and masks that the game has for this seat: no padding or pass."""
    if not (team := spec.team):
        return spec
    if own := _own_spaces(spec, seat):
        plain = EnvSpec.of((), ActionSpace(own.actions))
        spec = dataclasses.replace(spec, mask_source=own.mask_source, mask_key=own.mask_key)
        spec = dataclasses.replace(spec, action_start=plain.action_start)
        tree = plain.action_tree
    else:
        tree = team.seat_trees[seat] if team.seat_trees else spec.action_tree
    return dataclasses.replace(spec, actions=team.seat_actions[seat], action_tree=tree)


def own_leaves(spec: EnvSpec, seat: int) -> dict[Leaf, Leaf]:
    """For each of the spec's leaves that this seat fills, that leaf as the game shows it."""
    leaves, team = spec.game_leaves, spec.team
    if (own := _own_spaces(spec, seat)) and (key := own.observation_key):
        keyed = [one for one in leaves if one.path[:1] == key]
        return {one: dataclasses.replace(one, path=one.path[1:]) for one in keyed}
    if not (team and team.seat_widths):
        return {one: one for one in leaves}
    # What has a row for each item has no width here, since that differs from instance to instance.
    return {
        one: dataclasses.replace(one, shape=(width,)) if width and len(one.shape) == 1 else one
        for one, width in zip(leaves, team.seat_widths[seat], strict=True)
    }


def _own_spaces(spec: EnvSpec, seat: int) -> OwnSpaces | None:
    return spec.team.own_spaces[seat] if spec.team and spec.team.own_spaces else None


def one_seat(spec: EnvSpec, sides: Sides, shows_seat: bool) -> EnvSpec:
    """From the spec of all of a game's players at once to that of an agent which plays a side."""
    assert spec.team
    seat = dataclasses.replace(SEAT, starts=(0,), sizes=(spec.players,))
    return dataclasses.replace(
        spec,
        leaves=spec.game_leaves + (seat,) * shows_seat,
        actions=spec.actions - sides.takes_turns,
        players=1,
        team=dataclasses.replace(spec.team, takes_turns=False, sides=sides),
    )


def all_seats(spec: EnvSpec) -> EnvSpec:
    """The spec of a game's rows, which hold all its players. Without sides, that is the agent's."""
    if not (spec.team and (sides := spec.sides)):
        return spec
    return dataclasses.replace(
        spec,
        leaves=spec.game_leaves,
        actions=spec.actions + sides.takes_turns,
        players=spec.seats,
        team=dataclasses.replace(spec.team, takes_turns=sides.takes_turns, sides=None),
    )


def board_of(spec: EnvSpec) -> Leaf | None:
    """The leaf that `Sides.swapped_planes` is about."""
    return next((leaf for leaf in spec.plain_leaves if len(leaf.shape) == 3), None)


class SeatActions:
    """Converts one seat's masks and actions. An agent that plays alone has seat 0."""

    def __init__(self, spec: EnvSpec, seat: int) -> None:
        common, self.own = spec.action_space, own_actions(spec, seat).action_space
        self._common, self._key = common, one.action_key if (one := _own_spaces(spec, seat)) else ()
        self.places = _flag_places(self.own, common, self._key)
        """Where each of the seat's flags is in the team's mask."""
        self._places = self.places if self.own.flags else [0]  # continuous actions alone have one
        self._padding = np.zeros(spec.actions, bool)
        self._padding[common.offsets] = True  # a dimension that it lacks has one choice
        self.passing = self._padding & (not common.is_discrete)
        """The mask at another player's turn."""
        self.passing[-1] = True
        self._padding[self._places] = False

    def widen(self, own_mask: np.ndarray | None) -> np.ndarray:
        """The team's mask for the seat's own, where None allows all."""
        can_act = own_mask is None or np.count_nonzero(own_mask)
        mask = self._padding.copy() if can_act else np.zeros_like(self._padding)
        mask[self._places] = True if own_mask is None else own_mask
        return mask

    def narrow(self, mask: np.ndarray) -> np.ndarray:
        """The seat's own mask, from the team's."""
        return mask[self._places]

    def from_own(self, action: Tree) -> Tree:
        """The team's `[1, 1, ...]` action for one of the seat's own, both in a run's form."""
        padded = self._common.random(None, (1, 1), None)
        for leaf in self.own.leaves:
            leaf.of(part_at(padded, self._key))[(0, 0, *map(slice, leaf.shape))] = leaf.of(action)
        return padded

    def for_env(self, action: Tree, row: int) -> Any:
        """What the game takes, for one row of the team's `[row, ...]` actions."""
        own, action = self.own, part_at(action, self._key)
        if own.is_discrete:
            return own.leaves[0].starts[0] + int(action[row])
        action = at_rows(action, slice(row, row + 1))
        cut = own.build(lambda leaf: leaf.of(action)[(slice(1), *map(slice, leaf.shape))])
        return own.each_for_env(cut)[0]


def _flag_places(own: ActionSpace, common: ActionSpace, key: Path) -> np.ndarray:
    places, dimension, sizes = [], 0, {key + leaf.path: leaf.sizes for leaf in own.leaves}
    for leaf in common.leaves:
        for offset, size in zip(common.offsets[dimension:], sizes.get(leaf.path, ()), strict=False):
            places += range(offset, offset + size)
        dimension += len(leaf.sizes)
    return np.array(places, np.int64)
