"""The actor role: steps a batch of environments and ships what happens to replay."""

import copy
import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..agents.policy.acting import ActorState
from ..agents.spec import AgentSpec
from ..core import seeds
from ..core.algorithm_facts import AlgorithmFacts
from ..core.experience import ACTION, Exploring, PolicyStep
from ..core.figures import FIGURE_COUNT, FIGURE_SUM, FigureNames
from ..envs.batched import BatchedEnvs, Step
from ..envs.multiagent.teams import TeamEnvs
from ..processes.stopwatch import WAITING, Stopwatch
from .inference import Inference
from .shipping import BUILDING, Shipper

if TYPE_CHECKING:
    from ..evaluation.evaluator import Evaluator

_CURRICULUM_SECONDS = 0.8  # heartbeats round it up to about one


class Interaction:
    """An actor's environments, with the state of its policy in each.

    `inputs` is what the policy is asked next, `record` takes its answer, and `advance` acts on it.
    Final observations are asked about too, since truncated episodes bootstrap there.
    """

    def __init__(
        self, agent: AgentSpec, facts: AlgorithmFacts, envs: BatchedEnvs, slot: int, lease: int
    ) -> None:
        config, self._envs, self.count = agent.config, envs, envs.count
        self.figures, self.figure_names = envs.figures, FigureNames(config.figure_names)
        self._rng = seeds.generator(config.seed, "exploration", lease)
        # Dealt out in turn, so that a missing actor leaves no end of a range of epsilons bare.
        self._run_envs = slot + config.actors.count * np.arange(envs.count)
        self._state = ActorState(agent.env, facts.state_shape, agent.input_reward_clip, envs.count)
        self.step = envs.reset(seeds.training_seed(config.seed, lease, envs.count))
        self.observe()

    def record(self, answer: PolicyStep) -> None:
        """Keeps what the policy must remember of its answer."""
        if not self.step.repeats:
            self._state.advance(self.step.envs, answer)

    def advance(self, answer: PolicyStep) -> Step:
        """Steps the environments. Call `observe` next."""
        action = self.inputs.for_env(answer.action)
        if answer.decision and isinstance(self._envs, TeamEnvs):
            greedy = self.inputs.for_env(answer.decision[ACTION])
            self.step = self._envs.step(self.step.envs, action, greedy)
        else:
            self.step = self._envs.step(self.step.envs, action)
        return self.step

    def observe(self) -> None:
        """Makes the newest step the policy's next input."""
        step, envs, state = self.step, self.step.envs, self._state
        if step.repeats:  # so the policy must not remember it yet
            state = copy.deepcopy(state)
        first = step.first if step.resumed is None else step.first & ~step.resumed
        inputs = state.observe(envs, first, step.observation, step.input_reward)
        exploring = Exploring(first, self._run_envs[envs], self._rng, state.carried(envs))
        self.inputs = inputs._replace(exploring=exploring)


class SharedInteraction(Interaction):
    """An interaction with one environment, which evaluation borrows between two episodes."""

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


class Curriculum:
    """Tells environments the run's steps: at once, for their first episodes, and then when called.

    Unless it is `timed`, it passes on every change, as an inline run must not depend on the clock.
    """

    def __init__(self, envs: BatchedEnvs, env_steps: Callable[[], int], timed: bool) -> None:
        self._envs, self._env_steps, self._pause = envs, env_steps, _CURRICULUM_SECONDS * timed
        self._told, self._due_at = -1, 0.0
        self()

    def __call__(self) -> None:
        if (env_steps := self._env_steps()) > self._told and time.monotonic() >= self._due_at:
            self._envs.set_progress(env_steps)
            self._told, self._due_at = env_steps, time.monotonic() + self._pause


class Actor:
    """The actor's loop. `claim` turns its steps so far into the total that the budget allows.

    `curriculum` is called before each step. Where only one copy of the environment can exist, the
    interaction is a `SharedInteraction`, on which the `evaluator` plays whenever a score is due.
    """

    def __init__(
        self,
        interaction: Interaction,
        inference: Inference,
        shipper: Shipper,
        claim: Callable[[int], int] | None = None,
        curriculum: Callable[[], None] = lambda: None,
        evaluator: "Evaluator | None" = None,
    ) -> None:
        self._interaction, self._inference, self._evaluator = interaction, inference, evaluator
        self._shipper, self._claim, self._curriculum = shipper, claim, curriculum
        self._returns = np.zeros(interaction.count)
        self._env_steps = self._allowed_steps = 0
        self._reward_sum = 0.0
        self._totals: dict[str, float] = {"episodes": 0, "return_sum": 0.0}
        phases = ["environment", "policy", BUILDING] + ["evaluating"] * bool(evaluator)
        self._watch = Stopwatch(*phases)

    def step(self, timeout: float) -> None:
        """Steps each environment once, or waits up to `timeout` for whatever holds it back."""
        if self._evaluator and self._lends_environment(self._evaluator):
            self._evaluator.step(timeout)
            self._watch.lap("evaluating")
            return
        interaction = self._interaction
        if not self._shipper.ready(interaction.step, interaction.inputs, timeout, self._watch):
            return
        if self._claim and self._env_steps >= self._allowed_steps:
            self._allowed_steps = self._claim(self._env_steps)
            if self._env_steps >= self._allowed_steps:
                time.sleep(timeout)
                self._watch.lap(WAITING)
                return
        answer = self._inference.step(interaction.inputs, timeout)
        self._watch.lap("policy")
        if answer:
            self._act(answer)

    def counters(self) -> dict[str, float]:
        version = self._inference.version
        counters = self._watch.counters() | self._totals
        if self._evaluator:
            counters["played_steps"] = self._evaluator.counters()["played_steps"]
        return counters | {
            "env_steps": self._env_steps,
            "reward_sum": self._reward_sum,
            "waited_seconds": self._watch.seconds[WAITING],
            "weights_updates": version.updates if version else 0,
        }

    def _lends_environment(self, evaluator: "Evaluator") -> bool:
        assert isinstance(self._interaction, SharedInteraction)
        return evaluator.final or (evaluator.fetch() and self._interaction.borrow())

    def _act(self, answer: PolicyStep) -> None:
        self._shipper.add(self._interaction.step, self._interaction.inputs, answer)
        self._interaction.record(answer)
        self._watch.lap(BUILDING)
        self._curriculum()
        step = self._interaction.advance(answer)
        steps, score = len(step.envs) - int(np.count_nonzero(step.first)), step.score
        reward = sum(score.tolist())  # which is quicker than NumPy for so few
        self._env_steps += steps
        self._reward_sum += reward
        self._returns[step.envs] += score
        if step.last.any() and not step.goes_on:
            self._count_episodes(step.envs[step.completed])
            self._returns[step.envs[step.last]] = 0
        self._watch.lap("environment")
        self._interaction.observe()

    def _count_episodes(self, ended: np.ndarray) -> None:
        # Replaced and never changed, so that the heartbeats' thread always sees whole episodes.
        totals = self._totals.copy()
        totals["episodes"] += len(ended)
        totals["return_sum"] += float(self._returns[ended].sum())
        for figures in filter(None, self._interaction.figures(ended.tolist())):
            for name, value in figures.items():
                if self._interaction.figure_names.admits(name):
                    total, count = FIGURE_SUM + name, FIGURE_COUNT + name
                    totals[total] = totals.get(total, 0) + value
                    totals[count] = totals.get(count, 0) + 1
        self._totals = totals
