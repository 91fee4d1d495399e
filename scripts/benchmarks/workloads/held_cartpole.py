"""CartPole as a user's module, which cannot be solved while a file `hold` lies beside it."""

import time
from pathlib import Path
from typing import Any

import gymnasium as gym

_HOLD = Path(__file__).with_name("hold")
_HELD_STEPS = 50


class HeldCartPole(gym.Wrapper):
    """Episodes that start under the hold are cut short, and are slow, to leave the CPUs idle."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._held, self._steps = _HOLD.exists(), 0
        return super().reset(seed=seed, options=options)

    def step(self, action: int) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        self._steps += 1
        if self._held:
            time.sleep(0.001)
            truncated = self._steps >= _HELD_STEPS
        return obs, reward, terminated, truncated, info
