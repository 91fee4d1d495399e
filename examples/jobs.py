"""One machine and a set of waiting jobs, of which each action picks the next: see docs/sets.md.

Until it is done, a job costs its weight in every minute. `shortest_first` is a rule to beat.
"""

from typing import Any

import gymnasium as gym
import numpy as np

MINUTES, WEIGHT = 0, 1

Observation = dict[str, np.ndarray]


class Jobs(gym.Env):
    """An episode starts with up to `most` jobs, and ends when all are done."""

    def __init__(self, most: int = 10) -> None:
        job = gym.spaces.Box(1, 10, (2,))
        self.observation_space = gym.spaces.Dict(jobs=gym.spaces.Sequence(job, stack=True))
        self.action_space, self.most = gym.spaces.Discrete(most), most

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        count = self.np_random.integers((self.most + 1) // 2, self.most + 1)
        self.jobs = self.np_random.uniform(1, 10, (count, 2)).astype(np.float32)
        return {"jobs": self.jobs}, {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        cost = self.jobs[action, MINUTES] * self.jobs[:, WEIGHT].sum()
        self.jobs = np.delete(self.jobs, action, 0)
        return {"jobs": self.jobs}, -float(cost), not len(self.jobs), False, {}


def shortest_first(observation: Observation) -> int:
    return int(observation["jobs"][:, MINUTES].argmin())
