"""A bit that is shown once and asked for much later, as in bsuite's memory length task.

From this folder: `qtroupe train long-memory env.id=memory_length:MemoryLength`.
"""

import gymnasium as gym
import numpy as np


class MemoryLength(gym.Env):
    """The first observation shows the bit as ±1, and the last one asks for it. Those between hold
    `noise` distracting values. The answer earns 1 if it is right and else −1, and is all that pays.
    """

    def __init__(self, delay: int = 200, noise: int = 0) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (2 + noise,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self._delay, self._noise, self._time, self._bit = delay, noise, 0, 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._time, self._bit = 0, int(self.np_random.integers(2))
        return self._observe(), {}

    def step(self, action: int) -> tuple:
        answers = self._time == self._delay
        self._time += 1
        reward = (1.0 if action == self._bit else -1.0) if answers else 0.0
        return self._observe(), reward, answers, False, {}

    def _observe(self) -> np.ndarray:
        observation = np.zeros(2 + self._noise, np.float32)
        observation[:2] = (2 * self._bit - 1) * (self._time == 0), self._time == self._delay
        if self._noise:
            observation[2:] = self.np_random.uniform(-1, 1, self._noise)
        return observation
