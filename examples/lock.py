"""A task that random play never solves, and two teachers: `qtroupe train lock.yaml`.

Each of 30 dials has one right setting of 4. A wrong one ends the episode, and only the last pays.
"""

from typing import Any

import gymnasium as gym
import numpy as np

SETTINGS = 4
CODE = np.random.default_rng(0).integers(SETTINGS, size=30)


class Lock(gym.Env):
    """The observation is the number of dials that are set."""

    def __init__(self, dials: int = len(CODE)) -> None:
        self.observation_space = gym.spaces.Discrete(dials + 1)
        self.action_space = gym.spaces.Discrete(SETTINGS)
        self.dials = dials

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        self.dial = 0
        return self.dial, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        right = bool(action == CODE[self.dial])
        self.dial += right
        is_open = self.dial == self.dials
        info = {"is_success": is_open, "dials": self.dial}
        return self.dial, float(is_open), is_open or not right, False, info


def teacher(observation: int) -> int:
    return CODE[observation]


def careless_teacher(observation: int) -> int:
    """It slips at one dial in 20, so it opens the lock about one time in five."""
    return (CODE[observation] + (np.random.random() < 0.05)) % SETTINGS  # noqa: NPY002
