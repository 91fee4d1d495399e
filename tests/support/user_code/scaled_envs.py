"""One small task, in awkward units and with wild values. Chance scores 10 of 20.

Runs in `stored` name `Side`, so it must stay as it is.
"""

import gymnasium as gym
import numpy as np


class Side(gym.Env):
    """Say on which side of 0 a number lies, 20 times. `info["right"]` counts the right answers.

    The number is shown as `shift + scale·x`, and a right answer pays `pay` on top of `wage`.
    `wild` is each copy's first reading, and `windfall` its first reward. With probability `rate`,
    a step also pays `spike` and shows `glitch`, whatever the action.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(
        self, shift=0, scale=1, wage=0, pay=1, wild=0, windfall=0, spike=0, glitch=0, rate=0
    ):
        self.shift, self.scale, self.wage, self.pay = shift, scale, wage, pay
        self.wild, self.windfall = wild, windfall
        self.spike, self.glitch, self.rate = spike, glitch, rate

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.right = 0
        return self.reading(), {}

    def step(self, action):
        self.steps += 1
        self.right += (right := int(action == (self.x > 0)))
        reward, self.windfall = self.reward(action, right) + self.windfall, 0
        return self.reading(), reward, self.steps == 20, False, {"right": self.right}

    def reward(self, action, right):
        return self.wage + self.pay * (right + self.seldom(self.spike))

    def reading(self):
        self.x = self.np_random.uniform(-1, 1)
        shown, self.wild = self.wild or self.seldom(self.glitch) or self.x, 0
        return np.array([self.shift + self.scale * shown])

    def seldom(self, value):
        return value if value and self.np_random.random() < self.rate else 0


class Timed(Side):
    """It also shows the step."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def reading(self):
        return np.append(super().reading(), self.steps)


class Rise(Side):
    """Say whether a price near 1,000 has just risen. With two frames, about 19.5 is the best."""

    price = 1000.0

    def reading(self):
        before, self.price = self.price, 1000 + self.np_random.uniform(-1, 1)
        self.x = self.price - before
        return np.array([self.price])


class Deadline(Side):
    """Say whether the first of two Unix times, up to a minute apart, is the later."""

    observation_space = gym.spaces.Box(0, np.inf, (2,), np.float64)

    def reading(self):
        times = 1.7e9 + self.np_random.uniform(0, 60, 2)
        self.x = times[0] - times[1]
        return times


class Gamble(Side):
    """Action 1 pays `pay`, and seldom `spike` too. Action 0 pays nothing, and counts as right."""

    def reward(self, action, right):
        return float(action and self.pay + self.seldom(self.spike))

    def reading(self):
        self.x = -1
        return self.np_random.uniform(-1, 1, 1)
