"""A simulator that holds a lock for each port, and writes down what is done to it."""

import fcntl
import os
from pathlib import Path

import gymnasium as gym
from gymnasium import spaces

_HELD = set()


class Simulator(gym.Env):
    """Shows a cue, and pays 1 for repeating it. `length=0` never ends an episode.

    `lock` is `file`, which only `close` removes; `wait`, which blocks; `others`, which keeps out
    only other processes; or `own`, only its own. With `late`, it is taken at the first step.
    """

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def __init__(self, folder, port=0, lock="file", late=False, length=5):
        self.folder, self.port, self.lock, self.length = Path(folder), port, lock, length
        self.release = None if late else self.acquire()

    def acquire(self):
        path = self.folder / f"{self.port}.lock"
        if self.lock == "file":
            path.touch(exist_ok=False)
            release = path.unlink
        elif self.lock == "own":
            assert path not in _HELD, "the engine runs already"
            _HELD.add(path)
            release = lambda: _HELD.remove(path)  # noqa: E731
        else:
            file = path.open("w")
            if self.lock == "wait":
                fcntl.flock(file, fcntl.LOCK_EX)
            else:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            release = file.close
        self.note("open", os.getpid())
        return release

    def note(self, event, value):
        with (self.folder / "events").open("a") as file:
            print(event, self.port, value, file=file)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.note("reset", seed or 0)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        self.release = self.release or self.acquire()
        reward, self.time = float(action == self.cue), self.time + 1
        self.note("step", self.time)
        self.cue = int(self.np_random.integers(2))
        return self.cue, reward, self.time == self.length, False, {}

    def close(self):
        if self.release:
            self.release()


def events(folder, kind=None):
    """Each as (kind, port, value)."""
    rows = map(str.split, (Path(folder) / "events").read_text().split("\n")[:-1])
    return [(name, int(port), int(value)) for name, port, value in rows if kind in (None, name)]
