"""Small environments whose right answers are known."""

import copy
import ctypes
import functools
import os
import random
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

SHARED = np.zeros(6, np.float32)
PLAYED = {}  # (name, episode) -> the action indices that Spell was given, in this process


def spell_reward(episode, step, action):
    return 0.5 * step - episode % 3 + 0.25 * action + 1


def spell_mask(episode, step):
    return np.arange(3) != (episode + step) % 3


class Spell(gym.Env):
    """Its observation spells out (environment, episode, step). `episodes` is a cycle of
    (length, terminates), which each environment enters at its own place."""

    def __init__(self, episodes=((7, False),), style="copy", masked=False, start=0):
        self.observation_space = spaces.Box(0, np.inf, (3,), np.float32)
        self.action_space = spaces.Discrete(3, start=start)
        self.episodes, self.style, self.masked = episodes, style, masked

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.name, self.episode = seed % 64, -1
        self.episode, self.t = self.episode + 1, 0
        PLAYED[self.name, self.episode] = []
        return self.show()

    def step(self, action):
        index = int(action) - int(self.action_space.start)
        assert self.action_space.contains(action)
        assert not self.masked or spell_mask(self.episode, self.t)[index], "an illegal action"
        PLAYED[self.name, self.episode].append(index)
        reward = spell_reward(self.episode, self.t, index)
        self.t += 1
        length, terminates = self.episodes[(self.name + self.episode) % len(self.episodes)]
        observation, info = self.show()
        over = self.t == length
        return observation, reward, over and terminates, over and not terminates, info

    def show(self):
        values = [self.name, self.episode, self.t]
        info = (
            {"action_mask": spell_mask(self.episode, self.t).astype(np.int8)} if self.masked else {}
        )
        if self.style in ("shared", "strided"):
            view = SHARED[:3] if self.style == "shared" else SHARED[::2]
            view[:] = values
            return view, info
        if self.style == "list":
            return values, info
        return np.array(values, np.float32 if self.style == "copy" else self.style), info


def spell_vector(num_envs, mode, **kwargs):
    # copy=False, so the batch is one array that every step overwrites.
    return SyncVectorEnv([lambda: Spell(**kwargs)] * num_envs, copy=False, autoreset_mode=mode)


class Forever(gym.Env):
    """Reward 1 for ever, so Q is 1/(1−γ) whatever the time limit."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, seconds=0.0, talks=False, reports_threads=False):
        self.seconds = seconds
        if reports_threads and "torch" in sys.modules:
            print("torch threads:", sys.modules["torch"].get_num_threads())
        if talks:
            print("a banner")
            ctypes.CDLL(None).puts(b"a banner from C")

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        if self.seconds:
            time.sleep(self.seconds)
        return np.ones(1, np.float32), 1.0, False, False, {}


class Corridor(gym.Env):
    """Three cells. Action 5 quits with reward 1; action 6 goes on, and earns 4 at the last cell.
    Action 7 is illegal. With γ = 0.9, Q(go on) is 3.24, 3.6 and 4."""

    observation_space = spaces.Discrete(4, start=10)
    action_space = spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return 10, {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        assert action in (5, 6)
        self.cell += int(action == 6)
        over = action == 5 or self.cell == 3
        reward = 1.0 if action == 5 else 4.0 * over
        mask = np.array([not over, not over, 0], np.int8)
        return 10 + self.cell, reward, over, False, {"action_mask": mask}


class Cue(gym.Env):
    """Shows a cue, then two blanks. At the second, naming the cue earns 2 and the other 1."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        over = self.t == 3
        return min(self.t + 1, 3), over * (1.0 + (action == self.cue)), over, False, {}


class Global(Forever):
    def step(self, action):
        return np.float32([np.random.rand()]), random.random(), False, False, {}  # noqa: NPY002


class Fading(Forever):
    def step(self, action):
        return np.ones(1, np.float32), float(os.environ.get("FADING_REWARD", 1)), False, False, {}


class Old(Forever):
    def step(self, action):
        return np.ones(1), 1.0, False, {}


class Faulty(gym.Env):
    observation_space = spaces.Dict(speed=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))
    action_space = spaces.Discrete(2)

    def __init__(self, fault, at=5):
        self.fault, self.at, self.steps = fault, at, 0

    def reset(self, *, seed=None, options=None):
        return {"speed": np.zeros(2, np.float32), "gear": 0}, {"action_mask": [1, 1]}

    def step(self, action):
        self.steps += 1
        observation, info = self.reset()
        reward = 0.0
        match self.fault if self.steps == self.at else None:
            case "raise":
                raise ZeroDivisionError("the gearbox fell out")
            case "nan":
                observation["speed"][1] = np.nan
            case "huge":
                observation["speed"] = np.array([1e300, 0])
            case "nan gear":
                observation["gear"] = float("nan")
            case "gear":
                observation["gear"] = 3
            case "shape":
                observation["speed"] = np.float32(0)
            case "missing":
                del observation["gear"]
            case "stuck":
                info["action_mask"] = [0, 0]
            case "no reward":
                reward = None
            case "inf reward":
                reward = np.inf
            case "fraction":
                observation["gear"] = 0.5
            case "native":
                ctypes.PyDLL(None).sleep(6)  # holds the interpreter's lock, as a C simulator may
            case "crash":
                os.kill(os.getpid(), 9)
            case "segfault":
                ctypes.string_at(0)
            case "hang":
                time.sleep(600)
        return observation, reward, False, self.steps % 10 == 0, info


