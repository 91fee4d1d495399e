"""From what an environment gives to what the network takes, for actors and users alike."""

import dataclasses
import operator
from typing import Any

import numpy as np

from ..core.experience import PREVIOUS_ACTION, REWARD, Arrays
from ..core.spec import GREEDY_MOVE, SEAT, BadValueError, EnvSpec, check_finite
from .networks.spec import Blueprint


def clip_rewards(rewards: np.ndarray, blueprint: Blueprint) -> np.ndarray:
    limit = blueprint.reward_clip
    return (rewards if limit is None else rewards.clip(-limit, limit)).astype(np.float32)


def read_batch(
    blueprint: Blueprint, observation: Any, previous_action: np.ndarray, reward: np.ndarray
) -> tuple[Arrays, Arrays]:
    """A user's `[batch, ...]` values as checked rows with single frames, and any whole stacks."""
    spec, batch = blueprint.spec, previous_action.shape
    rows, whole_stacks = {}, {}
    for leaf in spec.leaves:
        stack = leaf.read_stack(observation, batch)
        if stack is not None:
            whole_stacks[leaf.name] = np.ascontiguousarray(stack)[:, None]
        frames = leaf.read(observation, batch) if stack is None else stack[:, -1]
        leaf.check(frames)
        rows[leaf.name] = np.ascontiguousarray(frames)[:, None]
    check_finite(REWARD, reward)
    rows[PREVIOUS_ACTION] = (previous_action.astype(np.int64) - spec.action_start)[:, None]
    return rows | {REWARD: clip_rewards(reward[:, None], blueprint)}, whole_stacks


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
        actions = team.seat_actions[seat] if team else spec.actions
        self.own = dataclasses.replace(spec, leaves=leaves, actions=actions)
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


class FrameStacks:
    """The newest frames of each environment. An episode starts on zeros, as in ale-py."""

    def __init__(self, blueprint: Blueprint) -> None:
        spec = blueprint.spec
        self._stacks = {
            leaf.name: np.zeros((0, spec.players, *leaf.seen_shape), leaf.dtype)
            for leaf in spec.leaves
            if leaf.stack > 1
        }

    def push(self, envs: np.ndarray, first: np.ndarray, observation: Arrays) -> Arrays:
        """The observation with `[batch, player, stack, ...]` in place of single frames."""
        stacked = dict(observation)
        for name, stacks in self._stacks.items():
            if (missing := envs.max() + 1 - len(stacks)) > 0:
                more = np.zeros((missing, *stacks.shape[1:]), stacks.dtype)
                stacks = self._stacks[name] = np.concatenate([stacks, more])
            frames = np.concatenate([stacks[envs, :, 1:], observation[name][:, :, None]], 2)
            frames[first, :, :-1] = 0
            stacks[envs] = stacked[name] = frames
        return stacked
