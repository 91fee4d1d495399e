"""How large a task's returns are, and which of the large ones are more than outliers.

A few huge returns say nothing about which action is better, and would only wreck what has been
learned. Once a size keeps coming, or the network learns to foresee it, it is part of the task.
"""

from typing import NamedTuple

import numpy as np

from ..configs.schema import Config

CALIBRATION_PERIOD = 64  # updates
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


class Sizes(NamedTuple):
    """A guess at the size of values, as `ValueGuess` has it."""

    typical: float
    size: float
    least: float
    returns: int


class ReturnSizes:
    """Gathers the returns of the batches between two calibrations."""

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

    def measure(self, newest: Returns, updates: int) -> Sizes:
        """The guess of this batch and of those added since the last call."""
        batches, self._batches = [self._flat(one) for one in (*self._batches, newest)], []
        sizes, terminal, shares = map(np.concatenate, zip(*batches, strict=True))
        shares /= len(batches)
        octaves, rewarded = np.frexp(sizes)[1] - _LOWEST, shares * (sizes > 0)
        each = np.bincount(octaves, rewarded, _OCTAVES)
        means = np.bincount(octaves, shares * sizes, _OCTAVES) / np.where(each, each, 1)
        at_least = each[::-1].cumsum()[::-1]
        # A reward is in the return of each of the steps that lead up to it.
        steps = 1 + (self._config.agent.n_step - 1) * (1 - shares @ terminal)
        self._raise_credible(at_least / steps, updates, int(newest.valid.any(-1).sum()))

        now, _, now_shares = batches[-1]
        typical = max(_TYPICAL_RETURNS * _median(now, now_shares), _median(sizes, rewarded))
        large = np.minimum(means, self.credible) * np.minimum(at_least / _COMMON, 1) ** 2
        least, self._foreseen = self._foreseen, 0.0
        return Sizes(typical, max(typical, float(large.max())), least, int(np.count_nonzero(now)))

    def _flat(self, batch: Returns) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The valid returns' sizes, which of them are terminal, and their shares of replay."""
        # This undoes all the bias of prioritized sampling, and not only its share β.
        shares = batch.weights.astype(np.float64)[:, None] ** (1 / (self._config.replay.beta or 1))
        valid, *columns = np.broadcast_arrays(
            batch.valid, abs(batch.values), batch.terminal, shares
        )
        sizes, terminal, shares = (one[valid] for one in columns)
        return sizes, terminal, shares / shares.sum()

    def _raise_credible(self, rates: np.ndarray, updates: int, batch_steps: int) -> None:
        """`rates` are how often a step's reward has at least the size of each octave."""
        config, replay = self._config, self._config.replay
        collected = updates * batch_steps * config.learner.count / (replay.ratio or 1)
        events = rates * min(max(replay.warmup, collected), replay.capacity)
        if updates <= CALIBRATION_PERIOD:  # each copy of an environment may have one bad start
            self._first_events = np.minimum(events, config.actors.count * config.actors.envs)
        enough = events - self._first_events >= np.where(rates >= _RATE, _FEW, _MANY)
        if enough.any():
            largest = 2.0 ** (int(np.flatnonzero(enough)[-1]) + _LOWEST)
            self.credible = max(self.credible, 2 * largest)  # an error may exceed its return


def oversampling(weights: np.ndarray, beta: float) -> np.ndarray:
    """By how much each item counts more than an ordinary one, even with its importance weight."""
    return np.maximum(weights.mean() / weights, 1) ** (1 / (beta or 1) - 1)


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    if not weights.any():
        return 0.0
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
