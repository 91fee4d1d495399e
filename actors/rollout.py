"""The exploring play of one actor, apart from where its policy runs and where its items go."""

import copy

import numpy as np

from ..agents.policy.acting import ActorState, PolicyInput
from ..agents.spec import AgentSpec
from ..core import seeds
from ..core.algorithm_facts import AlgorithmFacts
from ..core.experience import ACTION, Exploring, PolicyStep
from ..envs.batched import BatchedEnvs, Step
from ..envs.multiagent.teams import TeamEnvs
from .experience.builder import ChunkBuilder, ChunkDraft


class Rollout:
    """An actor's environments, with the state of its policy in each and its recent rows.

    `inputs` is what the policy is asked next, `record` takes its answer, and `advance` acts on it.
    Final observations are asked about too, since truncated episodes bootstrap there.
    """

    def __init__(
        self, agent: AgentSpec, facts: AlgorithmFacts, envs: BatchedEnvs, slot: int, lease: int
    ) -> None:
        config, self._envs, self.count = agent.config, envs, envs.count
        self.figures, self.figure_names = envs.figures, config.figure_names
        self._rng = seeds.generator(config.seed, "exploration", lease)
        # Dealt out in turn, so that a missing actor leaves no end of a range of epsilons bare.
        self._run_envs = slot + config.actors.count * np.arange(envs.count)
        self._state = ActorState(agent, facts.state_shape)
        self._state.reserve(envs.count)
        self._builder = ChunkBuilder(config, agent.env, facts, envs.count)
        self.step = envs.reset(seeds.training_seed(config.seed, lease, envs.count))
        self.inputs = self._observe(self.step)

    def record(self, answer: PolicyStep) -> ChunkDraft | None:
        """Keeps the policy's answer. Every few steps, that completes a chunk."""
        if not self.step.repeats:
            self._state.advance(self.step.envs, answer)
        return self._builder.add(self.step, self.inputs, answer)

    def advance(self, answer: PolicyStep) -> Step:
        """Steps the environments. Call `observe` next."""
        if answer.decision and isinstance(self._envs, TeamEnvs):
            self.step = self._envs.step(self.step.envs, answer.action, answer.decision[ACTION])
        else:
            self.step = self._envs.step(self.step.envs, answer.action)
        return self.step

    def observe(self) -> None:
        """Makes the newest step the policy's next input."""
        self.inputs = self._observe(self.step)

    def _observe(self, step: Step) -> PolicyInput:
        envs, state = step.envs, self._state
        if step.repeats:  # so the policy must not remember it yet
            state = copy.deepcopy(state)
        first = step.first if step.resumed is None else step.first & ~step.resumed
        rows, recurrent, _, stored = state.observe(envs, first, step.observation, step.input_reward)
        exploring = Exploring(first, self._run_envs[envs], self._rng, state.carried(envs))
        return PolicyInput(rows, recurrent, exploring, stored)
