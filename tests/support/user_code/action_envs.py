"""Environments with every kind of action space, which check the actions that they get."""

import functools
import warnings

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from pettingzoo import AECEnv, ParallelEnv

SPACES = {
    "multi": spaces.MultiDiscrete([2, 3, 4], np.int8, start=[-1, 0, 5]),
    "grid": spaces.MultiDiscrete([[3, 3], [3, 3]], np.uint8),
    "idle": spaces.MultiDiscrete([1, 3]),
    "wide": spaces.MultiDiscrete([7, 2, 9, 4]),
    "switches": spaces.MultiBinary((2, 3)),
    "box": spaces.Box(np.float32([-0.1, 3, 7]), np.float32([0.7, 3, 1e6])),
    "scalar": spaces.Box(0.1, 0.3, (), np.float64),
    "half": spaces.Box(-3, 0.1, (2, 2), np.float16),
    "counts": spaces.Box(-2, 4, (2,), np.int16),
    "pixels": spaces.Box(0, 255, (2,), np.uint8),
    "pair": spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(2, 5, (1,))]),
    "arms": spaces.Dict(left=spaces.Box(0, 1, (2,)), right=spaces.Box(-9, 0, (), np.float64)),
    "tree": spaces.Dict(
        {
            "move/to": spaces.Discrete(3, start=-1),
            "aim": spaces.Tuple([spaces.Box(0, 8, (2,)), spaces.MultiDiscrete([4, 5])]),
            "numbered": spaces.Dict({1: spaces.MultiBinary(2), 2: spaces.Discrete(2)}),
        }
    ),
}
CONTINUOUS = ["box", "scalar", "half", "pixels", "arms"]
TAKEN = {}  # (name, episode) -> the actions that `Checking` was given, in this process


def arrays_of(space, *values):
    """Each array's space, with what the values have at its place."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key in space.keys() if isinstance(space, spaces.Dict) else range(len(space)):
            yield from arrays_of(space[key], *(one[key] for one in values))
    else:
        yield space, *values


def numbers(space, action):
    return [x for _, part in arrays_of(space, action) for x in np.ravel(part).tolist()]


def gymnasium_mask(space, time):
    """One that `space.sample` takes. It forbids one choice in each dimension, by the time."""
    if isinstance(space, spaces.Dict):
        return {key: gymnasium_mask(one, time) for key, one in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(gymnasium_mask(one, time) for one in space)
    if isinstance(space, spaces.MultiBinary):
        return ((np.arange(np.prod(space.shape)) + time) % 3).astype(np.int8).reshape(space.shape)

    def flags(size):
        if np.ndim(size):
            return tuple(map(flags, size))
        return ((np.arange(size) != time % size) | (size == 1)).astype(np.int8)

    if isinstance(space, spaces.Box):
        return None
    return flags(space.n if isinstance(space, spaces.Discrete) else space.nvec)


def rows_of(space, mask):
    """The flags of each categorical dimension, from Gymnasium's form."""
    for one, part in arrays_of(space, mask):
        if isinstance(one, spaces.MultiBinary):
            yield from (np.int8([value != 1, value != 0]) for value in part.flat)
        elif part is not None:
            for place in np.ndindex(one.shape):
                yield functools.reduce(lambda inner, index: inner[index], place, part)


def check_action(space, action, mask=None):
    with warnings.catch_warnings(action="error"):  # a Box warns about anything but an array
        assert space.contains(action), f"{action!r} is outside {space}"
    indices = []
    for one, part in arrays_of(space, action):
        assert isinstance(one, spaces.Discrete) or part.dtype == one.dtype
        if not isinstance(one, spaces.Box):
            indices += np.ravel(part - np.int64(getattr(one, "start", 0))).tolist()
    if mask is not None:
        assert all(row[i] for row, i in zip(rows_of(space, mask), indices, strict=True)), "illegal"


