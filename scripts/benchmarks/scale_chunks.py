"""Chunks as an actor builds them, for observations of three sizes."""

from typing import Any

import gymnasium
import numpy as np

from qtroupe.actors.experience.builder import ChunkBuilder
from qtroupe.actors.experience.items import choose_items
from qtroupe.actors.players import ActorState, PolicyStep
from qtroupe.agents.networks.spec import Blueprint
from qtroupe.core.experience import Chunk
from qtroupe.envs.batched import Step
from qtroupe.envs.opening import open_envs
from qtroupe.launch.plan import Plan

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


class RandomPlayers(ActorState):
    """With random Q-values in place of a network."""

    def __init__(self, blueprint: Blueprint, envs: int, rng: np.random.Generator) -> None:
        super().__init__(blueprint, np.zeros(envs), rng)

    def play(self, step: Step) -> PolicyStep:
        question = self.ask(step)
        q = self._rng.random((*step.reward.shape, self._blueprint.spec.actions), np.float32)
        return self.move(step, question, q, question.state)


def record_chunks(plan: Plan, count: int) -> list[Chunk]:
    """An actor's first chunks."""
    config, blueprint, rng = plan.config, plan.blueprint, np.random.default_rng(0)
    envs = open_envs(config.env, blueprint.spec, config.actors.envs)
    players = RandomPlayers(blueprint, envs.count, rng)
    builder = ChunkBuilder(choose_items(config, blueprint), config.agent, blueprint, envs.count)
    step, chunks = envs.reset(0), []
    while len(chunks) < count:
        move = players.play(step)
        if chunk := builder.add(step, move):
            chunks.append(chunk)
        step = envs.step(step.envs, move.actions)
    envs.close()
    return chunks
