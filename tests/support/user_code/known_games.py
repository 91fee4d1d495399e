"""Small PettingZoo games whose right answers are known."""

import itertools
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import parallel_to_aec

LOG = {}  # (game, episode) -> its `Record`, in this process
_NAMES = itertools.count(100)
ENDINGS = ((5, True), (11, False), (1, True), (8, True))  # (length, terminates)


class Moved(NamedTuple):
    actions: dict  # by seat, of those who moved
    rewards: dict  # by seat, of those who were playing


class Record(NamedTuple):
    length: int
    terminates: bool
    moves: list


def legal(episode, step, seat):
    return np.arange(3) != (episode + step + seat) % 3


class Spelling:
    """A player's observation spells out (game, episode, step, player), each from 1 but the step.

    With `leaver`, that player's game ends at step 3 of every other episode.
    """

    metadata = {}
    render_mode = None

    def __init__(self, players=3, shared=False, leaver=None, endings=ENDINGS, loud=True):
        self.possible_agents = [f"p{seat}" for seat in range(players)]
        self.shared, self.leaver, self.endings, self.loud = shared, leaver, endings, loud

    def observation_space(self, agent):
        spell, heard = spaces.Box(0, np.inf, (4,)), spaces.Discrete(4)
        return spaces.Dict(spell=spell, heard=heard, action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3, start=2)

    def observe(self, agent):
        seat = int(agent[1:])
        spell = np.float32([self.name, self.episode, self.t, seat + 1])
        return {"spell": spell, "heard": self.heard, "action_mask": self.legal(seat)}

    def legal(self, seat):
        return legal(self.episode, self.t, seat).astype(np.int8)

    def begin(self, seed):
        if seed is not None:
            self.name, self.episode = seed % 64 + 1, 0
        self.episode, self.t, self.heard = self.episode + 1, 0, 3
        self.agents = list(self.possible_agents)
        ending = self.endings[(self.name + self.episode) % len(self.endings)]
        LOG[self.name, self.episode] = self.record = Record(*ending, [])

    def play(self, actions):
        actions = {int(agent[1:]): action - 2 for agent, action in actions.items()}
        assert all(action >= 0 and self.legal(seat)[action] for seat, action in actions.items())
        seats = [int(agent[1:]) for agent in self.agents]
        common = 0.5 * self.t - self.episode % 3 + 0.25 * sum(actions.values())
        rewards = {seat: common + (0 if self.shared else seat) for seat in seats}
        self.record.moves.append(Moved(actions, rewards))
        self.t, self.heard = self.t + 1, min(actions.values()) if self.loud else 3
        over, leaves = self.t == self.record.length, self.t == 3 and self.episode % 2
        ends = over and self.record.terminates
        return (
            {f"p{seat}": reward for seat, reward in rewards.items()},
            {f"p{seat}": bool(ends or (leaves and seat == self.leaver)) for seat in seats},
            dict.fromkeys(self.agents, over and not ends),
        )


class SpellTogether(Spelling, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {one: self.observe(one) for one in self.agents}, {one: {} for one in self.agents}

    def step(self, actions):
        assert sorted(actions) == self.agents
        rewards, terminated, truncated = self.play(actions)
        self.agents = [one for one in self.agents if not (terminated[one] or truncated[one])]
        seen = {one: self.observe(one) for one in rewards}
        return seen, rewards, terminated, truncated, {one: {} for one in rewards}


class SpellInTurn(Spelling, AECEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.infos, self.agent_selection = {one: {} for one in self.agents}, self.agents[0]

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        self.rewards, self.terminations, self.truncations = self.play({mover: action})
        self._accumulate_rewards()
        after = self.agents.index(mover) + 1
        queue = self.agents[after:] + self.agents[:after]
        self.agent_selection = min(queue, key=self.terminations.get)
        self._deads_step_first()


class Unseeded(SpellInTurn):
    def begin(self, seed):
        super().begin(seed)
        self.name = next(_NAMES)


class Latecomer(SpellTogether):
    """Its last player comes after the first step."""

    def begin(self, seed):
        super().begin(seed)
        self.agents.pop()

    def step(self, actions):
        seen, *rest = super().step(actions)
        if self.t == 1 and self.agents:
            self.agents.append(self.possible_agents[-1])
        return seen | {one: self.observe(one) for one in self.agents}, *rest


def simultaneous_turns(**kwargs):
    return parallel_to_aec(SpellTogether(**kwargs))


class Matrix(ParallelEnv):
    """Two moves at once. The first earns nothing, and the second the sum of both players' `worth`,
    or for a second player that is a `rival`, that number less the sum.
    That player sees more, and has a third action.
    """

    metadata = {}
    possible_agents = ["left", "right"]
    worth = {"left": [1, 2], "right": [3, 0, 5]}

    def __init__(self, rival=None, alike=True):
        self.rival, self.alike = rival, alike

    def observation_space(self, agent):
        if agent == "left":
            return spaces.Box(0, 1, (1,))
        return spaces.Box(0, 1, (2,)) if self.alike else spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(len(self.worth[agent]))

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.show(), {}

    def step(self, actions):
        total = self.t * sum(self.worth[agent][action] for agent, action in actions.items())
        self.t += 1
        ended = dict.fromkeys(self.agents, self.t == 2)
        self.agents = [] if self.t == 2 else self.agents
        return (
            self.show(),
            {
                "left": total,
                "right": total if self.rival is None else (self.t - 1) * self.rival - total,
            },
            ended,
            {},
            {},
        )

    def show(self):
        right = np.float32([self.t % 2, 1]) if self.alike else self.t % 2
        return {"left": np.float32([self.t % 2]), "right": right}
