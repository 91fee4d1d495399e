"""The automatic output scale, which keeps a network's values near 1 whatever the rewards' unit."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

_REMEMBERED_BATCHES = 64
_OFF, _FAR_OFF = 4, 30  # factors to a guess, at which the unit moves quickly, or is replaced
_QUICK = 0.3  # of the way to a guess
_ENOUGH_RETURNS = 16  # that are not 0, to believe in a change of units at once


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
        batches = (self.batches + 1).clamp(max=_REMEMBERED_BATCHES)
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
