"""Heads, which turn a network's features into its outputs."""

import torch
from torch import Tensor, nn


class DuelingHead(nn.Linear):
    """Q = V + A − mean(A) (Wang et al. 2016), from `[..., features]` to `[..., actions]`."""

    def __init__(self, features: int, actions: int) -> None:
        super().__init__(features, 1 + actions)
        with torch.no_grad():  # or random first Q-values would drown small rewards
            self.bias.zero_()
            self.weight.mul_(0.1)

    def forward(self, input: Tensor) -> Tensor:
        value, advantages = super().forward(input).split([1, self.out_features - 1], -1)
        return advantages + (value - advantages.mean(-1, keepdim=True))

    def rescale(self, factor: Tensor) -> None:
        """Multiplies its outputs by `factor` from now on. `Network` calls it as its unit moves."""
        self.weight.mul_(factor)
        self.bias.mul_(factor)
