"""Plays a user's policy, with `Turn`s and `Choice`s, and records its episodes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.errors import BadValueError
from ..core.spec import MASK, EnvSpec
from ..core.trees import Tree, at_rows, map_tree, nest
from ..envs.batched import BatchedEnvs, Step
from .episodes import Choice, EpisodePolicy, Scores, Turn
from .recorder import Recorder
from .rounds import EpisodeLoop, EpisodeStarts


class PolicyLoop(EpisodeLoop):
    """One round of a user's policy for one player, whose result is `Scores`."""

    def __init__(
        self,
        envs: BatchedEnvs,
        spec: EnvSpec,
        policy: EpisodePolicy,
        starts: EpisodeStarts,
        max_steps: int,
        wanted: Sequence[str] = (),
    ) -> None:
        super().__init__(envs, starts, max_steps, wanted)
        self._spec, self._policy = spec, policy
        count = len(starts.seeds)
        self._previous = spec.action_space.none((count,))
        self._state = self._initial = getattr(policy, "initial_state", None)
        if self._initial is not None:
            self._state = map_tree(lambda one: np.stack([one] * count), self._initial)

    def _see(self, step: Step, times: np.ndarray) -> None:
        pass

    def _note(self, turn: Turn, choice: Choice) -> None:
        pass

    def _result(self) -> Scores:
        return self._scores

    def _choose(self, step: Step) -> Tree:
        spec, envs, state = self._spec, step.envs, self._state
        masks = step.observation.get(MASK)
        turn = Turn(
            episodes=envs,
            time=self._scores.lengths[envs],
            observation=nest({one.path: step.observation[one.name][:, 0] for one in spec.leaves}),
            action_mask=np.ones((len(envs), spec.actions), bool) if masks is None else masks[:, 0],
            previous_action=at_rows(self._previous, envs),
            reward=step.input_reward[:, 0],
            state=at_rows(state, envs),
            settings={name: values[envs] for name, values in self._starts.settings.items()},
            seeds=[self._starts.seeds[index] for index in envs.tolist()],
        )
        choice = self._policy(turn)
        space, action = spec.action_space, self._checked(turn, choice)
        if not space.is_discrete:  # so that the record is just what the environment gets
            choice = dataclasses.replace(choice, action=space.to_env(action))
        for leaf in space.leaves:
            leaf.of(self._previous)[envs] = leaf.of(choice.action)
        if state is not None:
            map_tree(functools.partial(_keep, envs), state, choice.state)
        self._note(turn, choice)
        return at_rows(action, np.s_[:, None])

    def _checked(self, turn: Turn, choice: Choice) -> Tree:
        """The actions, as a run has them."""
        if not isinstance(choice, Choice):
            raise TypeError(f"the policy should return a Choice, not a {type(choice).__name__}")
        if (choice.state is None) != (self._state is None):
            raise ValueError(
                "a policy should return a state if, and only if, it has an initial_state"
            )
        space, count = self._spec.action_space, len(turn.episodes)
        try:
            action = space.from_env(choice.action, (count,))
        except BadValueError as error:
            raise ValueError(f"the policy's {error}") from None
        if not (legal := space.allows(action, turn.action_mask)).all():
            row = legal.argmin()
            given = space.build_for_env(
                lambda leaf: np.asarray(leaf.of(choice.action))[row].tolist()
            )
            raise ValueError(
                f"the policy chose the illegal action {given} in episode {turn.episodes[row]}"
            )
        return action


class RecordingLoop(PolicyLoop):
    """The same, with `Episodes` as its result."""

    @functools.cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self._spec)

    def _see(self, step: Step, times: np.ndarray) -> None:
        self._recorder.add_step(step, times)

    def _note(self, turn: Turn, choice: Choice) -> None:
        self._recorder.add_choice(turn, choice)

    def _result(self) -> Scores:
        return self._recorder.finish(self._scores, self._initial)


def _keep(envs: np.ndarray, states: np.ndarray, new: Any) -> None:
    new, shape = np.asarray(new), (len(envs), *states.shape[1:])
    if new.shape != shape or not np.can_cast(new.dtype, states.dtype, "same_kind"):
        raise ValueError(
            f"the policy's state is {new.dtype}{new.shape}, "
            f"and its initial_state asks for {states.dtype}{shape}"
        )
    states[envs] = new
