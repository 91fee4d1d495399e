"""Sets a network's statistics from some of the batches that it trains on."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..agents import td
from ..agents.networks.network import QNetwork, Tensors
from ..agents.networks.scales import guess_value_size
from ..core.archive import under
from ..core.experience import RETURN, at

Combine = Callable[[list[Tensor]], list[Tensor]]
_EVERY = 64  # updates


def calibration_is_due(updates: int) -> bool:
    """More often at first, while each batch still brings news."""
    return updates % _EVERY == 0 or updates.bit_count() == 1


@torch.no_grad()
def calibrate(
    online: QNetwork, target: QNetwork, tensors: Tensors, first: bool, combine: Combine | None
) -> None:
    """Writes in place, so that a captured CUDA graph sees the new values."""
    rows = under("rows", tensors)
    if first:
        online.find_backgrounds(at(rows, -1))
    online.observe(rows)
    if online.unit:
        guess = guess_value_size(tensors[f"extras/{RETURN}"], tensors["shares"] > 0)
        guess = td.rescale(guess) if online.blueprint.value_rescaling else guess
        counted = (guess > 0).float()
        guess, counted = combine([guess, counted]) if combine else (guess, counted)
        factor = online.unit.observe(guess, counted)
        for parameter in (*online.head.parameters(), *target.head.parameters()):
            parameter.mul_(factor)
    statistics = online.statistics()
    if combine and statistics:  # learners must hold the same weights
        ones = statistics[0].new_ones(())
        *sums, count = combine([one.double() for one in (*statistics, ones)])
        for one, total in zip(statistics, sums, strict=True):
            one.copy_(total / count)
    for ours, theirs in zip(statistics, target.statistics(), strict=True):
        theirs.copy_(ours)
