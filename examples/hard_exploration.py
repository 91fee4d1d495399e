"""Two small tasks that random play does not solve.

From this folder: `qtroupe train explore env.id=hard_exploration:DeepSea`, or `…:NoisyMaze`.
"""

import gymnasium as gym
import numpy as np


class DeepSea(gym.Env):
    """Deep Sea (Osband et al. 2020). A diver sinks one row with each step, to the left or right.

    Each move to the right costs a little, and only `size` of them in a row reach the treasure, for
    a return of 0.99. Which action goes right is drawn once for each cell, from `layout`.
    """

    def __init__(self, size: int = 20, layout: int = 0) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (size, size), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self._goes_right = np.random.default_rng(layout).integers(2, size=(size, size))
        self._size, self._row, self._column = size, 0, 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._row = self._column = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple:
        right, last = action == self._goes_right[self._row, self._column], self._size - 1
        reward = float(self._column == last) - 0.01 / self._size if right else 0.0
        self._row += 1
        self._column = min(self._column + 1, last) if right else max(self._column - 1, 0)
        return self._observe(), reward, self._row == self._size, False, {}

    def _observe(self) -> np.ndarray:
        observation = np.zeros((self._size, self._size), np.float32)
        if self._row < self._size:
            observation[self._row, self._column] = 1
        return observation


_MAZE = """
S.T#.......#...
.###.#####.#.#.
.....#...#...#.
######.#.#####.
.......#.......
.##############
.#.....#.....#G
...###...###...
"""


class NoisyMaze(gym.Env):
    """A corridor of 66 steps from S to G, which pays 1, with a television in a niche at T.

    An observation is the one-hot position, and a screen of `noise` values. That shows fresh noise
    at every step on T, or everywhere with `always`, and is otherwise dark.
    """

    def __init__(self, noise: int = 8, always: bool = False, limit: int = 200) -> None:
        self._maze = np.array([list(line) for line in _MAZE.split()])
        self.observation_space = gym.spaces.Box(0, 1, (self._maze.size + noise,), np.float32)
        self.action_space = gym.spaces.Discrete(4)
        self._noise, self._always, self._limit = noise, always, limit
        self._place, self._time = (0, 0), 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._place, self._time = (0, 0), 0
        return self._observe(), {}

    def step(self, action: int) -> tuple:
        down, right = ((-1, 0), (0, 1), (1, 0), (0, -1))[action]
        (row, column), (rows, columns) = self._place, self._maze.shape
        place = min(max(row + down, 0), rows - 1), min(max(column + right, 0), columns - 1)
        if self._maze[place] != "#":
            self._place = place
        self._time += 1
        found = bool(self._maze[self._place] == "G")
        return self._observe(), float(found), found, self._time == self._limit, {}

    def _observe(self) -> np.ndarray:
        observation = np.zeros(self._maze.size + self._noise, np.float32)
        observation[np.ravel_multi_index(self._place, self._maze.shape)] = 1
        if self._always or self._maze[self._place] == "T":
            observation[self._maze.size :] = self.np_random.random(self._noise)
        return observation
