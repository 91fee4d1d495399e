"""Your own environment. From this folder: `qtroupe train corridor.yaml`."""

from typing import Any

import gymnasium as gym


class Corridor(gym.Env):
    """Walk right to the exit. Every step costs 1, so the best return is 1 − length."""

    def __init__(self, length: int = 8) -> None:
        self.observation_space = gym.spaces.Discrete(length)
        self.action_space = gym.spaces.Discrete(2)
        self._exit = length - 1
        self._cell = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self._cell = 0
        return self._cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self._cell = max(0, self._cell + (1 if action else -1))
        return self._cell, -1.0, self._cell == self._exit, False, {}


gym.register("Corridor-v0", Corridor, max_episode_steps=50)
