"""Picking the best of 1 to 19 random items. However an agent plays, it sees 10 on average.

A step costs next to nothing, so a run's speed is that of qtroupe itself.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_MOST_ITEMS, _FEATURES, _STEPS = 19, 5, 50


class Heaps(gym.Env):
    """The items are a table of `room` rows, padded with zeros, or else a `sequence`."""

    def __init__(self, room: int = 20, sequence: bool = False) -> None:
        self._room, self._sequence = room, sequence
        items = spaces.Sequence(spaces.Box(0, 1, (_FEATURES,)), stack=True)
        table = spaces.Box(0, 1, (room, _FEATURES))
        self.observation_space = spaces.Dict(items=items if sequence else table)
        self.action_space = spaces.Discrete(room)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return self._deal(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, self._time = float(self._items[action, 0]), self._time + 1
        return self._deal(), reward, self._time == _STEPS, False, {}

    def action_masks(self) -> np.ndarray:
        mask = np.zeros(self._room, bool)
        mask[: len(self._items)] = True
        return mask

    def _deal(self) -> dict[str, np.ndarray]:
        count = self.np_random.integers(1, _MOST_ITEMS + 1)
        self._items = self.np_random.random((count, _FEATURES), np.float32)
        if self._sequence:
            return {"items": self._items}
        table = np.zeros((self._room, _FEATURES), np.float32)
        table[:count] = self._items
        return {"items": table}
