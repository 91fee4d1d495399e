"""Sets the statistics of an algorithm's networks from some of the batches that it trains on."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..agents.algorithm import Algorithm
from ..agents.algorithms.td import rescale
from ..agents.batch import Learners
from ..agents.networks.heads import rescale_head
from ..agents.networks.network import Network, TargetNetwork, largest_priority
from ..agents.networks.scales import Gather, ValueGuess
from ..agents.tensors import Tensors
from ..core.experience import REWARD, Batch
from ..core.spec import MASK
from .return_sizes import CALIBRATION_PERIOD, Returns, ReturnSizes, Sizes


class Sample(NamedTuple):
    """What statistics are measured on. It holds no padding and no burn-in."""

    observations: Tensors  # [n, ...]
    rewards: Tensor | None  # [m], if the items are sequences
    value_sizes: Tensor  # `Sizes`, in units of reward


class Calibrator:
    """Calibrates all networks of an algorithm, and keeps the limits on errors that follow.

    An item's trained rows begin at the time `anchor`, and items are `stride` steps apart.
    """

    def __init__(
        self, algorithm: Algorithm, anchor: int, stride: int, device: torch.device
    ) -> None:
        self._algorithm, self._anchor, self._stride = algorithm, anchor, stride
        self.networks, self.sizes = _find_networks(algorithm), ReturnSizes(algorithm.config)
        # The limits are tensors, so that a graph follows them.
        self.credible = torch.zeros((), device=device)
        self.largest_priority = torch.full((1,), math.inf, device=device)
        self._is_new = True  # until the first calibration, here or before a checkpoint

    def add(self, batch: Batch, rows: Tensors, returns: Returns, learners: Learners) -> None:
        """Takes the batch of each update, whose `rows` are on the device."""
        updates, inherited = self._algorithm.updates, bool(self._algorithm.config.start.weights)
        if not (self._is_new or calibration_is_due(updates, inherited)):
            self.sizes.add(returns)
            return
        sizes = self.sizes.measure(returns, updates)
        sample = take_sample(batch, rows, sizes, self._anchor, self._stride)
        # A policy file, from a warm start or for a lost checkpoint, holds the acting network alone.
        loaded = set(self._algorithm.network.modules()) if updates or inherited else set()
        for network, targets in self.networks.items():
            first = self._is_new and network not in loaded
            calibrate(network, targets, sample, first, learners.gather)
        self._is_new = False
        self._set_limits()

    def resume(self, credible: float) -> None:
        """Goes on from a checkpoint that the algorithm has loaded."""
        self._is_new, self.sizes.credible = not self._algorithm.updates, credible
        self._set_limits()

    @torch.no_grad()
    def _set_limits(self) -> None:
        self.credible.fill_(self.sizes.credible)
        if (limit := largest_priority(self._algorithm.network)) is not None:
            self.largest_priority.copy_(limit)


def calibration_is_due(updates: int, inherited: bool = False) -> bool:
    """True more often at first, while each batch still brings news.

    `inherited` statistics know more than those batches, which all show the same few steps.
    """
    return updates % CALIBRATION_PERIOD == 0 or (updates.bit_count() == 1 and not inherited)


def _find_networks(algorithm: nn.Module) -> dict[Network, list[Network]]:
    """Each `Network` of the algorithm that is no target, with its copies in target networks."""
    sources: dict[nn.Module, nn.Module] = {}
    for target in [one for one in algorithm.modules() if isinstance(one, TargetNetwork)]:
        sources |= zip(target.network.modules(), target.source.modules(), strict=True)
    networks = [one for one in algorithm.modules() if isinstance(one, Network)]
    originals = [one for one in networks if one not in sources]
    return {one: [copy for copy in networks if sources.get(copy) is one] for one in originals}


def take_sample(batch: Batch, rows: Tensors, sizes: Sizes, anchor: int, stride: int) -> Sample:
    """The sample of a batch whose `rows` are on the device.

    Items overlap, so each gives only the `stride` steps from its `anchor` time to the next item's,
    and the last of an episode gives the final observation too. Then every stored row counts once.
    Only items of one step, and sequences that do not overlap at `n_step` 1, cannot tell a final row
    from the next item's first, and give both.
    """
    times, players = len(next(iter(batch.rows.values()))), next(iter(rows.values())).shape[2]
    time, after = np.arange(times)[:, None, None] - anchor, batch.after[:, None]
    present = np.ones((times, len(after), players), bool)
    if players > 1 and MASK in batch.rows:  # a player who is out has blank rows
        present = batch.rows[MASK].any(-1)
    steps = present & (time >= 0) & (time < np.minimum(after, stride))
    finals = present & (time == after) & (after <= stride)

    def send(array: np.ndarray) -> Tensor:
        device = next(iter(rows.values())).device
        return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")

    def where(chosen: np.ndarray) -> tuple[Tensor, ...]:
        # Found on the host, or it would have to wait for a GPU to learn how many there are.
        return send(np.stack(np.nonzero(chosen))).unbind()

    seen = where(steps | finals)
    # A step's reward is in the next row. That of an episode's first row is a placeholder.
    rewards = rows[REWARD][1:][where(steps)] if REWARD in rows else None
    observations = {name: column[seen] for name, column in rows.items()}
    return Sample(observations, rewards, send(np.array(sizes, np.float32)))


@torch.no_grad()
def calibrate(
    network: Network, targets: list[Network], sample: Sample, first: bool, gather: Gather
) -> None:
    """Adds one batch. It writes in place, so that a captured CUDA graph sees the new values.

    Learners must hold the same weights, so each computes the statistics of all their samples.
    """
    if first:
        network.survey(sample.observations, gather)
    network.observe(sample.observations, sample.rewards, gather)
    if network.unit:
        sizes, returns = gather(sample.value_sizes).amax(0).split([3, 1])
        sizes = rescale(sizes) if network.spec.value_rescaling else sizes
        typical, size, least = sizes * network.spec.scale_factor
        factor = network.unit.observe(ValueGuess(typical, size, least, returns[0]))
        for one in (network, *targets):
            rescale_head(one.head, factor)
    for target in targets:
        for ours, theirs in zip(network.statistics(), target.statistics(), strict=True):
            theirs.copy_(ours)
