"""A trained agent for users: `load_policy`, and a `Policy` that plays one step at a time."""

import functools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...configs.import_paths import ImportPath
from ...core.errors import BadValueError, ConfigError
from ...core.experience import PROBABILITIES, Q_VALUES, STATE, Arrays
from ...core.spec import OMITTED
from ...core.teams import SEAT
from ...core.trees import Tree, at_rows
from ...storage.files import user_path
from .acting import ActorState, InputReader, PolicyInput, missing, one_for_each
from .file import read_policy
from .runner import PolicyRunner


@dataclass(frozen=True)
class Decision:
    """What a `Policy` chose in one step."""

    action: Any
    """The best legal action, ready for `env.step`. For a `Discrete` space it is an `int`."""
    q_values: np.ndarray | None
    """One for each action or choice, in units of return, or None if the algorithm has no Q-values.
    Those of illegal actions mean nothing. Where the action picks from a `Sequence`, `actions` or a
    mask gives their number, and without those they are as many as its items."""
    outputs: Arrays = field(default_factory=dict)
    """All that the algorithm's `decide` gave beside the action."""


@dataclass(frozen=True)
class BatchDecision(Decision):
    """The same for a batch, with a first axis for the observations in every array."""

    state: Arrays = field(default_factory=dict)
    """For the next `step_batch`. Rows may be picked from it, and joined with those of others."""


class Policy:
    """A trained agent that plays one episode at a time, or a batch. Made by `load_policy`.

    In a game, each player needs a `Policy` of its own.
    """

    def __init__(self, runner: PolicyRunner, actions: int | None = None) -> None:
        self.runner, self._spec = runner, runner.agent.env
        form = self._spec, runner.state_shape, runner.agent.input_reward_clip
        self._reader_for = functools.partial(InputReader, *form, actions=actions)
        self.reader = self._reader_for()
        self._state = self.reader.new_state(1)
        self._needs_seat = self._spec.seats > 1 and self._spec.has(SEAT)
        self.reset()

    def reset(self, seat: int | None = None, seed: int | None = None) -> None:
        """Forgets the episode so far. Call it at each episode's start.

        `seat` is the player's index in its game. It stays until another is given.
        `seed` makes a stochastic policy's draws repeatable.
        """
        if seed is not None:
            self.runner.rng = np.random.default_rng(seed)
        if seat is not None:
            self.reader, self._needs_seat = self._reader_for(seat), False
        self._first, self._watched = True, 0.0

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
        reader = self.reader.sized_for(obs, action_mask)
        own, actions = reader.own, reader.actions
        mask = actions.widen(own.mask_for(obs, action_mask))
        action, shown = self._take_step(obs, reward, last_move, mask)
        outputs = {name: values[0, 0] for name, values in shown.items()}
        if not self._spec.action_tree:
            for name in outputs.keys() & {Q_VALUES, PROBABILITIES}:
                outputs[name] = outputs[name][: own.actions]
        elif self._spec.sides and PROBABILITIES in outputs:
            outputs[PROBABILITIES] = outputs[PROBABILITIES][actions.places]
        return Decision(actions.for_env(at_rows(action, 0), 0), outputs.get(Q_VALUES), outputs)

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
        spec, reader = self._spec, self.reader
        spec.require_one_player("step_batch")
        count = reader.batch_size(obs)
        own = reader.sized_for(obs, action_mask, (count,)).own
        mask = own.mask_for(obs, action_mask, (count,), finals=True)
        first = np.full(count, one_for_each("first", first, count), bool)
        earned = one_for_each("reward", 0 if reward is None else reward, count)
        if state is OMITTED and self.runner.state_shape and np.where(first, 0, earned).any():
            raise missing(STATE)  # since an episode is under way
        if state is None or state is OMITTED:
            state, first[:] = {}, True
        elif not (isinstance(state, Mapping) and state.keys() >= self._state.memory.keys()):
            raise BadValueError(f"state should be this policy's own, with {count} rows")
        players = reader.restore(state, count)
        answer = self._answer(players, reader.pack(players, first, obs, mask, reward), own.actions)
        action, outputs, memory = at_rows((*answer, players.memory), np.s_[:, 0])
        action = spec.action_space.to_env(action)
        return BatchDecision(action, outputs.get(Q_VALUES), outputs, memory)

    def watch(self, obs: Any, reward: float | None = None, last_move: int | None = None) -> None:
        """Observes another player's turn. Call it in place of `step`.

        An agent that plays a side needs only its own turns, and keeps only the `reward`.
        """
        spec = self._spec
        if spec.sides:
            self._watched += reward or 0.0
            return
        if not (spec.team and spec.team.takes_turns):
            raise ConfigError("watch is for games with turns, and this agent was trained on none")
        actions = self.reader.sized_for(obs, None, acts=False).actions
        self._take_step(obs, reward, last_move, actions.passing.copy())

    def _take_step(
        self, obs: Any, reward: float | None, last_move: int | None, mask: np.ndarray
    ) -> tuple[Tree, Arrays]:
        if self._needs_seat:
            raise BadValueError(
                "seat is missing: this agent was trained to know which player it is. Call "
                "reset(seat=...) before its first step."
            )
        first = np.array([self._first])
        if reward is not None:
            reward, self._watched = reward + self._watched, 0.0
        inputs = self.reader.pack(self._state, first, obs, mask, reward, last_move)
        answer = self._answer(self._state, inputs, len(mask))
        self._first = False
        return answer

    def _answer(self, state: ActorState, inputs: PolicyInput, actions: int) -> tuple[Tree, Arrays]:
        """Steps all rows of the state. The action and the outputs count as the environment does."""
        state.advance(np.s_[:], step := self.runner.step(inputs))
        return inputs.for_env(step.action), inputs.outputs_for_env(self._spec, step.shown, actions)


def load_runner(
    path: Path,
    allow: Collection[str] = (),
    trusted: Collection[ImportPath] = (),
    data: bytes | None = None,
) -> PolicyRunner:
    """Builds a policy file's agent. Each class that it names must be `trusted`, or be defined in a
    module of `allow`. `data` is as in `read_policy`."""
    agent, arrays, updates, *_ = read_policy(path, data)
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


def load_policy(
    path: str | os.PathLike[str], allow: str | Collection[str] = (), *, actions: int | None = None
) -> Policy:
    """Opens a policy file, or a run folder's best policy. Needs no environment.

    It runs nothing that the file names, except what the modules in `allow` define. Where the action
    picks from a `Sequence` and further actions follow, it needs the environment's number of
    `actions`, or else a mask at each step.
    """
    runner = load_runner(user_path(path), [allow] if isinstance(allow, str) else allow)
    return Policy(runner, actions)
