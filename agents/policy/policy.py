"""A trained agent for users: `load_policy`, and a `Policy` that plays one step at a time."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...configs.import_paths import ImportPath
from ...core.errors import BadValueError, ConfigError
from ...core.experience import Q_VALUES, REWARD, Arrays, PolicyStep
from ...core.spec import AWAY, MASK, OMITTED, ON_TURN, SEAT, check_finite
from ...core.trees import at_rows
from ...storage.files import user_path
from .acting import ActorState
from .file import read_policy
from .inputs import PlayerView, batch_size_of, one_for_each, read_batch, require_remembered
from .runner import PolicyRunner

_ONLY_ENV = np.zeros(1, np.int64)


@dataclass(frozen=True)
class Decision:
    """What a `Policy` chose in one step."""

    action: Any
    """The best legal action, ready for `env.step`. For a `Discrete` space it is an `int`."""
    q_values: np.ndarray | None
    """One for each action or choice, in units of return, or None if the algorithm has no Q-values.
    Those of illegal actions mean nothing."""
    outputs: Arrays = field(default_factory=dict)
    """All that the algorithm's `decide` gave beside the action."""


@dataclass(frozen=True)
class BatchDecision(Decision):
    """The same for a batch, with a first axis for the observations in every array."""

    state: Arrays = field(default_factory=dict)
    """For the next `step_batch`. Rows may be picked from it, and joined with those of others."""


