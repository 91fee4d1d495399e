"""Environments that tell their legal actions in every way."""

import gymnasium as gym
import numpy as np
import pettingzoo
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

START, LENGTH = 5, 4
FLAGS = spaces.MultiBinary(3)
TIME = spaces.Discrete(LENGTH + 1)


def legal_at(time):
    return np.arange(3) != np.asarray(time)[..., None] % 3


class Turning(gym.Env):
    """Forbids another action at each step. `way` says how it tells: `place:name[:form]`."""

    action_space = spaces.Discrete(3, start=START)

    def __init__(self, way, since=0):
        self.place, self.name, self.form, *_ = *way.split(":"), "flags"
        self.since, fields = since, {"obs": TIME}
        if self.place == "observation":
            fields[self.name] = FLAGS
        if self.place == "nested":
            fields["agent"] = spaces.Dict({self.name: FLAGS})
        if self.place == "method":
            setattr(self, self.name, self.ask)
        self.observation_space = spaces.Dict(fields)

    def ask(self):
        assert self.t < LENGTH, "asked after the end"
        return self.told()

    def told(self):
        legal = legal_at(self.t)
        return {
            "flags": legal.astype(np.int8),
            "bools": legal.tolist(),
            "list": (START + np.flatnonzero(legal)).tolist(),
            "short": legal[:2],
            "logits": np.where(legal, 0, -1e9),
            "count": 2,
        }[self.form]

    def show(self):
        observation, given = {"obs": self.t}, {self.name: self.told()}
        observation |= {"observation": given, "nested": {"agent": given}}.get(self.place, {})
        if self.place == "attribute":
            setattr(self, self.name, self.told())
        return observation, given if self.place == "info" and self.t >= self.since else {}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.show()

    def step(self, action):
        self.t += 1
        observation, info = self.show()
        return observation, 0.0, self.t == LENGTH, False, info


class Masker(gym.Wrapper):
    def action_masks(self):
        return legal_at(self.unwrapped.t)


class Contrary(gym.Wrapper):
    def action_masks(self):
        return ~legal_at(self.unwrapped.t)


class NeedsState(gym.Wrapper):
    def action_mask(self, state):
        return legal_at(state)


class Lookalike(gym.Wrapper):
    """Has `legal_moves` of its own kind, as a method and in `info`."""

    def __init__(self, env, kind):
        super().__init__(env)
        self.kind = kind

    def legal_moves(self):
        if self.kind == "raises":
            raise NotImplementedError
        return self.moves()

    def moves(self):
        if self.unwrapped.t == LENGTH:
            return []
        return [START if self.seed else 40] if self.kind == "squares" else [(0, 1), (2, 2)]

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return self.env.reset()[0], {"legal_moves": self.moves()}

    def step(self, action):
        return *self.env.step(action)[:4], {"legal_moves": self.moves()}


class Undefined(gym.Wrapper):
    def action_masks(self):
        raise NotImplementedError


class Renumbered(gym.ActionWrapper):
    def action(self, action):
        return START + (action + 1) % 3


class Blank(gym.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"action_mask": None} | info


class Untidy(gym.vector.VectorWrapper):
    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        totals = {"time": np.array(0.0), "finished": np.array([])}
        return observation, totals | {"action_mask": info["action_mask"].tolist()}


def vector(num_envs, **kwargs):
    return SyncVectorEnv([lambda: Turning(**kwargs)] * num_envs)


def silent_vector(num_envs, way):
    return vector(num_envs, way="none:none")


gym.register("TurningVector-v0", vector_entry_point=vector)
gym.register("TurningUntidy-v0", vector_entry_point=lambda **kwargs: Untidy(vector(**kwargs)))
gym.register("TurningSilent-v0", Turning, vector_entry_point=silent_vector)


class Pair(pettingzoo.ParallelEnv):
    """Two players of one `Turning`."""

    possible_agents = ("left", "right")
    metadata = {}

    def __init__(self, way, by_agent=False):
        self.one = Turning(way)
        if self.one.place == "method":
            self.action_masks = (lambda _: self.one.ask()) if by_agent else self.all_masks

    def observation_space(self, agent):
        return self.one.observation_space

    def action_space(self, agent):
        return self.one.action_space

    def all_masks(self):
        return dict.fromkeys(self.agents, self.one.ask())

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(dict.fromkeys(self.agents, one) for one in self.one.reset())

    def step(self, actions):
        observation, _, over, cut, info = self.one.step(None)
        return tuple(dict.fromkeys(self.agents, one) for one in (observation, 1, over, cut, info))
