"""Sets the statistics of an algorithm's networks, and its limits on errors, from its batches."""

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
from ..agents.networks.sides import seats_of_networks
from ..agents.tensors import Tensors, to_tensor
from ..configs.schema import Config
from ..core.experience import REWARD, Batch
from ..core.leaves import MASK
from ..core.teams import SEAT

_PERIOD = 64  # updates between calibrations
_TYPICAL_RETURNS = 10  # that add up to a value, where rewards are steady
_COMMON = 0.05  # of all returns: from this share on, values come near their size
# A size is no outlier once replay holds many rewards of it, or a few that came at this rate.
_MANY, _FEW, _RATE = 150, 20, 7e-4
_AHEAD = 4  # times the part of a prize that is foreseen
_BELOW_ROUNDING = 1 - 1e-6
_LOWEST, _OCTAVES = -150, 280  # the exponents of float32


class Returns(NamedTuple):
    """A batch's n-step returns. It holds no view, which would keep the whole batch alive."""

    values: np.ndarray  # [time, batch, player]
    terminal: np.ndarray  # [time, batch, 1]
    valid: np.ndarray  # either
    weights: np.ndarray  # [batch], for importance


class Sample(NamedTuple):
    """What statistics are measured on. It holds no padding and no burn-in."""

    observations: Tensors  # [n, ...]
    rewards: Tensor | None  # [m], if the items are sequences
    value_sizes: Tensor  # the fields of a `ValueGuess`, in units of reward
    seats: tuple[np.ndarray, np.ndarray] | None = None  # [n] and [m] on the host, if rows show them

    def of_seats(self, seats: list[int], learners: Learners) -> "Sample":
        """The part of these seats. It has no observations unless every learner has some."""
        assert self.seats
        device = self.value_sizes.device
        seen, paid = (to_tensor(np.flatnonzero(np.isin(one, seats)), device) for one in self.seats)
        count = len(seen)
        if learners.several:
            count = int(learners.gather(torch.tensor(float(count), device=device)).amin())
        observations = {name: one[seen] for name, one in self.observations.items() if count}
        return Sample(
            observations,
            self.rewards if self.rewards is None else self.rewards[paid],
            self.value_sizes,
        )


class Calibrator:
    """Calibrates all networks of an algorithm, and keeps the limits on errors that follow.

    An item's trained rows begin at the time `anchor`, and items are `stride` steps apart.
    """

    def __init__(
        self, algorithm: Algorithm, anchor: int, stride: int, device: torch.device
    ) -> None:
        self._algorithm, self._anchor, self._stride = algorithm, anchor, stride
        sizes = RewardSizes if algorithm.items == "rollouts" else ReturnSizes
        self.networks, self.sizes = _find_networks(algorithm), sizes(algorithm.config)
        self._seats = seats_of_networks(algorithm)
        self._unsurveyed: set[Network] = set()  # a side's, until a sample has its rows
        # The limits are tensors, so that a graph follows them.
        self.credible = torch.zeros((), device=device)
        self.largest_priority = torch.full((1,), math.inf, device=device)
        self.is_new = True  # until the first calibration, here or before a checkpoint

    def add(self, batch: Batch, rows: Tensors, returns: Returns, learners: Learners) -> None:
        """Takes the batch of each update, whose `rows` are on the device."""
        updates, inherited = self._algorithm.updates, bool(self._algorithm.config.start.weights)
        if not (self.is_new or calibration_is_due(updates, inherited)):
            self.sizes.add(returns)
            return
        sizes = self.sizes.measure(returns, updates, batch.collected_steps or math.inf)
        self.fit(take_sample(batch, rows, sizes, self._anchor, self._stride), learners)

    def fit(self, sample: Sample, learners: Learners) -> None:
        """Adds a sample to the statistics of every network."""
        updates, inherited = self._algorithm.updates, bool(self._algorithm.config.start.weights)
        # A policy file, from a warm start or for a lost checkpoint, holds the acting network alone.
        loaded = set(self._algorithm.network.modules()) if updates or inherited else set()
        if self.is_new:
            self._unsurveyed = self.networks.keys() - loaded
        for network, targets in self.networks.items():
            seats = self._seats.get(network)
            own = sample.of_seats(seats, learners) if seats else sample
            calibrate(network, targets, own, network in self._unsurveyed, learners.gather)
            if own.observations:
                self._unsurveyed.discard(network)
        self.is_new = False
        self._set_limits()

    def resume(self, credible: float, is_new: bool) -> None:
        """Goes on from a checkpoint that the algorithm has loaded."""
        self.is_new, self.sizes.credible = is_new, credible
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
    return updates % _PERIOD == 0 or (updates.bit_count() == 1 and not inherited)


def _find_networks(algorithm: nn.Module) -> dict[Network, list[Network]]:
    """Each `Network` of the algorithm that is no target, with its copies in target networks."""
    sources: dict[nn.Module, nn.Module] = {}
    for target in [one for one in algorithm.modules() if isinstance(one, TargetNetwork)]:
        sources |= zip(target.network.modules(), target.source.modules(), strict=True)
    networks = [one for one in algorithm.modules() if isinstance(one, Network)]
    originals = [one for one in networks if one not in sources]
    return {one: [copy for copy in networks if sources.get(copy) is one] for one in originals}


def take_sample(
    batch: Batch, rows: Tensors, sizes: list[float], anchor: int, stride: int
) -> Sample:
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
    seats = batch.rows.get(SEAT.name)
    seats = None if seats is None else (seats[steps | finals], seats[steps])
    return Sample(observations, rewards, send(np.array(sizes, np.float32)), seats)