class Checking(gym.Env):
    """Its observation spells out (environment, episode, step), and its episodes have 3 to 7 steps.

    `mask` is the place of its mask and, after a space, `flat` for sb3-contrib's form.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, space="tree", mask="", render_mode=None):
        self.action_space, self.render_mode = SPACES[space], render_mode
        self.place, self.flat = mask.partition(" ")[0], mask.endswith("flat")
        fields = {"spell": spaces.Box(0, np.inf, (3,))}
        if self.place == "observation":
            self.t = 0
            given = self.given_mask()
            parts = [spaces.MultiBinary(len(row)) for row in ([given] if self.flat else given)]
            fields["action_mask"] = parts[0] if self.flat else spaces.Tuple(parts)
        if self.place == "method":
            self.action_masks = self.given_mask
        self.observation_space = spaces.Dict(fields)

    def given_mask(self):
        mask = gymnasium_mask(self.action_space, self.t)
        return np.concatenate(list(rows_of(self.action_space, mask))) if self.flat else mask

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.name, self.episode = seed % 64, -1
        self.episode, self.t = self.episode + 1, 0
        return self.show()

    def step(self, action):
        space = self.action_space
        check_action(space, action, gymnasium_mask(space, self.t) if self.place else None)
        if self.t == 0:
            TAKEN[self.name, self.episode] = []
        TAKEN[self.name, self.episode].append(numbers(space, action))
        self.t += 1
        over, terminates = self.t == 3 + self.episode % 5, self.episode % 2 == 0
        observation, info = self.show()
        reward = float(np.sin(sum(numbers(space, action))))
        return observation, reward, over and terminates, over and not terminates, info

    def show(self):
        observation, info = {"spell": np.float32([self.name, self.episode, self.t])}, {}
        if self.place in ("observation", "info"):
            (info if self.place == "info" else observation)["action_mask"] = self.given_mask()
        return observation, info

    def render(self):
        return np.full((8, 8, 3), 30 * self.t, np.uint8)


def checking_vector(num_envs, **kwargs):
    return SyncVectorEnv([lambda: Checking(**kwargs)] * num_envs, autoreset_mode="SameStep")


class TupleVector(SyncVectorEnv):
    """Its mask is one tuple, with an array for all environments in each dimension."""

    def __init__(self, num_envs, **kwargs):
        super().__init__([lambda: Checking(**kwargs)] * num_envs)

    def reset(self, **options):
        return self.with_masks(*super().reset(**options))

    def step(self, actions):
        return self.with_masks(*super().step(actions))

    def with_masks(self, *results):
        masks = zip(*(env.given_mask() for env in self.envs), strict=True)
        return *results[:-1], {"action_mask": tuple(map(np.stack, masks))}


class Cued(gym.Env):
    """One step, after one of two cues."""

    observation_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        return self.cue, float(self.reward(action)), True, False, {}


class Twenty(Cued):
    """Each of 20 dimensions earns 1 for the right one of its 5 choices."""

    action_space = spaces.MultiDiscrete([5] * 20)
    best = np.stack([np.arange(20) % 5, (3 * np.arange(20) + 1) % 5])

    def reward(self, action):
        return (action == self.best[self.cue]).sum()


class Together(Cued):
    """One pair earns 10, and half of it −10. Any other earns 4, so each half alone looks worst."""

    action_space = spaces.Tuple([spaces.Discrete(4), spaces.Discrete(5)])
    best = ((0, 3), (2, 1))

    def reward(self, action):
        return (4, -10, 10)[sum(np.equal(action, self.best[self.cue]))]


class Quadratic(Cued):
    """Earns 1 less the squared distance from the cue's point.

    `endless` never terminates. With a `delay`, the cue shows only that many steps before it counts.
    """

    observation_space = spaces.Discrete(3)
    action_space = spaces.Box(np.float32([-1, 0]), np.float32([3, 2]))
    best = np.float32([[2.0, 0.8], [1.0, 1.5]])

    def __init__(self, endless=False, delay=0):
        self.endless, self.delay = endless, delay

    def reset(self, *, seed=None, options=None):
        self.waits = self.delay
        return super().reset(seed=seed)

    def step(self, action):
        if self.waits:
            self.waits -= 1
            return 2, 0.0, False, False, {}
        return (
            self.cue,
            1 - np.square(action - self.best[self.cue]).sum(),
            not self.endless,
            False,
            {},
        )


TEAMS = {
    "same": [SPACES["tree"]] * 2,
    "lengths": [spaces.MultiDiscrete([2, 5]), spaces.MultiDiscrete([4, 3, 3], start=[1, 1, 1])],
    "bounds": [spaces.Box(0, 1, (3,)), spaces.Box(-7, -5, (2,), np.float64)],
    "kinds": [spaces.Box(0, 1, (3,)), spaces.Discrete(3)],
}


class _Team:
    """Two players for 6 steps, whose observation does not say whose turn it is."""

    metadata = {}
    render_mode = None
    possible_agents = ["a", "b"]

    def __init__(self, spaces="same"):
        self.spaces = dict(zip(self.possible_agents, TEAMS[spaces], strict=True))

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return self.spaces[agent]

    def observe(self, agent):
        return np.float32([0.5])

    def begin(self):
        self.agents, self.t = list(self.possible_agents), 0

    def play(self, agent, action):
        check_action(self.spaces[agent], action, gymnasium_mask(self.spaces[agent], self.t))
        return float(np.sin(sum(numbers(self.spaces[agent], action))))

    def each(self, value):
        return dict.fromkeys(self.agents, value)

    @property
    def masks(self):
        return {
            one: {"action_mask": gymnasium_mask(self.spaces[one], self.t)} for one in self.agents
        }


class Parallel(_Team, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin()
        return self.each(self.observe(None)), self.masks

    def step(self, actions):
        reward = sum(self.play(agent, action) for agent, action in actions.items())
        self.t += 1
        values = self.observe(None), reward, self.t == 6, False
        result = *map(self.each, values), self.masks
        self.agents = self.agents * (self.t < 6)
        return result


class Turns(_Team, AECEnv):
    def reset(self, seed=None, options=None):
        self.begin()
        self.rewards, self._cumulative_rewards = self.each(0), self.each(0)
        self.terminations, self.truncations = self.each(False), self.each(False)
        self.agent_selection, self.infos = "a", self.masks

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.rewards = self.each(self.play(self.agent_selection, action))
        self.t += 1
        self.terminations, self.infos = self.each(self.t == 6), self.masks
        self.agent_selection = self.agents[self.t % 2]
        return None


gym.register("Checking-v0", Checking)
gym.register("CheckingVector-v0", Checking, vector_entry_point=checking_vector)
gym.register("TupleVector-v0", vector_entry_point=TupleVector)
