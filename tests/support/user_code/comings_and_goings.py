"""PettingZoo games whose players leave and come back, or whose rewards are their own."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec


class Pair(ParallelEnv):
    """Two players who see the time, for `length` steps. `pay` gives the rewards."""

    metadata, render_mode, possible_agents = {}, None, ["a", "b"]
    seen, moves, length = spaces.Box(0, 9, (1,), np.float32), spaces.Discrete(2), 6

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a", "b"]
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        return self.show(self.agents), {one: {} for one in self.agents}

    def show(self, agents):
        return {one: np.float32([self.t]) for one in agents}

    def step(self, actions):
        self.t, self.flags = self.t + 1, {}
        pay = dict.fromkeys(self.agents, 0.0) | self.pay(actions)
        over = self.t == self.length
        ended = {one: over or self.flags.get(one) == "terminated" for one in pay}
        cut = {one: self.flags.get(one) == "truncated" for one in pay}
        self.agents = [one for one in self.agents if not (over or one in self.flags)]
        return self.show({*pay, *self.agents}), pay, ended, cut, {one: {} for one in pay}


class Trip(Pair):
    """At first, action 1 sends b away until step 4. Step `paid_at` pays it 8, and staying 1."""

    def __init__(self, paid_at=4, leaves_as="unflagged"):
        self.paid_at, self.leaves_as = paid_at, leaves_as

    def pay(self, actions):
        if self.t == 1:
            self.left = actions["b"] == 1
            self.flags = {"b": self.leaves_as} if self.left else {}
            return {"b": float(not self.left)}
        if self.left and self.t == 4:
            self.agents = ["a", "b"]
        return {"b": 8.0} if self.left and self.t == self.paid_at else {}


class Shift(Pair):
    """Each step pays 1, and the time is hidden. b's shift is over, by truncation, after two."""

    def show(self, agents):
        return {one: np.float32([self.t if one == "a" else 9]) for one in agents}

    def pay(self, actions):
        self.flags = {"b": "truncated"} if self.t == 2 else {}
        return dict.fromkeys(self.agents, 1.0)


def shift_in_turns():
    env = parallel_to_aec(Shift())
    env.metadata = {"is_parallelizable": False}
    return env


class Hunt(Pair):
    """A catch pays a 10, and costs b 6. Both have costs of their own, so no sum is constant."""

    length = 20

    def pay(self, actions):
        caught = actions["a"] == actions["b"] and self.rng.random() < 0.1
        return {"a": 10 * caught - 0.1 * actions["a"], "b": 0.05 - 6 * caught}


class Escape(Pair):
    """A catch pays a 10, and each step without one pays b 1. So no step pays both."""

    length = 10

    def pay(self, actions):
        caught = actions["a"] == actions["b"] and self.rng.random() < 0.7
        return {"a": 10.0 * caught, "b": 1.0 - caught}


class Requests(Pair):
    """Each request goes to one player, who earns 1 with action 1. Every step costs both 0.1."""

    def pay(self, actions):
        asked = "ab"[(self.rng.integers(2) + actions["a"]) % 2]
        return {one: float(one == asked and actions[one]) - 0.1 for one in "ab"}


class Chores(Pair):
    """Work costs its player 0.3, and pays both 1."""

    def pay(self, actions):
        return {one: sum(actions.values()) - 0.3 * actions[one] for one in "ab"}


class Fields(Pair):
    """Each harvests its own field, and the weather that is good for one is bad for the other."""

    def pay(self, actions):
        weather = self.rng.normal()
        return {"a": actions["a"] + 3 * weather, "b": actions["b"] - 3 * weather}
