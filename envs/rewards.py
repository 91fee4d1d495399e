"""The rewards beneath an environment's wrappers: for scores, and for an agent with memory.

An agent learns from the outermost reward. A score is the reward beneath any wrapper that clips or
normalises it. An agent with memory reads the reward that evaluation will give it too.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ..core.spec import EnvSpec
from .masks import layers
from .wrappers import Adapting

METERED = "qtroupe rewards"
"""The key in `info` of a step's score and of the reward that the agent reads."""


class _Tap:
    """Takes the place of one layer's `step`, and adds up the rewards that the layer gives.

    A further wrapper would hide the layer's attributes from the one around it.
    """

    def __init__(self, layer: Any) -> None:
        self._step, self.total = layer.step, 0.0
        layer.step = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        returned = self._step(*arguments, **options)
        self.total += np.asarray(returned[1], np.float64).sum().item()
        return returned


class RewardMeter(gym.Wrapper):
    """Puts `METERED` into each step's `info`.

    score, read: the layers whose rewards those are.
    shaping: the layers inside and outside each wrapper that evaluation lacks, outermost first.
    """

    def __init__(self, env: gym.Env, score: Any, read: Any, shaping: list[tuple[Any, Any]]) -> None:
        super().__init__(env)
        self._score, self._read = _Tap(score), _Tap(read)
        self._shaping = [(_Tap(inside), _Tap(outside)) for inside, outside in shaping]
        self._taps = [self._score, self._read, *(tap for pair in self._shaping for tap in pair)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        returned = self.env.reset(seed=seed, options=options)
        self._clear()  # a wrapper may take steps of its own there
        return returned

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        read = self._read.total
        for inside, outside in self._shaping:
            read = inside.total + (read - outside.total)
        info = {**info, METERED: (self._score.total, read)}
        self._clear()
        return observation, reward, terminated, truncated, info

    def _clear(self) -> None:
        for tap in self._taps:
            tap.total = 0.0


def metered(
    env: gym.Env, stages: Sequence[gym.Env], adapting: Sequence[Adapting], spec: EnvSpec
) -> gym.Env:
    """The environment, in a `RewardMeter` if its scores or its agent's inputs are not its rewards.

    `stages` has the environment before each of `env.wrappers`, and after the last.
    """
    stack = list(layers(env))
    normalising = [one.depth + 1 for one in adapting if one.output == "reward"]
    clipping = [i + 1 for i, one in enumerate(stack) if isinstance(one, gym.wrappers.ClipReward)]
    score = max(normalising + clipping, default=0)
    read = max(normalising, default=0) if spec.reward_input == "unshaped" else 0
    inside = set(map(id, stack[read:]))
    shaping = [
        (stages[index], stages[index + 1])
        for index in reversed(spec.shaping_wrappers)
        if not read or id(stages[index + 1]) in inside
    ]
    return RewardMeter(env, stack[score], stack[read], shaping) if score or shaping else env
