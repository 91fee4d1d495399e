"""Linear recurrent memory, which sums, filters and latches."""

import math

import torch
from torch import Tensor, nn

from .scan import linear_scan

_SHORTEST, _LONGEST = 1.5, 200  # steps that the averages first span


class LinearRecurrence(nn.Module):
    """Gated moving averages (minGRU, Feng et al. 2024) and running maxima (Beck et al. 2020).

    The slow averages count, and the fast ones filter. A maximum keeps an event that happened once
    at its full strength, however long ago that was.
    """

    gains: Tensor

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self._averages, self._maxima = size, max(1, size // 4)
        self.state_size = self.features = self._averages + self._maxima
        self.write = nn.Linear(features, size + self.features)
        spans = torch.logspace(math.log10(_SHORTEST), math.log10(_LONGEST), size)
        with torch.no_grad():
            self.write.bias.zero_()
            self.write.bias[:size] = -(spans - 1).log()
        # An average of k independent values is √k times smaller than they are.
        self.register_buffer("gains", spans.sqrt(), persistent=False)

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`[time, n, features]` inputs and an `[n, state_size]` state, to outputs and the state."""
        sizes = [self._averages, self._maxima]
        gates, values, peaks = self.write(inputs).split_with_sizes([self._averages, *sizes], -1)
        averages, maxima = state.split_with_sizes(sizes, -1)
        shares = gates.sigmoid()
        averages = linear_scan(1 - shares, shares * values * self.gains, averages)
        maxima = (peaks if len(peaks) == 1 else peaks.cummax(0).values).maximum(maxima)
        outputs = torch.cat([averages, maxima], -1)
        return outputs, outputs[-1]

    def advance(self, inputs: Tensor, state: Tensor) -> Tensor:
        return self(inputs, state)[1]
