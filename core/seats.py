"""Between one player's own actions and those of its team, which are padded to fit every seat."""

import dataclasses
from typing import Any

import numpy as np

from .action_space import ActionSpace
from .spec import SEAT, EnvSpec, Sides
from .trees import Tree, at_rows


def own_actions(spec: EnvSpec, seat: int) -> EnvSpec:
    """The spec with the actions that the game has for this seat: no padding, and no pass."""
    if not (team := spec.team):
        return spec
    tree = team.seat_trees[seat] if team.seat_trees else spec.action_tree
    return dataclasses.replace(spec, actions=team.seat_actions[seat], action_tree=tree)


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


class SeatActions:
    """Converts one seat's masks and actions. An agent that plays alone has seat 0."""

    def __init__(self, spec: EnvSpec, seat: int) -> None:
        common, self.own = spec.action_space, own_actions(spec, seat).action_space
        self._common, self._places = common, _flag_places(self.own, common)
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
            leaf.of(padded)[(0, 0, *map(slice, leaf.shape))] = leaf.of(action)
        return padded

    def for_env(self, action: Tree, row: int) -> Any:
        """What the game takes, for one row of the team's `[row, ...]` actions."""
        own = self.own
        if own.is_discrete:
            return own.leaves[0].starts[0] + int(action[row])
        action = at_rows(action, slice(row, row + 1))
        cut = own.build(lambda leaf: leaf.of(action)[(slice(1), *map(slice, leaf.shape))])
        return own.each_for_env(cut)[0]


def _flag_places(own: ActionSpace, common: ActionSpace) -> np.ndarray:
    """Where each of a seat's flags is in the team's mask. Continuous actions alone have one."""
    places, dimension = [], 0
    for ours, theirs in zip(own.leaves, common.leaves, strict=True):
        for offset, size in zip(common.offsets[dimension:], ours.sizes, strict=False):
            places += range(offset, offset + size)
        dimension += len(theirs.sizes)
    return np.array(places or [0])
