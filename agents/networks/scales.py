"""Running statistics that keep a network's inputs and values near 1, whatever units a task has.

They are buffers, so they travel with the weights. Only the learner changes them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..batch import ALONE

_LIMIT = 10  # deviations, beyond which an input is compressed
_FARTHEST = 1e9  # deviations
_RANGE_IN_DEVIATIONS = 6  # at most, or a rare 1 among zeros would become huge
_REMEMBERED_BATCHES = 256
_SLICE_VALUES = 2**21  # that become float64 at once

_SORTED_VALUES, _FEWEST_SORTED_ROWS = 2**16, 128  # of a batch, to find its outliers
_TRIMMED = 0.1  # of the values at each end, which leaves their core
_FENCE = 4  # widths of the core, beyond which a value is an outlier
_FEW = 10  # values that differ from the median, which say little about a feature's spread

# The kept deviation, in ranges of a batch, at which it shrinks, and at which it is replaced.
_TOO_WIDE, _FAR_TOO_WIDE = 2, 100
_SHRINKING = 0.8

Gather = Callable[[Tensor], Tensor]  # stacks a tensor with those of the other learners
_REMEMBERED_GUESSES = 64
_OFF, _FAR_OFF = 4, 30  # factors to a guess, at which the unit moves quickly, or is replaced
_QUICK = 0.3  # of the way to a guess
_ENOUGH_RETURNS = 16  # that are not 0, to believe in a change of units at once


class Standardizer(nn.Module):
    """Standardises the last axis by running statistics. A feature seen with one value becomes 0.

    Beyond ±10, a result grows only with its logarithm. So an outlier cannot swamp the network, and
    a rare large value can still be told from another. Without `soft_clip`, it stops at ±10.
    """

    shift: Tensor
    gain: Tensor
    batches: Tensor
    moments: Tensor  # the mean, variance, minimum and maximum

    def __init__(self, features: int, dtype: str = "float32", soft_clip: bool = True) -> None:
        super().__init__()
        # Times and large counts are centred before they become float32. The older policies, which
        # have no `soft_clip`, were trained on rounded values.
        is_wide = soft_clip and not np.can_cast(dtype, np.float32)
        precise = torch.float64 if is_wide else torch.float32
        self._bytes = np.dtype(dtype).itemsize == 1  # which cannot be far out
        self._soft_clip = soft_clip and not self._bytes
        self.register_buffer("shift", torch.zeros(features, dtype=precise))
        self.register_buffer("gain", torch.ones(features))
        self.register_buffer("batches", torch.zeros(()))
        self.register_buffer("moments", torch.zeros(4, features, dtype=torch.float64))

    def forward(self, values: Tensor) -> Tensor:
        return self.scale(values.to(self.shift.dtype) - self.shift)

    def scale(self, centred: Tensor) -> Tensor:
        """Like `forward`, for values from which a centre has been subtracted."""
        return self._clip(centred.float() * self.gain)

    @staticmethod
    def join(parts: "list[Standardizer]", values: Tensor) -> Tensor:
        """The results of standardisers of one dtype, for their values side by side."""
        shift, gain = (
            torch.cat([one.shift for one in parts]),
            torch.cat([one.gain for one in parts]),
        )
        return parts[0]._clip((values.to(shift.dtype) - shift).float() * gain)

    def _clip(self, scaled: Tensor) -> Tensor:
        if not self._soft_clip:
            return scaled.clamp_(-_LIMIT, _LIMIT)
        near = scaled.clamp(-_LIMIT, _LIMIT)
        excess = (scaled - near).abs_().clamp_(max=_FARTHEST).log1p_()
        return near.addcmul(near, excess, value=1 / _LIMIT)

    def observe(self, values: Tensor, gather: Gather = ALONE.gather) -> None:
        """Adds a batch without its outliers, or this learner's part of one."""
        wide = self.moments.dtype  # float64, on a device that has it
        values = values.reshape(-1, len(self.gain))
        usual = self._usual(values)
        slices = values.split(max(1, _SLICE_VALUES // len(self.gain)))
        ours = _pool(torch.stack([_summarize(one.to(wide), usual) for one in slices]))
        batch = _pool(gather(ours))
        batch[0] = 1
        weight = self.batches.clamp(max=_REMEMBERED_BATCHES).to(wide).expand(1, len(self.gain))
        earlier = torch.cat([weight, self.moments]).where(self.batches > 0, batch)
        moments = _pool(torch.stack([earlier, batch]))[1:]
        if usual:
            moments = _narrowed(moments, batch[1:], gather(usual.varied).sum(0))
        self.moments.copy_(moments)
        self.batches += 1
        mean, _, low, high = moments
        varies = high - low > 2 * torch.finfo(self.shift.dtype).eps * mean.abs()
        self.shift.copy_(mean)
        self.gain.copy_(torch.where(varies, 1 / _deviation(moments), 0))
        self.gain.nan_to_num_(posinf=0)  # differences too small for float32 to invert

    def _usual(self, values: Tensor) -> "_Usual | None":
        """The bounds beyond which these `[n, features]` values are outliers."""
        if self._bytes:
            return None
        rows = max(_FEWEST_SORTED_ROWS, _SORTED_VALUES // len(self.gain))
        step = -(-len(values) // rows) | 1  # odd, so that it meets all columns of most images
        rising = values[::step].to(self.moments.dtype).T.contiguous().sort().values
        # Outliers are rare among all values. A code for "missing" is rare among the distinct ones.
        rare = _fence(rising, torch.ones_like(rising, dtype=torch.bool))
        distinct = rising != rising.roll(1, 1)
        distinct[:, 0] = True
        distinct &= (rising >= rare.low[:, None]) & (rising <= rare.high[:, None])
        coded = _fence(rising, distinct, doubts=True)
        low, high = rare.low.maximum(coded.low), rare.high.minimum(coded.high)
        # Where a feature is seldom set, earlier batches know its spread better than this one.
        reach = _LIMIT * (self.moments[3] - self.moments[2])
        known = (rare.varied < _FEW) & (reach > 0) & (low <= rare.median) & (rare.median <= high)
        low = low.maximum(rare.median - reach).where(known, low)
        high = high.minimum(rare.median + reach).where(known, high)
        return _Usual(low, high, rare.median.clamp(low, high), rare.varied)


class _Usual(NamedTuple):
    """Where each feature's values lie, outliers apart."""

    low: Tensor
    high: Tensor
    median: Tensor
    varied: Tensor  # how many values differ from the median


def _fence(rising: Tensor, counted: Tensor, doubts: bool = False) -> _Usual:
    """Tukey's fences around the `counted` ones of `[features, n]` sorted values.

    Values that equal the median do not count towards the share that is trimmed, so a sparse
    feature keeps its rare values. With `doubts`, the fences widen where there are few values.
    """
    ranks = counted.cumsum(1)
    total = ranks[:, -1:]

    def ranked(rank: Tensor) -> Tensor:
        return rising.gather(1, (ranks < rank).sum(1, keepdim=True))

    median = ranked((total + 1) // 2)
    others = counted & (rising != median)
    varied = others.sum(1, keepdim=True).to(rising.dtype)
    trimmed = (_TRIMMED * varied).ceil()
    low, high = ranked((1 + trimmed).minimum((total + 1) // 2)), ranked(total - trimmed)
    nearest = (rising - median).abs().where(others, torch.inf).amin(1, keepdim=True)
    reach = _FENCE * (high - low).maximum(nearest) * (_doubt(varied) if doubts else 1)
    return _Usual(*(one[:, 0] for one in (low - reach, high + reach, median, varied)))


def _doubt(count: Tensor) -> Tensor:
    """The factor by which the spread of so few values may fall short, once in a thousand times."""
    return 1000 ** (1 / count.clamp(min=1))


def _summarize(values: Tensor, usual: _Usual | None) -> Tensor:
    """The `[5, features]` count, mean, variance, minimum and maximum of the usual values."""
    if usual is None:
        mean, variance = values.mean(0), values.var(0, correction=0)
        count = torch.full_like(mean, len(values))
        return torch.stack([count, mean, variance, values.amin(0), values.amax(0)])
    kept = (values >= usual.low) & (values <= usual.high)
    count, offsets = kept.sum(0).to(values.dtype), (values - usual.median).where(kept, 0)
    mean = offsets.sum(0) / count.clamp(min=1)
    variance = (offsets - mean).where(kept, 0).square().sum(0) / count.clamp(min=1)
    low, high = values.where(kept, torch.inf).amin(0), values.where(kept, -torch.inf).amax(0)
    return torch.stack([count, usual.median + mean, variance, low, high])


def _pool(summaries: Tensor) -> Tensor:
    """One summary of all the values behind `[part, 5, features]` summaries."""
    counts, means, variances, lows, highs = summaries.unbind(1)
    weights = counts / counts.sum(0)
    mean = means[0] + (weights * (means - means[0])).sum(0)
    variance = (weights * (variances + (means - mean) ** 2)).sum(0)
    return torch.stack([counts.sum(0), mean, variance, lows.amin(0), highs.amax(0)])


def _deviation(moments: Tensor) -> Tensor:
    _, variance, low, high = moments
    return variance.sqrt().maximum((high - low) / _RANGE_IN_DEVIATIONS)


def _narrowed(moments: Tensor, batch: Tensor, varied: Tensor) -> Tensor:
    """Moments moved towards a batch's if they would squeeze it, as after a change of units."""
    spread, doubt = batch[3] - batch[2], _doubt(varied)
    excess = (_deviation(moments) / spread).where(spread > 0, 0)
    narrower = batch.lerp(moments, _SHRINKING)
    narrower[1] = batch[1].lerp(moments[1], _SHRINKING**2)
    narrower = narrower.where(excess > _TOO_WIDE * doubt, moments)
    return batch.where(excess > doubt.clamp(min=_FAR_TOO_WIDE), narrower)


class ValueGuess(NamedTuple):
    """What recent returns say about the size of values. The sizes are 0 without a reward."""

    typical: Tensor  # from the ordinary returns
    size: Tensor  # from large ones too
    least: Tensor  # from those that the network has begun to foresee
    returns: Tensor  # how many were not 0


class ValueUnit(nn.Module):
    """The return that an output of 1 stands for: a running mean of guesses. It starts at 1."""

    size: Tensor
    total: Tensor  # of the typical sizes in `batches` guesses
    batches: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("batches", torch.zeros(()))
        self.register_buffer("size", torch.ones(()))

    def observe(self, guess: ValueGuess) -> Tensor:
        """Adds a guess. Returns the factor for the last layer.

        That keeps values as they are (van Hasselt et al. 2016), unless they come from before any
        reward or from far larger rewards. Those mean nothing now, and shrink with the unit.
        """
        before, unset, rewarded = self.size.clone(), self.batches == 0, guess.size > 0
        typical = self.total / self.batches.clamp(min=1)
        # A large reward that has not come lately is no change of units, so both must have fallen.
        excess = (before / guess.size).minimum(typical / guess.typical)
        far = rewarded & ((excess > _FAR_OFF) | (guess.typical > _FAR_OFF * before))
        batches = (self.batches + 1).clamp(max=_REMEMBERED_GUESSES)
        rate = (1 / batches).maximum(_QUICK * (excess > _OFF))
        trust = (guess.returns / _ENOUGH_RETURNS).clamp(max=1).where(~unset, 1)

        def moved(old: Tensor, new: Tensor) -> Tensor:
            replaced = old ** (1 - trust) * new**trust
            return replaced.where(far | unset, old.lerp(new, rate)).where(rewarded, old)

        # Less than that may be the network's noise, which would grow with the unit.
        outgrown = guess.least > _OFF * before
        size = moved(before, guess.size)
        self.size.copy_(size.maximum(guess.least).where(outgrown, size))
        self.batches.copy_(batches.where(rewarded, self.batches))
        self.total.copy_(moved(typical, guess.typical) * self.batches)
        factor = before / self.size
        return factor.clamp(max=1).where(far | unset, factor)
