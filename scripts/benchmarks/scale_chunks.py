"""Chunks as an actor builds them, for observations of three sizes."""

from typing import Any

import gymnasium
import numpy as np

from qtroupe.actors.builder import ChunkBuilder
from qtroupe.agents.policy.acting import ActorState
from qtroupe.core.experience import Chunk, PolicyStep
from qtroupe.envs.batched import Step
from qtroupe.envs.opening import open_envs
from qtroupe.roles.place import Plan

_NOISE = "scale_chunks:Noise-v0"

# Settings that differ from the defaults. Capacities are small, so that replay is soon evicting.
SIZES: dict[str, dict[str, Any]] = {
    "cartpole": {"env": {"id": "CartPole-v1"}, "replay": {"capacity": 200_000}},
    "minatar": {
        "env": {"id": _NOISE, "kwargs": {"shape": [10, 10, 4], "dtype": "bool"}},
        "replay": {"capacity": 100_000},
    },
    "4x84x84": {
        "env": {"id": _NOISE, "kwargs": {"shape": [4, 84, 84], "dtype": "uint8"}},
        "replay": {"capacity": 2000},
        "actors": {"envs": 8},
        "learner": {"batch_size": 64},
    },
}


class Noise(gymnasium.Env):
    """Random screens, so the figures hold for observations that do not compress."""

    def __init__(self, shape: list[int], dtype: str) -> None:
        high = 1 if dtype == "bool" else 255
        self.observation_space = gymnasium.spaces.Box(0, high, tuple(shape), np.dtype(dtype).type)
        self.action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action: int) -> tuple[Any, ...]:
        return self.observation_space.sample(), self.np_random.random(), False, False, {}


gymnasium.register("Noise-v0", Noise, max_episode_steps=500)


class RandomActor:
    """Builds chunks as an actor does, with random Q-values in place of a network's."""

    def __init__(self, plan: Plan, envs: int, rng: np.random.Generator) -> None:
        # Late, since a shard's process imports the benchmark again, and must stay free of torch.
        from qtroupe.agents.policy.runner import PolicyRunner

        facts = plan.facts.algorithm
        self._actions, self._rng = plan.spec.actions, rng
        self._runner = PolicyRunner(plan.agent)  # for first priorities
        self._state = ActorState(plan.spec, facts.state_shape, plan.agent.input_reward_clip, envs)
        self._builder = ChunkBuilder(plan.config, plan.spec, facts, envs)

    def play(self, step: Step) -> tuple[np.ndarray, Chunk | None]:
        """The actions, and a chunk if this step completes one."""
        inputs = self._state.observe(step.envs, step.first, step.observation, step.reward)
        q = self._rng.random((*step.reward.shape, self._actions), np.float32)
        actions = q.argmax(-1)
        answer = PolicyStep(actions, inputs.state, {"q": q}, decision={}, extras={}, carried={})
        self._state.advance(step.envs, answer)
        if (draft := self._builder.add(step, inputs, answer)) is None:
            return actions, None
        errors = self._runner.first_errors(draft.columns) if draft.columns else None
        return actions, draft.finish(errors)


def record_chunks(plan: Plan, count: int) -> list[Chunk]:
    """An actor's first chunks."""
    envs = open_envs(plan.config.env, plan.spec, plan.config.actors.envs)
    actor = RandomActor(plan, envs.count, np.random.default_rng(0))
    step, chunks = envs.reset(0), []
    while len(chunks) < count:
        actions, chunk = actor.play(step)
        if chunk:
            chunks.append(chunk)
        step = envs.step(step.envs, actions)
    envs.close()
    return chunks
