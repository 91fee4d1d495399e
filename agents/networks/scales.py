"""Statistics that keep a network's inputs and outputs near 1, whatever units a task has.

They are buffers, so they travel with the weights. Only the learner changes them.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_LIMIT = 10
_RANGE_IN_DEVIATIONS = 6  # at most, or a rare 1 among zeros would become huge
_ROUNDING = 2**-22  # of float32, twice over
_TYPICAL_RETURNS = 10
_SLICE_VALUES = 2**21  # that become float64 at once

Gather = Callable[[Tensor], Tensor]  # stacks a tensor with those of the other learners


def alone(tensor: Tensor) -> Tensor:
    """The `Gather` of a single learner."""
    return tensor[None]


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

    def observe(self, values: Tensor, gather: Gather = alone) -> None:
        """Adds a batch, or this learner's part of one. Every batch so far weighs the same.

        Values count only as far as `forward` would let them through, or one outlier could silence
        its feature for good.
        """
        wide = self.moments.dtype  # float64, on a device that has it
        reach, features = _LIMIT / (self.gain.to(wide) * (self.batches > 0)), len(self.gain)
        slices = values.reshape(-1, features).split(max(1, _SLICE_VALUES // features))
        limits = self.shift - reach, self.shift + reach
        ours = _pool(torch.stack([_summarize(one.to(wide).clamp(*limits)) for one in slices]))
        batch = _pool(gather(ours))
        batch[0] = 1
        earlier = torch.cat([self.batches.to(wide).expand(1, features), self.moments])
        earlier = earlier.where(self.batches > 0, batch)
        self.moments.copy_(_pool(torch.stack([earlier, batch]))[1:])
        self.batches += 1
        mean, variance, low, high = self.moments
        deviation = variance.sqrt().maximum((high - low) / _RANGE_IN_DEVIATIONS)
        self.shift.copy_(mean)
        self.gain.copy_(torch.where(high - low > _ROUNDING * mean.abs(), 1 / deviation, 0))
        self.gain.nan_to_num_(posinf=0)  # differences too small for float32 to invert


def _summarize(values: Tensor) -> Tensor:
    """The `[5, features]` count, mean, variance, minimum and maximum of `[n, features]` values."""
    mean, variance = values.mean(0), values.var(0, correction=0)
    count = torch.full_like(mean, len(values))
    return torch.stack([count, mean, variance, values.amin(0), values.amax(0)])


def _pool(summaries: Tensor) -> Tensor:
    """One summary of all the values behind `[part, 5, features]` summaries."""
    counts, means, variances, lows, highs = summaries.unbind(1)
    weights = counts / counts.sum(0)
    mean = (weights * means).sum(0)
    variance = (weights * (variances + (means - mean) ** 2)).sum(0)
    return torch.stack([counts.sum(0), mean, variance, lows.amin(0), highs.amax(0)])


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

    def observe(self, guess: Tensor) -> Tensor:
        """Adds a batch's guess, which is 0 without a reward. Returns the factor for the last layer.

        That keeps values as they are (van Hasselt et al. 2016), but for those from before any
        reward. They are noise, and must shrink with the unit.
        """
        unset, before = self.batches == 0, self.size.clone()
        self.total += guess
        self.batches += guess > 0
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
