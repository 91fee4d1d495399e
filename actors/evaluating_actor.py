"""An actor that also evaluates, for an environment of which only one copy can exist."""

import dataclasses
from collections.abc import Callable

from ..agents.spec import AgentSpec
from ..core import seeds
from ..core.algorithm_facts import AlgorithmFacts
from ..core.experience import PolicyStep
from ..envs.batched import BatchedEnvs, Step
from ..evaluation.evaluator import Evaluator
from ..protocol.clients import ReplayWriter
from .actor import Actor
from .inference.sources import Inference
from .rollout import Rollout


class SharedRollout(Rollout):
    """A rollout of one environment, which evaluation borrows between two episodes."""

    def __init__(
        self, agent: AgentSpec, facts: AlgorithmFacts, envs: BatchedEnvs, slot: int, lease: int
    ) -> None:
        super().__init__(agent, facts, envs, slot, lease)
        self._seeds = seeds.later_training_seeds(agent.config.seed, lease)
        self._most_steps = envs.time_limit or agent.config.evaluation.max_steps
        self._steps_left: int | None = None  # for this episode, once evaluation waits for it

    @property
    def _between_episodes(self) -> bool:
        return bool(self.step.last[0]) and not self.step.goes_on

    def borrow(self) -> bool:
        """Asks for the environment, and returns whether it is free until the next `advance`."""
        if self._steps_left is None:
            self._steps_left = self._most_steps
        return self._between_episodes

    def advance(self, answer: PolicyStep) -> Step:
        if self._steps_left is None:
            return super().advance(answer)
        if self._between_episodes:
            # Without a seed of its own, training would go on from evaluation's, the same each time.
            self.step, self._steps_left = self._envs.reset(next(self._seeds)), None
            return self.step
        step = super().advance(answer)
        self._steps_left -= 1
        if not self._steps_left:  # an endless episode is truncated
            self.step = dataclasses.replace(step, last=step.last | True, goes_on=False)
        return self.step


class EvaluatingActor(Actor):
    """Trains, and lets an `Evaluator` play on the same environment whenever a score is due."""

    def __init__(
        self,
        rollout: SharedRollout,
        inference: Inference,
        replay: ReplayWriter,
        claim: Callable[[int], int] | None,
        curriculum: Callable[[], None],
        evaluator: Evaluator,
    ) -> None:
        super().__init__(rollout, inference, replay, claim, curriculum)
        self._borrow, self._evaluator = rollout.borrow, evaluator
        self._watch.seconds["evaluating"] = 0.0

    def step(self, timeout: float) -> None:
        evaluator = self._evaluator
        if evaluator.final or (evaluator.fetch() and self._borrow()):
            evaluator.step(timeout)
            self._watch.lap("evaluating")
        else:
            super().step(timeout)

    def counters(self) -> dict[str, float]:
        return super().counters() | {"played_steps": self._evaluator.counters()["played_steps"]}
