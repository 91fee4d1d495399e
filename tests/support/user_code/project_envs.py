"""Environments, wrappers and teachers for figures from `info`, curricula and demonstrations."""

import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from known_envs import spell_mask

RULES = {"cost": "sum", "speed": "mean", "rare": "sum", "deep/level": "mean"}


def ledger_infos(number):
    """Each step's `info` in the episode with this number. Their forms change as it goes."""
    length = 2 + number % 4
    for step in range(1, length + 1):
        info = {"cost": 0.25 * step + number % 7, "step": step, "route": np.arange(3.0)}
        info |= {"speed": np.float32(step % 3), "deep": {"level": step + number % 2}}
        if (number + step) % 5 == 0:
            info["rare"] = 2
        if step == length and number % 3:
            info["is_success"] = number % 3 == 1
        yield info


def ledger_figures(number, steps=None):
    """The slow reference: that episode's figures under `RULES`, if it is cut after `steps`."""
    infos = list(ledger_infos(number))[:steps]
    figures = {
        "cost": sum(info["cost"] for info in infos),
        "speed": sum(float(info["speed"]) for info in infos) / len(infos),
        "rare": sum(info.get("rare", 0) for info in infos),
        "deep/level": sum(info["deep"]["level"] for info in infos) / len(infos),
        "step": len(infos),
    }
    return figures | {name: float(infos[-1][name]) for name in ["is_success"] if name in infos[-1]}


class Ledger(gym.Env):
    """Episodes are numbered from their seed up. With `log`, it writes down each that it ends."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, log=None):
        self.log = log

    def reset(self, *, seed=None, options=None):
        self.number = self.number + 1 if seed is None else seed
        self.infos = list(ledger_infos(self.number))
        return np.zeros(1, np.float32), {"cost": 100.0, "speed": np.float32(100)}

    def step(self, action):
        info = self.infos.pop(0)
        if self.log and not self.infos:
            with Path(self.log).open("a") as file:
                file.write(f"{self.number}\n")
        return np.zeros(1, np.float32), float(action), not self.infos, False, info


def ledger_vector(num_envs, mode):
    return SyncVectorEnv([Ledger] * num_envs, autoreset_mode=mode)


gym.register("Ledger-v0", Ledger)
gym.register("LedgerVector-v0", vector_entry_point=ledger_vector)


class Messy(Ledger):
    """Its `info` has everything that is no figure, and new names without end."""

    def step(self, action):
        *result, _ = super().step(action)
        info = {f"order {self.number} {i}": i for i in range(2000)}
        info = {"nan": np.nan, "huge": 10**400, "big": 1e300, "none": None, 3: 1.5} | info
        info = {"text": "1", "ragged": [[1], [1, 2]], "\ud800": 1, "x" * 500: 1, "z": 1j} | info
        info["self"], info["late"] = info, 7
        return *result, info


class Bonus(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 100


class Told(gym.Wrapper):
    """Writes down what `set_progress` had told it at its first reset, and all that it is told."""

    def __init__(self, env, log):
        super().__init__(env)
        self.log, self.told, self.fresh = log, None, True

    def set_progress(self, env_steps):
        self.told = env_steps
        self.note("told")

    def reset(self, **arguments):
        if self.fresh:
            self.fresh = False
            self.note("reset")
        return super().reset(**arguments)

    def note(self, event):
        with Path(self.log).open("a") as file:
            file.write(json.dumps([event, self.told, os.getpid()]) + "\n")


class Choose(gym.Env):
    """One step. Action 0 pays more, and action 1 is a success."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def lucky(self):
        return {"lucky": True} if self.np_random.random() < 0.3 else {}

    def step(self, action):
        return 0, 1.0 - action, True, False, {"is_success": action == 1} | self.lucky()


class Rising(Choose):
    """Each episode pays one more than the one before."""

    episodes = 0

    def step(self, action):
        self.episodes += 1
        return 0, self.episodes, True, False, {"falling": -self.episodes}


def spell_teacher(observation):
    """The lowest legal action of a masked `Spell`, or the next where the step is odd."""
    _, episode, step = map(int, observation)
    return np.flatnonzero(spell_mask(episode, step))[step % 2]


def always(observation, action=1):
    return action


def failing(observation):
    return observation["nothing"]