SPACES = {
    "vector": spaces.Box(-1, 1, (5,), np.float64),
    "scalar": spaces.Box(-1, 1, ()),
    "discrete": spaces.Discrete(4, start=-2),
    "vast": spaces.Discrete(100_000),
    "multi": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-2, 3]], dtype=np.int8),
    "binary": spaces.MultiBinary([2, 3]),
    "board": spaces.Box(0, 1, (10, 10, 4), bool),
    "pixels": spaces.Box(0, 255, (3, 40, 44), np.uint8),
    "gray": spaces.Box(0, 255, (12, 9), np.uint8),
    "film": spaces.Box(0, 255, (2, 8, 8, 3), np.uint8),
    "depth": spaces.Box(0, 9, (4,), np.uint16),
    "tree": spaces.Dict(
        pair=spaces.Tuple([spaces.Discrete(3), spaces.Dict(view=spaces.Box(0, 1, (7, 7, 2)))]),
        mission=spaces.Text(5),
        action_mask=spaces.MultiBinary(3),
    ),
    "sequence": spaces.Sequence(spaces.Discrete(2)),
}


class Noise(gym.Env):
    """Random observations from any space."""

    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, space):
        self.observation_space = copy.deepcopy(SPACES[space])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.show(), {}

    def step(self, action):
        assert self.mask[action + 1], "an illegal action"
        return self.show(), self.np_random.normal(), self.np_random.random() < 0.15, False, {}

    def show(self):
        observation, self.mask = self.observation_space.sample(), [1, 1, 1]
        if isinstance(observation, dict):
            self.mask = observation["action_mask"]
            self.mask[self.np_random.integers(3)] = 1
        return observation


class Echo(gym.Env):
    """Any spaces. Its rewards, ends and `info` follow from its seed, options and actions."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = copy.deepcopy(observations), actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.count = (options or {}).get("count", 0)
        return self.observation_space.sample(), {"count": self.count}

    def step(self, action):
        self.count += 1
        info = (
            {"place": self.np_random.random(2, np.float32)}
            if self.count % 3
            else {"count": self.count}
        )
        reward = float(
            spaces.flatten(self.action_space, action)
            @ np.arange(1, 1 + spaces.flatdim(self.action_space))
        )
        return self.observation_space.sample(), reward, *(self.np_random.random(2) < 0.15), info


def film_frame(shape, dtype, name, episode, step, noisy):
    """A frame that no other (environment, episode, step) has, and that is never all zeros."""
    if noisy:
        frame = np.random.default_rng([name, episode, step]).integers(256, size=shape)
    else:
        frame = np.full(shape, step % 200 + 1)
    frame.flat[:3] = name + 1, episode % 256, step % 256
    return frame.astype(dtype)


class Film(Spell):
    """Spell, with images beside its three numbers."""

    def __init__(self, shapes=((6, 7),), dtype="uint8", noisy=True, **kwargs):
        super().__init__(**kwargs)
        self.shapes, self.dtype, self.noisy = [tuple(shape) for shape in shapes], dtype, noisy
        images = {f"image{i}": spaces.Box(0, 255, s, dtype) for i, s in enumerate(self.shapes)}
        self.observation_space = spaces.Dict(images | {"spell": self.observation_space})

    def show(self):
        spell, info = super().show()
        facts = self.name, self.episode, self.t, self.noisy
        frames = [film_frame(shape, self.dtype, *facts) for shape in self.shapes]
        return {f"image{i}": frame for i, frame in enumerate(frames)} | {"spell": spell}, info


class Flash(gym.Env):
    """Shows a cue, then a blank screen, at which naming the cue earns 2 and the other 1."""

    observation_space = spaces.Box(0, 255, (6, 6, 1), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.screen(self.cue), {}

    def step(self, action):
        self.t += 1
        over = self.t == 2
        return self.screen(None), over * (1.0 + (action == self.cue)), over, False, {}

    @staticmethod
    def screen(cue):
        screen = np.full((6, 6, 1), 80, np.uint8)
        if cue is not None:
            screen[2:4, 3 * cue : 3 * cue + 3] = 255
        return screen


for env in (Film, Flash, Spell, Forever, Corridor, Cue, Global, Fading, Old, Faulty, Noise):
    gym.register(f"{env.__name__}-v0", env)
for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED):
    vector = functools.partial(spell_vector, mode=mode)
    gym.register(f"Spell{mode.value}-v0", Spell, vector_entry_point=vector)
gym.register(
    "SpellVectorOnly-v0", vector_entry_point=functools.partial(spell_vector, mode="SameStep")
)
