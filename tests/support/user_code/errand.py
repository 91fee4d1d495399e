"""A task that needs memory, a mask and a mixed action at once."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

DOORS, STEPS = 3, 4


class Errand(gym.Env):
    """The first observation names a door and a level, and only the last action counts.

    A fourth door pays half. Where the mask closes the right one, it is the best that is left. So
    the best return is 1 or ½, and 5/6 on average. Without memory, no policy gets over 0.35.
    """

    observation_space = spaces.Box(-1, 1, (DOORS + 2,))
    action_space = spaces.Dict({"door": spaces.Discrete(DOORS + 1), "level": spaces.Box(-1, 1)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, self.closed = self.np_random.integers(DOORS, size=2)
        self.level, self.t = self.np_random.uniform(-0.8, 0.8), 0
        return self.show([*np.eye(DOORS)[self.door], self.level])

    def step(self, action):
        assert action["door"] != self.closed
        self.t += 1
        worth = {self.door: 1, DOORS: 0.5}.get(action["door"], 0)
        reward = worth * (1 - abs(action["level"][0] - self.level)) * (self.t == STEPS)
        observation, info = self.show([0] * (DOORS + 1))
        return observation, reward, self.t == STEPS, False, info

    def show(self, cue):
        mask = {"door": np.arange(DOORS + 1) != self.closed, "level": None}
        return np.float32([*cue, self.t / STEPS]), {"action_mask": mask}
