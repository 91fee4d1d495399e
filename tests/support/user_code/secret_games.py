"""Games with sides whose right answers are known, and players for them. They need no torch."""

from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from qtroupe.actors import opponents
from qtroupe.core.seeds import training_seed

SPELL = ("copy", "episode", "t", "seat")
# `due` is the seat that moves next, or −1 for all. `end` is one of the following.
MOVES = np.dtype([(name, "f4") for name in (*SPELL, "action", "due", "end")])
GOES_ON, TERMINATED, TRUNCATED = range(3)
UNIT, MARK = 64, 42  # a power of two loses no digit. The trial's observations lack the mark.
THIRD_PLAYS_EVERY = 12
_MOST_COPIES = 1000
opponents._PAUSE_SECONDS = 0.02  # in each actor, since these runs may be over within a second


def append(folder, name, rows):
    with Path(folder, name).open("ab", buffering=0) as file:
        file.write(np.asarray(rows, np.float32).tobytes())


def read(folder, name, dtype):
    data = path.read_bytes() if (path := Path(folder, name)).exists() else b""
    return np.frombuffer(data, dtype, len(data) // dtype.itemsize)


def pay(copy, episode, t, seat):
    """The seat's reward for the game's step `t`, whoever has made it."""
    return (-1) ** seat * (1 + t + 16 * seat + 64 * ((copy + episode) % 4)) / 256


class _Secrets:
    """Each player alone sees its own `SPELL`. Training's moves go to the `folder`'s file `moves`.

    Training's copies count over all of a run's actors, if its seed is 0.
    """

    metadata = {}

    def __init__(self, folder, players=3, longest=11, masked=True):
        self.possible_agents = [f"p{seat}" for seat in range(players)]
        self.folder, self.longest, self.masked = folder, longest, masked

    def observation_space(self, agent):
        return spaces.Box(-1, np.inf, (5,))

    def action_space(self, agent):
        return spaces.Discrete(4)

    def observe(self, agent):
        return np.float32([self.copy, self.episode, self.t, int(agent[1:]), MARK]) / UNIT

    def begin(self, seed):
        if seed is not None:
            copy = seed - training_seed(0, 0, 0)
            self.copy, self.episode = copy if 0 <= copy < _MOST_COPIES else -1, -1
        self.episode, self.t, self.agents = self.episode + 1, 0, list(self.possible_agents)
        self.tell()

    def tell(self):
        forbidden = [(self.t + seat) % 4 if self.masked else -1 for seat in range(len(self.agents))]
        masks = [{"action_mask": np.int8(np.arange(4) != one)} for one in forbidden]
        self.infos = dict(zip(self.agents, masks, strict=True))

    def play(self, actions, due):
        over = self.t == (self.copy + 5 * self.episode) % self.longest
        end = over * (TRUNCATED if self.episode % 3 == 1 else TERMINATED)
        assert all(self.infos[agent]["action_mask"][one] for agent, one in actions.items())
        now = self.copy, self.episode, self.t
        if self.copy >= 0:
            rows = [(*now, int(agent[1:]), one, due, end) for agent, one in actions.items()]
            append(self.folder, "moves", rows)
        self.t += 1
        self.tell()
        rewards = {agent: pay(*now, seat) for seat, agent in enumerate(self.agents)}
        return rewards, *(dict.fromkeys(self.agents, end == one) for one in (TERMINATED, TRUNCATED))


class SecretsTogether(_Secrets, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {one: self.observe(one) for one in self.agents}, self.infos

    def step(self, actions):
        rewards, terminated, truncated = self.play(actions, -1)
        self.agents = [one for one in self.agents if not (terminated[one] or truncated[one])]
        seen = {one: self.observe(one) for one in rewards}
        return seen, rewards, terminated, truncated, self.infos


class _Turns(AECEnv):
    def deal(self, first):
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.agent_selection = self.agents[first]

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
        else:
            self.agent_selection = self.agents[self.move(mover, action)]


class SecretsInTurn(_Secrets, _Turns):
    """The action says who moves next, often the same player. The third sits out most games."""

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.deal(self.episode % 2)

    def move(self, mover, action):
        active = 2 if self.episode % THIRD_PLAYS_EVERY else len(self.agents)
        due = (int(mover[1:]) + action) % active
        self.rewards, self.terminations, self.truncations = self.play({mover: action}, due)
        return due


class Nim(_Turns):
    """Players take 1 or 2 from a heap of up to 5, and whoever takes the last wins."""

    metadata = {}
    possible_agents = ["p0", "p1"]

    def observation_space(self, agent):
        return spaces.Dict(heap=spaces.Discrete(6), action_mask=spaces.MultiBinary(2))

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def observe(self, agent):
        return {"heap": self.heap, "action_mask": np.int8([1, self.heap > 1])}

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.heap = list(self.possible_agents), int(self.rng.integers(3, 6))
        self.infos = {one: {} for one in self.agents}
        self.deal(self.rng.integers(2))

    def move(self, mover, action):
        self.heap -= action
        self.rewards = {one: (self.heap == 0) * (1 if one == mover else -1) for one in self.agents}
        self.terminations = dict.fromkeys(self.agents, self.heap == 0)
        return 1 - self.agents.index(mover)


class Stones(_Turns):
    """Each player puts three stones on its own half of a board, which has its planes last."""

    metadata = {}
    possible_agents = ["p0", "p1"]

    def __init__(self, side=3, egocentric=False, dtype="int8"):
        self.side, self.egocentric, self.dtype = side, egocentric, np.dtype(dtype).type

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.side, self.side, 2), self.dtype)

    def action_space(self, agent):
        return spaces.Discrete(self.side**2)

    def observe(self, agent):
        return self.board[..., :: -1 if self.egocentric and agent == "p1" else 1].copy()

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.board = np.zeros((self.side, self.side, 2), self.dtype)
        self.tell()
        self.deal(0)

    def tell(self):
        free, top = ~self.board.any(-1), np.arange(self.side)[:, None] < self.side / 2
        masks = [{"action_mask": np.int8(free & own).ravel()} for own in (top, top[::-1])]
        self.infos = dict(zip(self.possible_agents, masks, strict=True))

    def move(self, mover, action):
        seat = self.agents.index(mover)
        self.board[(*divmod(action, self.side), seat)] = 1
        self.tell()
        lead = (over := self.board.sum() == 6) * (-1) ** int(action)
        self.rewards = {"p0": lead, "p1": -lead}
        self.terminations = dict.fromkeys(self.agents, bool(over))
        return 1 - seat


