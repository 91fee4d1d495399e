"""The one way to step a policy, in NumPy: `ActorState.observe`, a policy's step, and `advance`.

Actors, evaluation, `Policy` and `EpsilonGreedy` all go through it. The step in the middle is a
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
from ...core.spec import AWAY, MASK
from ...core.trees import Tree, flatten
from ..spec import AgentSpec, clip_rewards


class PolicyInput(NamedTuple):
    """What a policy needs for one step. Arrays are `[batch, player, ...]`."""

    rows: Arrays  # the network's inputs, with whole stacks of frames
    state: np.ndarray | None  # recurrent, from before these rows
    exploring: Exploring | None = None  # None asks for the evaluation action
    stored_rows: Arrays | None = None  # as replay keeps them: single frames, and labels


class ActorState:
    """Per-environment state of whoever plays: recurrent state, previous action, frame stacks, and
    what exploration carries along.

    `players` may be 1 for a single seat of a team. It grows to hold any environment's index.
    """

    def __init__(
        self, agent: AgentSpec, state_shape: tuple[int, ...] | None, players: int | None = None
    ) -> None:
        spec, self._env_id = agent.env, agent.config.env.id
        self._players = players = players or spec.players
        self._reward_clip, self._labels = agent.input_reward_clip, spec.labels
        self._shows_away = spec.has(AWAY)
        self._count = 0
        self._state = np.zeros((0, players, *state_shape), np.float32) if state_shape else None
        self._previous = {
            name: np.zeros((0, players, *shape[1:]), dtype)
            for name, (shape, dtype) in action_columns(spec, PREVIOUS_ACTION).items()
        }
        self._stacks = {
            leaf.name: np.zeros((0, players, *leaf.seen_shape), leaf.dtype)
            for leaf in spec.leaves
            if leaf.stack > 1
        }
        self._carried: Arrays = {}
        self._absent = np.zeros((0, players), bool) if state_shape and players > 1 else None

    def reserve(self, envs: int) -> None:
        """Makes room for the environments 0 to `envs` − 1."""
        if (missing := envs - self._count) <= 0:
            return

        def grown(array: np.ndarray) -> np.ndarray:
            return np.concatenate([array, np.zeros((missing, *array.shape[1:]), array.dtype)])

        self._count = envs
        self._state = None if self._state is None else grown(self._state)
        self._absent = None if self._absent is None else grown(self._absent)
        for arrays in (self._previous, self._stacks, self._carried):
            arrays |= {name: grown(array) for name, array in arrays.items()}

    def observe(
        self, envs: np.ndarray, first: np.ndarray, observation: Arrays, reward: np.ndarray
    ) -> PolicyInput:
        """The policy's input for one new row of each of these environments."""
        if first.any():
            self._forget(envs[first])
        if self._absent is not None:
            self._refuse_newcomers(self._absent, envs, first, observation)
        stored = observation | {name: column[envs] for name, column in self._previous.items()}
        if not self._shows_away:  # every PettingZoo game gives it
            stored.pop(AWAY.name, None)
        stored[REWARD] = clip_rewards(reward, self._reward_clip)
        rows = stored.copy()
        for name, stacks in self._stacks.items():
            frames = np.concatenate([stacks[envs, :, 1:], observation[name][:, :, None]], 2)
            stacks[envs] = rows[name] = frames
        for name in self._labels:
            rows.pop(name, None)
        return PolicyInput(rows, None if self._state is None else self._state[envs], None, stored)

    def carried(self, envs: np.ndarray) -> Arrays:
        """What exploration has kept for these environments."""
        return {name: column[envs] for name, column in self._carried.items()}

    def advance(self, envs: np.ndarray, step: PolicyStep) -> None:
        """Keeps what the next `observe` needs."""
        self.remember(envs, step.action, step.state)
        for name, values in step.carried.items():
            if name not in self._carried:
                self._carried[name] = np.zeros((self._count, *values.shape[1:]), values.dtype)
            self._carried[name][envs] = values

    def remember(self, envs: np.ndarray, action: Tree, state: np.ndarray | None) -> None:
        """Sets the previous action and the recurrent state."""
        for name, values in flatten(PREVIOUS_ACTION, action).items():
            self._previous[name][envs] = values
        if self._state is not None:
            self._state[envs] = state

    def memory(self) -> Arrays:
        """All that a policy's next step depends on, as its own `[env, player, ...]` arrays."""
        recurrent = {} if self._state is None else {STATE: self._state}
        return recurrent | self._previous | self._stacks

    def _forget(self, envs: np.ndarray) -> None:
        """Starts episodes. Their first stacks are filled with zeros, as in ale-py."""
        for column in self._previous.values():
            column[envs] = no_action(column.dtype)
        for column in (self._state, *self._stacks.values(), *self._carried.values()):
            if column is not None:
                column[envs] = 0

    def _refuse_newcomers(
        self, was_absent: np.ndarray, envs: np.ndarray, first: np.ndarray, observation: Arrays
    ) -> None:
        """Refuses a late player, whose memory has run on empty rows as a policy's never does."""
        absent = ~observation[MASK].any(-1) | (observation.get(AWAY.name, 0) > 0)
        if (was_absent[envs] & ~absent)[~first].any():
            raise RunError(
                f"a player joined {self._env_id} in the middle of an episode. An agent with "
                "memory, such as R2D2, needs all from the start, so use algorithm=apex."
            )
        was_absent[envs] = absent
