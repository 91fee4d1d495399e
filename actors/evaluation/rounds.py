"""Plays one whole episode in each environment, so that short episodes are not favoured."""

import functools
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ...core.experience import Arrays
from ...core.spec import MASK, EnvSpec, nest
from ...envs import trees
from ...envs.batched import BatchedEnvs, Step
from .episodes import Choice, EpisodePolicy, Scores, Turn
from .recorder import Recorder
from .value_estimates import ValueEstimates

Result = TypeVar("Result")
Stepwise = Generator[int, None, Result]  # yields the steps of each move, so its owner can stop it


@dataclass(frozen=True)
class EpisodeStarts:
    """One of each for each episode. There may be fewer episodes than environments."""

    seeds: list[int | None]
    options: list[dict[str, Any] | None]
    settings: Arrays = field(default_factory=dict)


class Round:
    """`max_steps` is where episodes are cut. Subclasses choose the actions."""

    def __init__(self, envs: BatchedEnvs, starts: EpisodeStarts, max_steps: int) -> None:
        self._envs, self._starts, self._max_steps = envs, starts, max_steps
        self.estimates: ValueEstimates | None = None
        count = len(starts.seeds)
        self._scores = Scores(np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool))

    def play(self) -> Stepwise[Any]:
        envs, starts, scores = self._envs, self._starts, self._scores
        spare = envs.count - len(starts.seeds)  # they start as the first does, and never step
        going = np.arange(envs.count) < len(starts.seeds)
        seeds, options = starts.seeds, starts.options
        step = envs.reset(seeds + seeds[:1] * spare, options + options[:1] * spare)
        players = step.reward.shape[1]
        while True:
            if not going[step.envs].all():
                step = step.select(going[step.envs])
            scores.returns[step.envs] += step.score
            scores.lengths[step.envs] += ~step.first
            times = scores.lengths[step.envs]
            self._see(step, times)
            if self.estimates:
                self.estimates.earn(step, times)
            scores.cut[step.envs] = cut = (times >= self._max_steps) & ~step.last
            if (over := step.last | cut).any():
                going[step.envs[over]] = False
                step = step.select(~over)
                if not going.any():
                    return self._result()
            actions = self._choose(step) if len(step.envs) else np.zeros((0, players), np.int64)
            yield len(actions)
            step = envs.step(step.envs, actions)

    def _see(self, step: Step, times: np.ndarray) -> None:
        """Gets every row, the final ones too."""
        raise NotImplementedError

    def _choose(self, step: Step) -> np.ndarray:
        """`[batch, player]` action indices."""
        raise NotImplementedError

    def _result(self) -> Scores:
        raise NotImplementedError


class PolicyRound(Round):
    """For one player. With `record`, the result is `Episodes`."""

    def __init__(
        self,
        envs: BatchedEnvs,
        spec: EnvSpec,
        policy: EpisodePolicy,
        starts: EpisodeStarts,
        max_steps: int,
        record: bool,
    ) -> None:
        super().__init__(envs, starts, max_steps)
        self._spec, self._policy = spec, policy
        self._recorder = Recorder(spec) if record else None
        count = len(starts.seeds)
        self._previous = np.full(count, spec.action_start - 1)
        self._state = self._initial = getattr(policy, "initial_state", None)
        if self._initial is not None:
            self._state = trees.map_tree(lambda one: np.stack([one] * count), self._initial)

    def _see(self, step: Step, times: np.ndarray) -> None:
        if self._recorder:
            self._recorder.add_step(step, times)

    def _result(self) -> Scores:
        scores = self._scores
        return self._recorder.finish(scores, self._initial) if self._recorder else scores

    def _choose(self, step: Step) -> np.ndarray:
        spec, envs, state = self._spec, step.envs, self._state
        masks = step.observation.get(MASK)
        turn = Turn(
            episodes=envs,
            time=self._scores.lengths[envs],
            observation=nest({one.path: step.observation[one.name][:, 0] for one in spec.leaves}),
            action_mask=np.ones((len(envs), spec.actions), bool) if masks is None else masks[:, 0],
            previous_action=self._previous[envs],
            reward=step.reward[:, 0],
            state=None if state is None else trees.map_tree(lambda array: array[envs], state),
            settings={name: values[envs] for name, values in self._starts.settings.items()},
            seeds=[self._starts.seeds[index] for index in envs.tolist()],
        )
        choice = self._policy(turn)
        indices = self._checked(turn, choice)
        if self.estimates and step.first.any():
            self.estimates.expect(choice.outputs["q_values"][step.first, indices[step.first]])
        self._previous[envs] = choice.action
        if state is not None:
            trees.map_tree(functools.partial(_keep, envs), state, choice.state)
        if self._recorder:
            self._recorder.add_choice(turn, choice)
        return indices[:, None]

    def _checked(self, turn: Turn, choice: Choice) -> np.ndarray:
        """The actions as indices."""
        if not isinstance(choice, Choice):
            raise TypeError(f"the policy should return a Choice, not a {type(choice).__name__}")
        if (choice.state is None) != (self._state is None):
            raise ValueError(
                "a policy should return a state if, and only if, it has an initial_state"
            )
        actions, count = np.asarray(choice.action), len(turn.episodes)
        if actions.shape != (count,) or actions.dtype.kind not in "iu":
            raise ValueError(
                f"the policy gave {actions.dtype}{actions.shape}, not {count} integer actions"
            )
        indices = actions.astype(np.int64) - self._spec.action_start
        inside = (indices >= 0) & (indices < self._spec.actions)
        if not (legal := inside & turn.action_mask[np.arange(count), indices * inside]).all():
            row = legal.argmin()
            episode = turn.episodes[row]
            raise ValueError(
                f"the policy chose the illegal action {actions[row]} in episode {episode}"
            )
        return indices


def _keep(envs: np.ndarray, states: np.ndarray, new: Any) -> None:
    new, shape = np.asarray(new), (len(envs), *states.shape[1:])
    if new.shape != shape or not np.can_cast(new.dtype, states.dtype, "same_kind"):
        raise ValueError(
            f"the policy's state is {new.dtype}{new.shape}, "
            f"and its initial_state asks for {states.dtype}{shape}"
        )
    states[envs] = new


def rounds_of(count: int, width: int, seed: int) -> Iterator[EpisodeStarts]:
    """Episode i is seeded with `seed + i`."""
    for first in range(0, count, width):
        size = min(width, count - first)
        yield EpisodeStarts(list(range(seed + first, seed + first + size)), [None] * size)


def finish(work: Stepwise[Result]) -> Result:
    while True:
        try:
            next(work)
        except StopIteration as done:
            return done.value
