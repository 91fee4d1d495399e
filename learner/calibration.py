"""Sets the statistics of an algorithm's networks from some of the batches that it trains on."""

import torch
from torch import Tensor, nn

from ..agents.networks.heads import rescale_head
from ..agents.networks.network import Network
from ..agents.networks.scales import guess_value_size
from ..agents.networks.target import TargetNetwork
from ..agents.td import rescale
from ..agents.tensors import Tensors
from ..core.experience import at
from .optimization import Combine

_EVERY = 64  # updates


def calibration_is_due(updates: int) -> bool:
    """True more often at first, while each batch still brings news."""
    return updates % _EVERY == 0 or updates.bit_count() == 1


def find_networks(algorithm: nn.Module) -> dict[Network, list[Network]]:
    """Each `Network` of the algorithm that is no target, with its copies in target networks."""
    copies: dict[nn.Module, nn.Module] = {}
    for target in [one for one in algorithm.modules() if isinstance(one, TargetNetwork)]:
        copies |= zip(target.network.modules(), target.source.modules(), strict=True)
    networks = [one for one in algorithm.modules() if isinstance(one, Network)]
    return {
        network: [copy for copy in networks if copies.get(copy) is network]
        for network in networks
        if network not in copies
    }


@torch.no_grad()
def calibrate(
    network: Network,
    targets: list[Network],
    rows: Tensors,
    returns: Tensor,
    valid: Tensor,
    first: bool,
    combine: Combine | None,
) -> None:
    """Adds one batch. It writes in place, so that a captured CUDA graph sees the new values."""
    if first:
        network.find_backgrounds(at(rows, -1))
    network.observe(rows)
    if network.unit:
        guess = guess_value_size(returns, valid)
        guess = rescale(guess) if network.spec.value_rescaling else guess
        counted = (guess > 0).float()
        guess, counted = combine([guess, counted]) if combine else (guess, counted)
        factor = network.unit.observe(guess, counted)
        for one in (network, *targets):
            rescale_head(one.head, factor)
    statistics = network.statistics()
    if combine and statistics:  # learners must hold the same weights
        ones = statistics[0].new_ones(())
        *sums, count = combine([one.double() for one in (*statistics, ones)])
        for one, total in zip(statistics, sums, strict=True):
            one.copy_(total / count)
    for target in targets:
        for ours, theirs in zip(statistics, target.statistics(), strict=True):
            theirs.copy_(ours)