class _Together(ParallelEnv):
    metadata = {}

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.t = list(self.possible_agents), 0
        return self.show(), {}

    def step(self, actions):
        rewards, self.t = self.pay(actions), self.t + 1
        ended = dict.fromkeys(self.agents, self.t == self.length)
        self.agents = [] if self.t == self.length else self.agents
        return self.show(), rewards, ended, {}, {}


class Higher(_Together):
    """Both say 0 or 1 at once, and the higher wins. With `luck`, the seed decides instead."""

    possible_agents, length = ["p0", "p1"], 1

    def __init__(self, luck=False):
        self.luck = luck

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def show(self):
        return {one: np.float32([1]) for one in self.possible_agents}

    def pay(self, actions):
        lead = self.rng.choice([-1, 1]) if self.luck else actions["p0"] - actions["p1"]
        return {"p0": lead, "p1": -lead}


class Hunt(_Together):
    """Two roles. What a player sees and is paid lies within 1 of its role's `CENTRES`."""

    CENTRES = {"hunter": 10, "prey": -5}
    possible_agents, length = ["hunter_0", "prey_0", "hunter_1"], 4

    def __init__(self, continuous=False):
        self.actions = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(3)

    def observation_space(self, agent):
        return spaces.Box(-20, 20, (2,))

    def action_space(self, agent):
        return self.actions

    def near(self, agent, *size):
        return np.float32(self.CENTRES[agent[:-2]] + self.rng.uniform(-1, 1, size))

    def show(self):
        return {one: self.near(one, 2) for one in self.possible_agents}

    def pay(self, actions):
        return {one: float(self.near(one)) for one in actions}


def highest(observation, state, action_mask, seat):
    """Plays a game of secrets, and writes down its moves in training."""
    *spell, _ = observation * UNIT
    assert spell == [state.copy, state.episode, state.t, seat]
    assert (action_mask == state.infos[f"p{seat}"]["action_mask"]).all()
    if state.copy >= 0:
        append(state.folder, "theirs", spell)
    return np.flatnonzero(action_mask)[-1]


def three(observation):
    return 3


def four(observation):
    return 4