class Policy:
    """A trained agent that plays one episode at a time, or a batch. Made by `load_policy`.

    In a team, each player needs a `Policy` of its own.
    """

    def __init__(self, runner: PolicyRunner) -> None:
        self.runner = runner
        self._spec = runner.agent.env
        self._view = PlayerView(self._spec, 0)
        self._state = ActorState(runner.agent, runner.state_shape, players=1)
        self._state.reserve(1)
        self._reads_reward = bool(runner.state_shape) and runner.agent.input_reward_clip != 0
        self._needs_seat = self._spec.players > 1 and self._spec.has(SEAT)
        self.reset()

    def reset(self, seat: int | None = None) -> None:
        """Forgets the episode so far. Call it at each episode's start.

        `seat` is the player's index in a team's game. It stays until another is given.
        """
        if seat is not None:
            self._view, self._needs_seat = PlayerView(self._spec, seat), False
        self._first = True

    def step(
        self,
        obs: Any,
        reward: float | None = None,
        action_mask: Any = OMITTED,
        last_move: int | None = None,
    ) -> Decision:
        """Chooses an action without exploring. `reward` is what was earned since the call before.

        A mask within the observation is used by itself; pass any other as `action_mask`.
        Where the agent stacks frames, give the newest one, or a whole stack of your own.
        An agent that was trained with SAD needs the `last_move` that any player has made.
        It raises ValueError if an argument is missing that the agent was trained with.
        """
        own, actions = self._view.own, self._view.actions
        mask = actions.widen(own.mask_for(obs, action_mask))
        step = self._take_step(obs, reward, last_move, mask)
        outputs = {name: values[0, 0] for name, values in step.shown.items()}
        if Q_VALUES in outputs and not own.action_tree:
            outputs[Q_VALUES] = outputs[Q_VALUES][: own.actions]
        return Decision(actions.for_env(at_rows(step.action, 0), 0), outputs.get(Q_VALUES), outputs)

    def step_batch(
        self,
        obs: Any,
        state: Arrays | None = OMITTED,
        reward: Any = None,
        action_mask: Any = OMITTED,
        first: Any = False,
    ) -> BatchDecision:
        """Like `step`, for observations as a vector environment gives them. It keeps nothing.

        state: from the decision before. None starts an episode in every row.
        first: a flag for each row, True where a new episode starts.
        """
        spec = self._spec
        spec.require_one_player("step_batch")
        count = batch_size_of(spec, obs)
        rows, whole_stacks = read_batch(spec, obs, (count,))
        rows[MASK] = spec.mask_for(obs, action_mask, (count,), finals=True)[:, None]
        first = one_for_each("first", first, count).astype(bool)
        earned = one_for_each(REWARD, 0.0 if reward is None else reward, count)
        if state is OMITTED:
            state = None
            if self.runner.state_shape and earned[~first].any():  # so an episode is under way
                require_remembered("state", state)
        first = first | (state is None)
        if self._reads_reward and not first.all():
            require_remembered(REWARD, reward)
        earned = np.where(first, 0.0, earned)[:, None]
        check_finite(REWARD, earned)

        players, envs = ActorState(self.runner.agent, self.runner.state_shape), np.arange(count)
        players.reserve(count)
        memory = {name: column[:, 0] for name, column in players.memory().items()}
        for name, column in memory.items() if state is not None else ():
            if not isinstance(state, Mapping) or np.shape(state.get(name)) != column.shape:  # pyright: ignore
                raise BadValueError(f"state should be this policy's own, with {count} rows")
            column[:] = state[name]
        inputs = players.observe(envs, first, rows, earned)
        inputs.rows.update(whole_stacks)
        players.advance(envs, step := self.runner.step(inputs))
        outputs = {name: values[:, 0] for name, values in step.shown.items()}
        action = spec.action_space.to_env(at_rows(step.action, np.s_[:, 0]))
        return BatchDecision(action, outputs.get(Q_VALUES), outputs, memory)

    def watch(self, obs: Any, reward: float | None = None, last_move: int | None = None) -> None:
        """Observes another player's turn. Call it in place of `step`."""
        spec = self._spec
        if not (spec.team and spec.team.takes_turns):
            raise ConfigError("watch is for games with turns, and this agent was trained on none")
        self._take_step(obs, reward, last_move, self._view.actions.passing.copy())

    def _take_step(
        self, obs: Any, reward: float | None, last_move: int | None, mask: np.ndarray
    ) -> PolicyStep:
        if self._needs_seat:
            raise BadValueError(
                "seat is missing: this agent was trained to know which player it is. Call "
                "reset(seat=...) before its first step."
            )
        if self._reads_reward and not self._first:
            require_remembered(REWARD, reward)
        rows, whole_stacks = self._view.read(obs, last_move, self._first)
        rows[MASK] = mask[None, None]
        if self._spec.has(ON_TURN):
            rows[ON_TURN.name] = ~rows[MASK][..., -1]
        if self._spec.has(AWAY):
            rows[AWAY.name] = np.zeros((1, 1), AWAY.dtype)
        earned = np.full((1, 1), 0.0 if self._first or reward is None else reward, np.float64)
        check_finite(REWARD, earned)
        inputs = self._state.observe(_ONLY_ENV, np.array([self._first]), rows, earned)
        inputs.rows.update(whole_stacks)
        step = self.runner.step(inputs)
        self._state.advance(_ONLY_ENV, step)
        self._first = False
        return step


def load_runner(
    path: Path, allow: Collection[str] = (), trusted: Collection[ImportPath] = ()
) -> PolicyRunner:
    """Builds a policy file's agent. Each class that it names must be `trusted`, or be defined in a
    module of `allow`."""
    agent, arrays, updates, *_ = read_policy(path)
    named = agent.policy_parts
    if not all(part in trusted or part.comes_from(allow) for part in named):
        raise ConfigError(
            f"{path} would run {' and '.join(part.id for part in named)}. If you trust the file, "
            "allow the modules that define them: "
            f"load_policy(path, allow={sorted({part.module for part in named})})."
        )
    runner = PolicyRunner(agent)
    try:
        runner.load(arrays, updates)
    except RuntimeError as error:
        cause = "does not fit the network that its classes build now" if named else "is damaged"
        raise ConfigError(f"{path} {cause}: {error}") from None
    return runner


def load_policy(path: str | os.PathLike[str], allow: str | Collection[str] = ()) -> Policy:
    """Opens a policy file, or a run folder's best policy. Needs no environment.

    It runs nothing that the file names, except what the modules in `allow` define.
    """
    return Policy(load_runner(user_path(path), [allow] if isinstance(allow, str) else allow))
