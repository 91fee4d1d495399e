"""An environment with long episodes."""

import gymnasium as gym
import numpy as np


class Year(gym.Env):
    """Shows its age, pays 1 a step, and terminates after 1,500."""

    observation_space, action_space = gym.spaces.Box(0, 1500, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.float32([0]), {}

    def step(self, action):
        self.age += 1
        return np.float32([self.age]), 1.0, self.age == 1500, False, {"age": self.age}
