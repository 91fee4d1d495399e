"""Scripted players, and a game in which their results are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


def lowest(observation, action_mask):
    return int(action_mask.argmax())


def highest(observation, action_mask):
    return int(np.flatnonzero(action_mask)[-1])


def second(observation):
    return 1


class Bids(ParallelEnv):
    """All bid 0, 1 or 2 at once. Each earns its bid, and the first seat also its `edge`. With
    `zero_sum`, the mean of those is taken from each. It renders a secret."""

    metadata = {"render_modes": ["ansi", "rgb_array"]}

    def __init__(self, players=2, edge=0, zero_sum=True, continuous=False, render_mode=None):
        self.possible_agents = ["north", "east", "south"][:players]
        self.edge, self.zero_sum, self.render_mode = edge, zero_sum, render_mode
        self.actions = spaces.Box(0, 2, ()) if continuous else spaces.Discrete(3)

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.show(), {}

    def step(self, actions):
        earned = np.array([actions[one] for one in self.agents], float)
        earned[0] += self.edge
        rewards = dict(zip(self.agents, earned - self.zero_sum * earned.mean(), strict=True))
        self.agents = []
        return self.show(), rewards, dict.fromkeys(rewards, True), {}, {}

    def show(self):
        return {one: np.float32([70 + seat]) for seat, one in enumerate(self.possible_agents)}

    def render(self):
        return "secret" if self.render_mode == "ansi" else np.zeros((8, 8, 3), np.uint8)
