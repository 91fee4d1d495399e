"""A round trip through random cities in the unit square. Each action picks the next city."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_FROM_HERE, _FROM_HOME = slice(0, 3), slice(3, 6)  # two offsets, and the distance


class Tours(gym.Env):
    """The trip starts at home, which is one of the `cities`. A visited city's row is zeros."""

    def __init__(self, cities: int = 20) -> None:
        self._count = cities - 1
        table = spaces.Box(-2, 2, (self._count, 6), np.float32)
        self.observation_space = spaces.Dict(cities=table)
        self.action_space = spaces.Discrete(self._count)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        places = self.np_random.random((self._count + 1, 2))
        offsets = places[1:] - places[:, None]
        lengths = np.linalg.norm(offsets, axis=-1, keepdims=True)
        # [where the traveller stands, city, feature], with home first.
        self._views = np.empty((self._count + 1, self._count, 6), np.float32)
        self._views[..., _FROM_HERE] = np.concatenate([offsets, lengths], -1)
        self._views[..., _FROM_HOME] = self._views[0, :, _FROM_HERE]
        self._here, self._left = 0, set(range(self._count))
        return {"cities": self._views[0].copy()}, {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._left.remove(int(action))
        *_, way, _, _, way_home = self._views[self._here, action].tolist()
        self._here, self._views[:, action] = action + 1, 0
        length = way if self._left else way + way_home
        return {"cities": self._views[self._here].copy()}, -length, not self._left, False, {}


def nearest_neighbour(observation: Any) -> int:
    cities = observation["cities"]
    return int(np.where(cities.any(1), cities[:, _FROM_HERE][:, -1], np.inf).argmin())
