"""Reads and checks observations as users give them, for `Policy` and the other public players."""

import dataclasses
import functools
import operator
from typing import Any

import numpy as np

from ...core.errors import BadValueError
from ...core.experience import Arrays
from ...core.seats import SeatActions, own_actions
from ...core.spec import GREEDY_MOVE, SEAT, EnvSpec

_REMEMBERED = {
    "reward": "the reward of the step before",
    "previous_action": "the action of the step before",
    "state": "the state that its last answer gave",
}


def batch_size_of(spec: EnvSpec, observation: Any) -> int:
    """The length of a batch of observations, going by its first array."""
    leaf = spec.leaves[0]
    try:
        shape: Any = np.shape(functools.reduce(operator.getitem, leaf.path, observation))
    except (LookupError, TypeError, ValueError):
        shape = ()
    if len(shape) <= len(leaf.shape) or not shape[0]:
        raise BadValueError(
            f"{leaf.name} should be an array with a row for each observation, each of shape "
            f"{leaf.shape}, as a vector environment gives it"
        )
    return shape[0]


def one_for_each(name: str, given: Any, count: int) -> np.ndarray:
    values = np.asarray(given)
    if values.shape not in ((), (count,)) or values.dtype.kind not in "biuf":
        raise BadValueError(f"{name} should be one number, or one for each of the {count} rows")
    return np.broadcast_to(values, count)


def require_remembered(name: str, given: Any) -> None:
    """Raises BadValueError if an input is missing that an agent with memory was trained with."""
    if given is None:
        raise BadValueError(
            f"{name} is missing: this agent has memory, and was trained with {_REMEMBERED[name]}. "
            f"Pass {name} at every step after an episode's first."
        )


def read_batch(spec: EnvSpec, observation: Any, batch: tuple[int, ...]) -> tuple[Arrays, Arrays]:
    """A user's `[batch, ...]` observation as checked rows of frames, and any whole stacks."""
    rows, whole_stacks = {}, {}
    for leaf in spec.leaves:
        stack = leaf.read_stack(observation, batch)
        if stack is not None:
            whole_stacks[leaf.name] = np.ascontiguousarray(stack)[:, None]
        frames = leaf.read(observation, batch) if stack is None else stack[:, -1]
        leaf.check(frames)
        rows[leaf.name] = np.ascontiguousarray(frames)[:, None]
    return rows, whole_stacks


class PlayerView:
    """One player's observations, as a user has them. An agent that plays alone has seat 0."""

    def __init__(self, spec: EnvSpec, seat: int) -> None:
        if operator.index(seat) not in range(spec.players):
            raise BadValueError(f"seat should be from 0 to {spec.players - 1}, not {seat}")
        self._spec, self._seat = spec, seat
        leaves, team = spec.game_leaves, spec.team
        if team and team.seat_widths:
            leaves = tuple(
                dataclasses.replace(leaf, shape=(width,)) if len(leaf.shape) == 1 else leaf
                for leaf, width in zip(leaves, team.seat_widths[seat], strict=True)
            )
        self.actions = SeatActions(spec, seat)
        self.own = dataclasses.replace(own_actions(spec, seat), leaves=leaves)
        """The game's spaces for this player, with no padding and no pass."""

    def read(self, observation: Any, last_move: int | None, first: bool) -> tuple[Arrays, Arrays]:
        """Checked `[1, 1, ...]` rows with single frames, and any whole stacks."""
        spec, rows, whole_stacks = self._spec, {}, {}
        for leaf, padded in zip(self.own.leaves, spec.game_leaves, strict=True):
            stack = leaf.read_stack(observation, ())
            if stack is not None:
                whole_stacks[leaf.name] = stack[None, None].copy()
            frame = leaf.read(observation) if stack is None else stack[-1]
            leaf.check(frame)
            rows[leaf.name] = np.zeros((1, 1, *padded.shape), leaf.dtype)
            rows[leaf.name][(0, 0, *map(slice, leaf.shape))] = frame
        if spec.has(SEAT):
            rows[SEAT.name] = np.full((1, 1), self._seat, SEAT.dtype)
        if spec.has(GREEDY_MOVE):
            move = spec.actions - 1 if first else self._index_of(last_move)
            rows[GREEDY_MOVE.name] = np.full((1, 1), move, GREEDY_MOVE.dtype)
        return rows, whole_stacks

    def _index_of(self, move: int | None) -> int:
        start = self._spec.action_start
        if move is None or move - start not in range(self._spec.actions - 1):
            raise BadValueError(
                f"this agent was trained with SAD, so last_move should be the action that was "
                f"taken last, not {move!r}"
            )
        return move - start
