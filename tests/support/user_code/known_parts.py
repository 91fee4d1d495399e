"""A user's core, head and exploration, whose results are known."""

import numpy as np
import torch
from torch import nn

from qtroupe.agents import Acted


class Leaky(nn.Module):
    """A core whose state has any shape, and whose outputs have another width than its state."""

    def __init__(self, features, shape=(6,)):
        super().__init__()
        self.state_shape = tuple(shape)
        self.read = nn.Linear(features, int(np.prod(shape)))
        self.show = nn.Linear(int(np.prod(shape)), 5)

    def forward(self, inputs, state):
        outputs = []
        for row in inputs:
            state = 0.8 * state + self.read(row).tanh().unflatten(1, self.state_shape)
            outputs.append(self.show(state.flatten(1)))
        return torch.stack(outputs), state


class Ramp(nn.Module):
    """A head whose first Q-values are 0, `slope`, 2·`slope` and so on, whatever it sees."""

    def __init__(self, features, actions, slope=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(features, actions))
        self.bias = nn.Parameter(slope * torch.arange(float(actions)))

    def forward(self, features):
        return features @ self.weight + self.bias


class Counting:
    """Plays 0, `by`, 2·`by` and so on in each episode, among three actions."""

    def __init__(self, by=1):
        self.by = by

    def __call__(self, outputs, context):
        count = context.carry("count", dtype=np.int64)
        action = count % outputs["q"].shape[-1]
        count += self.by
        return Acted(action)
