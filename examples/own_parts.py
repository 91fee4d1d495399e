"""Your own factory, wrapper, encoder and algorithm. From here: `qtroupe train own_parts.yaml`."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from corridor import Corridor
from torch import Tensor, nn

from qtroupe.agents import ApeX


def make_corridor(length: int) -> gym.Env:
    return gym.wrappers.TimeLimit(Corridor(length), 5 * length)


class WithNoise(gym.ObservationWrapper):
    """Adds a field that is of no use, which `env.fields` can leave out."""

    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env)
        noise = gym.spaces.Box(0, 1, (size,))
        self.observation_space = gym.spaces.Dict(cell=env.observation_space, noise=noise)
        self._size = size

    def observation(self, observation: int) -> dict[str, Any]:
        return {"cell": observation, "noise": self.np_random.random(self._size, np.float32)}


class Waves(nn.Module):
    """Shows the cell as sines and cosines of learned frequencies."""

    def __init__(self, example: dict[str, Tensor], waves: int) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.linspace(0.1, 2, waves))

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        angles = observation["cell"][:, None] * self.frequencies
        return torch.cat([angles.sin(), angles.cos()], 1)


class PlainDQN(ApeX):
    """Neither dueling nor double (Mnih et al. 2015)."""

    def make_head(self, features: int) -> nn.Module:
        return nn.Linear(features, self.choices.count)

    def bootstrap_value(self, next_q: Tensor, next_target_q: Tensor, mask: Tensor) -> Tensor:
        return next_target_q.masked_fill(~mask, -torch.inf).amax(-1)

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return (q - target).square()
