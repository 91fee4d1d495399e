"""An environment and algorithms that write down each step taken, and each use of one in a loss."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from qtroupe.agents import IMPALA, PPO, Acted
from qtroupe.core.seeds import training_seed

TAKEN = np.dtype([(name, "f4") for name in ("copy", "episode", "step")])
USED = np.dtype(
    [*TAKEN.descr, *((name, "f4") for name in ("acted_at", "batch_at", "update", "ratio"))]
)
_MARK = 42  # which the trial's made-up observations lack
_MOST_COPIES = 1000


def _append(path, rows):
    with path.open("ab", buffering=0) as file:
        file.write(np.asarray(rows, np.float32).tobytes())


class Spelled(gym.Env):
    """Its observation spells out (copy, episode, step), and its episodes have 3 to 13 steps.

    Training's copies count from 0 over all of a run's actors, if its seed is 0. While the `folder`
    holds a file `slow-COPY`, that copy's steps take 20 ms. With `stuck-COPY`, a step waits.
    """

    observation_space = spaces.Box(-1, np.inf, (4,))
    action_space = spaces.Discrete(3)

    def __init__(self, folder):
        self.folder = Path(folder)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            copy = seed - training_seed(0, 0, 0)
            self.copy, self.episode = copy if 0 <= copy < _MOST_COPIES else -1, -1
        self.episode, self.t = self.episode + 1, 0
        return self.show(), {}

    def step(self, action):
        if self.copy >= 0:
            _append(self.folder / "taken", self.show()[:3])
        if (self.folder / f"slow-{self.copy}").exists():
            time.sleep(0.02)
        while (self.folder / f"stuck-{self.copy}").exists():
            time.sleep(0.01)
        reward, self.t = float(action == self.t % 3), self.t + 1
        over, terminates = self.t == 3 + (self.copy + 5 * self.episode) % 11, self.episode % 2 == 0
        return self.show(), reward, over and terminates, over and not terminates, {}

    def show(self):
        return np.float32([self.copy, self.episode, self.t, _MARK])


class _Auditing:
    """Weights and batches are named after the updates that came before them."""

    def explore(self, outputs, context):
        acted = super().explore(outputs, context)
        version = np.full(acted.action.shape, context.updates, np.float32)
        return Acted(acted.action, acted.extras | {"acted_at": version})

    def minibatches(self, rollouts):
        self.batch_at = self.updates
        yield from super().minibatches(rollouts)

    def loss(self, batch):
        with torch.no_grad():
            log_prob, _ = self.distribution.log_prob_and_entropy(batch.current(self.network), batch)
        ratio, spell = (log_prob - batch.extras["log_prob"]).exp(), batch.rows["observation"]
        counts = (torch.full_like(ratio, one) for one in (self.batch_at, self.updates))
        rows = torch.stack([*spell.unbind(-1)[:3], batch.extras["acted_at"], *counts, ratio], -1)
        folder = Path(self.config.env.kwargs["folder"])
        _append(folder / "used", rows[batch.valid & (spell[..., 3] == _MARK)])
        return super().loss(batch)


class AuditedPPO(_Auditing, PPO):
    pass


class AuditedIMPALA(_Auditing, IMPALA):
    pass
