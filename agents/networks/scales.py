"""Statistics that keep a network's inputs and outputs near 1, whatever units a task has.

They are buffers, so they travel with the weights. Only the learner changes them.
"""

import torch
from torch import Tensor, nn

_LIMIT = 10
_RANGE_IN_DEVIATIONS = 6  # at most, or a rare 1 among zeros would become huge
_ROUNDING = 2**-22  # of float32, twice over
_TYPICAL_RETURNS = 10


class Standardizer(nn.Module):
    """Standardises the last axis by running statistics. A feature seen with one value becomes 0."""

    shift: Tensor
    gain: Tensor
    batches: Tensor
    moments: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(features))
        self.register_buffer("gain", torch.ones(features))
        self.register_buffer("batches", torch.zeros(()))
        self.register_buffer("moments", torch.zeros(4, features, dtype=torch.float64))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.shift) * self.gain).clamp_(-_LIMIT, _LIMIT)

    def observe(self, values: Tensor) -> None:
        """Adds a batch to the statistics, in which every batch so far weighs the same.

        Values count only as far as `forward` would let them through, or one outlier could silence
        its feature for good.
        """
        reach = _LIMIT / (self.gain.double() * (self.batches > 0))
        values = values.reshape(-1, len(self.gain)).double()
        values = values.clamp(self.shift - reach, self.shift + reach)
        mean, variance, low, high = self.moments
        first, weight = self.batches == 0, 1 / (self.batches.double() + 1)
        self.batches += 1
        change = values.mean(0) - mean
        mean += weight * change
        variance.add_(weight * change**2).lerp_(values.var(0, correction=0), weight)
        low.copy_(values.amin(0).minimum(low.where(~first, torch.inf)))
        high.copy_(values.amax(0).maximum(high.where(~first, -torch.inf)))
        deviation = variance.sqrt().maximum((high - low) / _RANGE_IN_DEVIATIONS)
        self.shift.copy_(mean)
        self.gain.copy_(torch.where(high - low > _ROUNDING * mean.abs(), 1 / deviation, 0))
        self.gain.nan_to_num_(posinf=0)  # differences too small for float32 to invert


class ValueUnit(nn.Module):
    """The automatic output scale: the return that an output of 1 stands for. It starts at 1."""

    size: Tensor
    total: Tensor
    batches: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("batches", torch.zeros(()))
        self.register_buffer("size", torch.ones(()))

    def observe(self, total: Tensor, batches: Tensor) -> Tensor:
        """Adds the guesses of batches with a reward. Returns the factor for the last layer.

        That keeps values as they are (van Hasselt et al. 2016), but for those from before any
        reward. They are noise, and must shrink with the unit.
        """
        unset, before = self.batches == 0, self.size.clone()
        self.total += total
        self.batches += batches
        self.size.copy_(torch.where(self.batches > 0, self.total / self.batches, 1))
        factor = before / self.size
        return factor.clamp(max=1).where(unset, factor)


def guess_value_size(returns: Tensor, valid: Tensor) -> Tensor:
    """The likely size of values, from a batch's n-step returns.

    Steady rewards add up to values far above their median, and rare ones do not.
    """
    sizes, valid = torch.broadcast_tensors(returns.abs(), valid)
    # Picking out the valid ones would make the host wait for a GPU.
    falling = sizes.where(valid, -1).flatten().sort(descending=True).values
    median = falling.gather(0, valid.sum()[None] // 2)[0]
    return (_TYPICAL_RETURNS * median).maximum(falling[0])
