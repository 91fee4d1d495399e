"""What the agent carries from step to step in each environment, and the choice of its actions."""

from typing import NamedTuple, Protocol

import numpy as np

from ..agents.inputs import FrameStacks, clip_rewards
from ..agents.networks.spec import Blueprint
from ..core.errors import RunError
from ..core.experience import NO_ACTION, OWN_CARDS, PREVIOUS_ACTION, REWARD, Arrays
from ..core.spec import MASK
from ..envs.batched import Step
from .exploration import EzGreedy, epsilon_greedy


class BatchPolicy(Protocol):
    """NumPy in and NumPy out, so that nothing in this package needs torch."""

    blueprint: Blueprint

    def load(self, arrays: Arrays) -> None: ...

    def __call__(self, rows: Arrays, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


class PolicyStep(NamedTuple):
    rows: Arrays  # the network's input, but with single frames
    state: np.ndarray  # from before these rows
    q: np.ndarray
    actions: np.ndarray


class PolicyInput(NamedTuple):
    rows: Arrays  # with single frames
    stacked: Arrays  # the network's input
    state: np.ndarray


class ActorState:
    """A move has two halves, and the network's answer may take its time between them.

    Final observations are asked about too, since truncated episodes bootstrap there. With
    `rungs`, each player draws its epsilon from those at the start of each episode.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        epsilons: np.ndarray,
        rng: np.random.Generator,
        rungs: np.ndarray | None = None,
        hold: int = 1,
    ) -> None:
        self._blueprint, self._rng, self._rungs = blueprint, rng, rungs
        self._epsilons = epsilons[:, None].repeat(blueprint.spec.players, 1)
        self._state = np.zeros((len(epsilons), *blueprint.state_shape), np.float32)
        self._previous = np.full((len(epsilons), blueprint.spec.players), NO_ACTION)
        self._stacks = FrameStacks(blueprint)
        self._holds = EzGreedy(hold, self._previous.shape, rng) if hold > 1 else None
        self._absent = np.zeros(self._previous.shape, bool)

    def ask(self, step: Step) -> PolicyInput:
        state, previous = self._state[step.envs], self._previous[step.envs]
        if step.first.any():
            state[step.first], previous[step.first] = 0, NO_ACTION
            if self._rungs is not None:
                starting = step.envs[step.first]
                self._epsilons[starting] = self._rng.choice(self._rungs, previous[step.first].shape)
        if self._blueprint.lstm and self._blueprint.spec.team:
            self._refuse_newcomers(step)
        reward = clip_rewards(step.reward, self._blueprint)
        rows = step.observation | {PREVIOUS_ACTION: previous, REWARD: reward}
        stacked = self._stacks.push(step.envs, step.first, rows)
        stacked.pop(OWN_CARDS, None)
        return PolicyInput(rows, stacked, state)

    def move(
        self, step: Step, question: PolicyInput, q: np.ndarray, state: np.ndarray, floor: float = 0
    ) -> PolicyStep:
        """`floor` is the least epsilon."""
        if not np.isfinite(q).all():
            raise RunError("the network's Q-values are not finite: are the observations huge?")
        envs, mask = step.envs, question.rows.get(MASK)
        epsilons = np.maximum(self._epsilons[envs], floor)
        if self._holds:
            actions = self._holds.choose(step, q, mask, epsilons, self._previous[envs])
        else:
            actions = epsilon_greedy(q, mask, epsilons, self._rng)
        self._state[envs], self._previous[envs] = state, actions
        return PolicyStep(question.rows, question.state, q, actions)

    def _refuse_newcomers(self, step: Step) -> None:
        """Their memory would have run on empty rows, which a trained policy never gets."""
        absent = ~step.observation[MASK].any(-1)
        if (self._absent[step.envs] & ~absent)[~step.first].any():
            raise RunError(
                f"a player joined {self._blueprint.env_id} in the middle of an episode. R2D2 needs "
                "all from the start, so use algorithm=apex."
            )
        self._absent[step.envs] = absent
