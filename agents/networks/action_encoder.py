"""An action as a network's input."""

import numpy as np
import torch
from torch import Tensor, nn

from ...core.action_space import ActionSpace
from ...core.trees import Tree
from ..actions import concatenate, join_action


class ActionEncoder(nn.Module):
    """One-hot categories, and then the continuous values. No action at all is zeros."""

    dimensions: Tensor
    choices: Tensor

    def __init__(self, space: ActionSpace) -> None:
        super().__init__()
        self._categorical = ActionSpace(tuple(leaf for leaf in space.leaves if leaf.sizes))
        self._continuous = ActionSpace(tuple(leaf for leaf in space.leaves if not leaf.sizes))
        self.features = space.flags + self._continuous.dimensions
        dimensions = np.repeat(np.arange(len(space.sizes)), space.sizes)
        choices = np.arange(space.flags) - space.offsets[dimensions]
        self.register_buffer("dimensions", torch.from_numpy(dimensions), persistent=False)
        self.register_buffer("choices", torch.from_numpy(choices), persistent=False)

    def forward(self, action: Tree) -> Tensor:
        parts = []
        if count := self._categorical.dimensions:
            indices = join_action(self._categorical, action)
            indices = indices if count == 1 else indices[..., self.dimensions]
            parts.append((indices == self.choices).float())
        if self._continuous.leaves:
            parts.append(join_action(self._continuous, action))
        return concatenate(parts)
