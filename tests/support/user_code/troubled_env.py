"""An environment that gets into the trouble which a test asks for, by making a file."""

import ctypes
import subprocess
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


def wait_for_the_socket():
    time.sleep(600)


def spin_in_the_solver():
    ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock, as a C simulator may


def follow_a_null_pointer():
    ctypes.string_at(0)


def leak():
    Troubled.leaks_left = 100  # one in each reset, since all at once can take many seconds


TROUBLES = (wait_for_the_socket, spin_in_the_solver, follow_a_null_pointer, leak)


class Troubled(gym.Env):
    """Once `folder/ROLE.TROUBLE` exists, one process of that role removes it and calls TROUBLE.

    With `helpers`, each copy starts a thread and, in a new session, a process, which it lists. It
    ends neither.
    """

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    leaks_left = 0

    def __init__(self, folder, helpers=False):
        self.folder, self.leaked = Path(folder), []
        self.arguments = Path("/proc/self/cmdline").read_text().replace("\0", " ").split()
        if helpers:
            quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
            helper = subprocess.Popen(["sleep", "300"], start_new_session=True, **quiet)
            (self.folder / f"helper-{helper.pid}").touch()
            threading.Thread(target=time.sleep, args=[600], daemon=False).start()

    def reset(self, *, seed=None, options=None):
        if Troubled.leaks_left:
            Troubled.leaks_left -= 1
            self.leaked.append(np.ones(10 * 2**20, np.uint8))
        for path in self.folder.iterdir():
            role, _, trouble = path.name.partition(".")
            if role in self.arguments and trouble:
                try:
                    path.unlink()
                except FileNotFoundError:
                    continue  # another process has taken it
                {one.__name__: one for one in TROUBLES}[trouble]()
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1.0, False, False, {}


gym.register("Troubled-v0", Troubled, max_episode_steps=10)
