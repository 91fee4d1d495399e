"""The one way to step a policy, in NumPy: `ActorState.observe`, a policy's step, and `advance`.

Actors, evaluation and every public way to play a policy go through it. The step in the middle is a
`PolicyRunner`'s, in the same process or in an inference server.
"""

from typing import NamedTuple

import numpy as np

from ...core.errors import RunError
from ...core.experience import (
    PREVIOUS_ACTION,
    REWARD,
    STATE,
    Arrays,
    Exploring,
    PolicyStep,
    action_columns,
    no_action,
)
from ...core.spec import AWAY, MASK, EnvSpec
from ...core.trees import flatten
from ..spec import clip_rewards


class PolicyInput(NamedTuple):
    """What a policy needs for one step. Arrays are `[batch, player, ...]`."""

    rows: Arrays  # the network's inputs, with whole stacks of frames
    state: np.ndarray | None  # recurrent, from before these rows
    exploring: Exploring | None = None  # None asks for the evaluation action
    stored_rows: Arrays | None = None  # as replay keeps them: single frames, and labels


class ActorState:
    """What a policy remembers in each of `count` environments, as `[env, player, ...]` arrays.

    `memory` has all that its next step depends on: the recurrent state, the previous action and
    the frame stacks. `players` is 1 for a single seat of a team.
    """

    def __init__(
        self,
        spec: EnvSpec,
        state_shape: tuple[int, ...] | None,
        reward_clip: float | None,
        count: int,
        players: int | None = None,
    ) -> None:
        self._reward_clip, self._labels, self._shows_away = reward_clip, spec.labels, spec.has(AWAY)
        self._count, leading = count, (count, players or spec.players)
        previous = action_columns(spec, PREVIOUS_ACTION)
        stacks = {one.name: (one.seen_shape, one.dtype) for one in spec.leaves if one.stack > 1}
        forms = {STATE: (state_shape, "float32")} if state_shape else {}
        forms |= {name: (shape[1:], dtype) for name, (shape, dtype) in previous.items()} | stacks
        self.memory = {name: np.zeros(leading + own, dtype) for name, (own, dtype) in forms.items()}
        self._previous, self._stacks = list(previous), list(stacks)
        self._carried: Arrays = {}  # by exploration
        self._absent = np.zeros(leading, bool) if state_shape and leading[1] > 1 else None

    def observe(
        self, envs: np.ndarray, first: np.ndarray, observation: Arrays, reward: np.ndarray
    ) -> PolicyInput:
        """The policy's input for one new row of each of these environments.

        Where frames are stacked, the observation has the newest frame or a whole stack.
        """
        memory = self.memory
        if first.any():
            self._forget(envs[first])
        if self._absent is not None:
            self._refuse_newcomers(self._absent, envs, first, observation)
        stored = observation | {name: memory[name][envs] for name in self._previous}
        if not self._shows_away:  # every PettingZoo game gives it
            stored.pop(AWAY.name, None)
        stored[REWARD] = clip_rewards(reward, self._reward_clip)
        rows = stored.copy()
        for name in self._stacks:
            if rows[name].ndim < memory[name].ndim:
                rows[name] = np.concatenate([memory[name][envs, :, 1:], rows[name][:, :, None]], 2)
            memory[name][envs] = rows[name]
        for name in self._labels:
            rows.pop(name, None)
        return PolicyInput(rows, memory[STATE][envs] if STATE in memory else None, None, stored)

    def carried(self, envs: np.ndarray) -> Arrays:
        """What exploration has kept for these environments."""
        return {name: column[envs] for name, column in self._carried.items()}

    def advance(self, envs: np.ndarray, step: PolicyStep) -> None:
        """Keeps what the next `observe` needs."""
        for name, values in flatten(PREVIOUS_ACTION, step.action).items():
            self.memory[name][envs] = values
        if STATE in self.memory:
            self.memory[STATE][envs] = step.state
        for name, values in step.carried.items():
            if name not in self._carried:
                self._carried[name] = np.zeros((self._count, *values.shape[1:]), values.dtype)
            self._carried[name][envs] = values

    def _forget(self, envs: np.ndarray) -> None:
        """Starts episodes. Their first stacks are filled with zeros, as in ale-py."""
        for name, column in self.memory.items():
            column[envs] = no_action(column.dtype) if name in self._previous else 0
        for column in self._carried.values():
            column[envs] = 0

    def _refuse_newcomers(
        self, was_absent: np.ndarray, envs: np.ndarray, first: np.ndarray, observation: Arrays
    ) -> None:
        """Refuses a late player, whose memory has run on empty rows as a policy's never does."""
        absent = ~observation[MASK].any(-1) | (observation.get(AWAY.name, 0) > 0)
        if (was_absent[envs] & ~absent)[~first].any():
            raise RunError(
                "a player joined the game in the middle of an episode. An agent with memory, such "
                "as R2D2, needs all from the start, so use algorithm=apex."
            )
        was_absent[envs] = absent
