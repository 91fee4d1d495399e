"""A user's own game, with rules that give it labels, symmetries and outcomes."""

import itertools
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from qtroupe.games import RULES, GameRules


class Naming(ParallelEnv):
    """Each of two players sees its partner's card, and the team earns 1 for each that is named."""

    metadata = {}
    possible_agents = ["a", "b"]

    def __init__(self, colours=3, fault=None):
        self.colours = colours

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.colours,))

    def action_space(self, agent):
        return spaces.Discrete(self.colours)

    def reset(self, seed=None, options=None):
        self.rng = (
            self.rng if seed is None and hasattr(self, "rng") else np.random.default_rng(seed)
        )
        self.agents = list(self.possible_agents)
        self.seen = dict(zip("ab", self.rng.integers(self.colours, size=2), strict=True))
        return self.observe(), {"a": {}, "b": {}}

    def observe(self):
        return {
            name: np.eye(self.colours, dtype=np.float32)[one] for name, one in self.seen.items()
        }

    def step(self, actions):
        self.agents = []
        reward = float(sum(actions[name] == card for name, card in self.seen.items()))
        return self.observe(), *(dict.fromkeys("ab", one) for one in (reward, True, False, {}))


@dataclass(frozen=True)
class NamingRules(GameRules):
    colours: int = 3
    fault: str | None = None

    def hidden(self):
        return 1, self.colours

    def labels(self, observation):
        cards = observation["observation"].argmax(-1)[:, ::-1, None]
        return cards + 9 * (self.fault == "labels")

    def symmetries(self):
        orders = map(np.array, itertools.permutations(range(self.colours)))
        return [(order, order * (self.fault != "symmetries")) for order in orders]

    def outcomes(self, final_observation, returns):
        return {"both": returns == 2}


RULES["ruled_games:Naming"] = NamingRules