@torch.no_grad()
def calibrate(
    network: Network, targets: list[Network], sample: Sample, first: bool, gather: Gather
) -> None:
    """Adds one batch. It writes in place, so that a captured CUDA graph sees the new values.

    Learners must hold the same weights, so each computes the statistics of all their samples.
    """
    if sample.observations:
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


class _Seen(NamedTuple):
    """The returns of the batches since the last calibration, and the run's steps so far."""

    at_least: np.ndarray  # the shares that have at least each octave's size
    returns: int
    terminal: float  # their share
    trained: int
    collected: float


class ReturnSizes:
    """How large a task's returns are, and which of the large ones are more than outliers.

    A few huge returns say nothing about which action is better, and would only wreck what has been
    learned. Once a size keeps coming, or the network learns to foresee it, it is part of the task.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self.credible = 0.0
        """The size up to which errors count in full. It never falls, or an agent would forget a
        danger because it has learned to avoid it."""
        self._first_events: np.ndarray | float = 0
        self._batches: list[Returns] = []
        self._foreseen = 0.0

    def add(self, batch: Returns) -> None:
        self._batches.append(batch)

    def add_errors(self, batch: Returns, errors: np.ndarray) -> None:
        """Notes how much of any prize was foreseen, given the sizes of the TD errors.

        So the unit runs ahead of a rare prize that can be learned, and ignores one that is luck.
        """
        if not self._config.agent.value_rescaling:  # or errors would be in other units
            foreseen = np.minimum(_AHEAD * (batch.values * _BELOW_ROUNDING - errors), batch.values)
            self._foreseen = max(self._foreseen, float(foreseen.max()))

    def measure(self, newest: Returns, updates: int, collected: float = math.inf) -> list[float]:
        """The fields of a `ValueGuess`, from this batch and those added since the last call.

        `collected` is replay's count of steps, which a learner that runs ahead would overestimate.
        """
        batches, self._batches = [self._flat(one) for one in (*self._batches, newest)], []
        sizes, terminal, shares = map(np.concatenate, zip(*batches, strict=True))
        shares /= len(batches)
        octaves, rewarded = np.frexp(sizes)[1] - _LOWEST, shares * (sizes > 0)
        each = np.bincount(octaves, rewarded, _OCTAVES)
        means = np.bincount(octaves, shares * sizes, _OCTAVES) / np.where(each, each, 1)
        at_least = each[::-1].cumsum()[::-1]
        trained = updates * int(newest.valid.any(-1).sum()) * self._config.learner.count
        seen = _Seen(at_least, len(sizes), float(shares @ terminal), trained, collected)
        self._raise_credible(*self._rates_and_events(seen), updates)

        now, _, now_shares = batches[-1]
        steady = self._returns_in_a_value(seen.terminal) * _median(now, now_shares)
        typical = max(steady, _median(sizes, rewarded))
        large = np.minimum(means, self.credible) * np.minimum(at_least / _COMMON, 1) ** 2
        least, self._foreseen = self._foreseen, 0.0
        return [typical, max(typical, float(large.max())), least, int(np.count_nonzero(now))]

    def _returns_in_a_value(self, terminal: float) -> float:
        return _TYPICAL_RETURNS

    def _flat(self, batch: Returns) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The valid returns' sizes, which of them are terminal, and their shares of replay."""
        # This undoes all the bias of prioritized sampling, and not only its share β.
        shares = batch.weights.astype(np.float64)[:, None] ** (1 / (self._config.replay.beta or 1))
        valid, *columns = np.broadcast_arrays(
            batch.valid, abs(batch.values), batch.terminal, shares
        )
        sizes, terminal, shares = (one[valid] for one in columns)
        return sizes, terminal, shares / shares.sum()

    def _rates_and_events(self, seen: _Seen) -> tuple[np.ndarray, np.ndarray]:
        """How often a step's reward has at least each octave's size, and how many replay holds."""
        replay = self._config.replay
        # A reward is in the return of each of the steps that lead up to it.
        rates = seen.at_least / (1 + (self._config.agent.n_step - 1) * (1 - seen.terminal))
        collected = min(seen.trained / (replay.ratio or 1), seen.collected)
        return rates, rates * min(max(replay.warmup, collected), replay.capacity)

    def _raise_credible(self, rates: np.ndarray, events: np.ndarray, updates: int) -> None:
        config = self._config
        if updates <= _PERIOD:  # each copy of an environment may have one bad start
            self._first_events = np.minimum(events, config.actors.count * config.actors.envs)
        enough = events - self._first_events >= np.where(rates >= _RATE, _FEW, _MANY)
        if enough.any():
            largest = 2.0 ** (int(np.flatnonzero(enough)[-1]) + _LOWEST)
            self.credible = max(self.credible, 2 * largest)  # an error may exceed its return


class RewardSizes(ReturnSizes):
    """The same for rollouts. Each reward comes once, so the large ones can simply be counted."""

    _events: np.ndarray | float = 0
    _steps = 0

    def _returns_in_a_value(self, terminal: float) -> float:
        """No more than an episode has steps. A hand of cards has only a few."""
        return 1 / max(1 / _TYPICAL_RETURNS, terminal)

    def _rates_and_events(self, seen: _Seen) -> tuple[np.ndarray, np.ndarray]:
        self._events = events = self._events + seen.at_least * seen.returns
        self._steps += seen.returns
        return events / self._steps, events


def oversampling(weights: np.ndarray, beta: float) -> np.ndarray:
    """By how much each item counts more than an ordinary one, even with its importance weight."""
    return np.maximum(weights.mean() / weights, 1) ** (1 / (beta or 1) - 1)


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    if not weights.any():
        return 0.0
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
