"""λ-returns over the steps of a sequence."""

import torch
from torch import Tensor

from .networks.scan import linear_scan


def lambda_returns(
    targets: Tensor, next_values: Tensor, discounts: Tensor, valid: Tensor, trace: float, n: int
) -> Tensor:
    """Peng's Q(λ) (Peng and Williams 1996), from `[time, batch, player]` n-step targets.

    The share `trace` of each target's next value gives way to the λ-return of that next step, if
    it is a valid step of the same sequence.
    """
    if (count := len(targets) - n) <= 0:
        return targets
    decays = trace * discounts[:count] * valid[n:]
    gaps = decays * (targets[n:] - next_values[:count])
    # Steps that are n apart form a chain, which is followed from its end.
    padding = gaps.new_zeros(-count % n, *gaps.shape[1:])
    decays, gaps = (
        torch.cat([padding, one.flip(0)]).unflatten(0, (-1, n)) for one in (decays, gaps)
    )
    sums = linear_scan(decays, gaps, torch.zeros_like(gaps[0])).flatten(0, 1).flip(0)
    return torch.cat([targets[:count] + sums[:count], targets[count:]])
