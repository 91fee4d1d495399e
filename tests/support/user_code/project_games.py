"""A game whose players have an `info`, and which takes the run's progress."""

from gymnasium import spaces
from pettingzoo import ParallelEnv


class Pair(ParallelEnv):
    possible_agents = ["a", "b"]
    metadata = {}
    progress = 0

    def observation_space(self, agent):
        return spaces.Discrete(4)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def set_progress(self, env_steps):
        self.progress = env_steps

    def reset(self, seed=None, options=None):
        self.agents, self.moves = ["a", "b"], 0
        return dict.fromkeys("ab", 0), {"a": {}, "b": {}}

    def step(self, actions):
        self.moves += 1
        over = self.moves == 3
        self.agents = [] if over else self.agents
        infos = {"a": {"progress": self.progress}, "b": {"moves": self.moves}}
        return *(dict.fromkeys("ab", one) for one in (self.moves, 1.0, over, False)), infos
