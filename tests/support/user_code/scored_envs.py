"""Small tasks whose true mean return is known, and whose episodes may repeat."""

import random

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS = []  # one entry for each step of any copy in this process
MODULE_RNG = np.random.default_rng(0)


def idle(observation):
    return 0


class Task(gym.Env):
    """Episodes of `length` steps that show `seen` and pay `pay()`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)
    seen = 0.0

    def __init__(self, length=1):
        self.length = length

    def start(self, seed):
        pass

    def pay(self, action):
        return 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.start(seed)
        return np.float32([self.seen]), {}

    def step(self, action):
        STEPS.append(action)
        self.t += 1
        reward = float(self.pay(action))
        return np.float32([self.seen]), reward, self.t >= self.length, False, {}


class ZeroMean(Task):
    """One action wins a normal draw and the other loses it, so every true mean is 0."""

    def start(self, seed):
        self.seen = self.np_random.normal()

    def pay(self, action):
        self.start(None)
        return self.np_random.normal() * (2 * action - 1)


class Days(Task):
    """Each reset moves on to the next day, and day d pays d. The day may not be `shown`."""

    def __init__(self, days=100, shown=True, noise=0.0, resets_a_day=1):
        super().__init__()
        self.days, self.shown, self.noise, self.resets_a_day = days, shown, noise, resets_a_day
        self.resets = -1

    def start(self, seed):
        self.resets += 1
        self.day = self.resets // self.resets_a_day % self.days
        self.seen = self.day * self.shown + (self.noise and self.np_random.normal(0, self.noise))

    def pay(self, action):
        return self.day


class SlippingDays(Days):
    """Its days are not shown, and each pays a little more or less by luck."""

    def __init__(self):
        super().__init__(shown=False)

    def pay(self, action):
        return self.day + self.np_random.normal(0, 0.1)


class Cursor(Task):
    """Its steps walk round a table of 10 rows, and a reset does not move."""

    row = -1

    def pay(self, action):
        self.row = (self.row + 1) % 10
        return self.row


class OwnGenerator(Task):
    """Pays 1 with probability `p`, from a generator that every copy seeds alike."""

    def __init__(self, p):
        super().__init__()
        self.p, self.rng = p, np.random.default_rng(7)

    def pay(self, action):
        return self.rng.random() < self.p


class FixedSeed(Task):
    """Every reset takes the same seed: its own generator's, or NumPy's global one."""

    def __init__(self, length=3, shared=False):
        self.length, self.shared = length, shared

    def start(self, seed):
        if self.shared:
            np.random.seed(0)  # noqa: NPY002
        else:
            gym.Env.reset(self, seed=0)

    def pay(self, action):
        return np.random.normal() if self.shared else self.np_random.normal()  # noqa: NPY002


class Rare(Task):
    """One episode in 50 pays 50, and nothing shows which. `source` says where the luck is from."""

    def __init__(self, source):
        super().__init__()
        self.source = source

    def start(self, seed):
        if self.source == "own":
            self.rng = random.Random(seed)
        if self.source == "start":
            self.lucky = np.random.default_rng(seed).random() < 0.02

    def pay(self, action):
        if self.source == "start":
            return 50 * self.lucky
        generators = {"seeded": self.np_random, "global": random, "module": MODULE_RNG}
        return 50 * ((generators.get(self.source) or self.rng).random() < 0.02)


class Counting(Task):
    """Deterministic, but for a total of its steps, which changes nothing."""

    total = 0

    def pay(self, action):
        self.total += 1
        return 1.0
