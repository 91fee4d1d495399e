"""Statistics over runs, with stratified bootstrap intervals (Agarwal et al. 2021).

A resample is a weight for each run, so a statistic of all resamples is one product of matrices.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000


class Estimate(NamedTuple):
    """A statistic, with the ends of its 95% percentile bootstrap interval."""

    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Strata:
    """The runs of some tasks, `sizes` of each. A resample draws each task's runs from that task.

    Each task weighs the same, however many runs it has. A statistic takes one score for each run,
    task after task.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        rng, self._runs = np.random.default_rng(0), sum(sizes)
        counts = np.hstack([rng.multinomial(n, np.full(n, 1 / n), RESAMPLES) for n in sizes])
        each = np.repeat([self._runs / (n * len(sizes)) for n in sizes], sizes)
        # `[resample, run]`, with the runs themselves first. Each row sums to the number of runs.
        self._weights = np.vstack([np.ones(self._runs), counts]) * each
        self._starts = np.cumsum([0, *sizes[:-1]])
        self.has_intervals = min(sizes) > 1  # one run shows nothing of its task's spread

    def mean(self, scores: np.ndarray) -> Estimate:
        """The mean of the tasks' means, for each column of `[run, ...]`."""
        return _percentiles(self._weights @ scores / self._runs)

    def median(self, scores: np.ndarray) -> Estimate:
        """The median of the tasks' means."""
        sums = np.add.reduceat(self._weights * scores, self._starts, axis=1)
        return _percentiles(np.median(sums, axis=1) * len(self._starts) / self._runs)

    def iqm(self, scores: np.ndarray) -> Estimate:
        """The interquartile mean: that of all runs but the lowest and the highest quarter."""
        order = np.argsort(scores)
        return _middle_mean(self._weights[:, order], scores[order])

    def optimality_gap(self, scores: np.ndarray) -> Estimate:
        """The mean shortfall from 1. A run that is above 1 makes up for no other."""
        return self.mean(np.maximum(0, 1 - scores))

    def profile(self, scores: np.ndarray, thresholds: np.ndarray) -> Estimate:
        """The share of runs that score above each threshold."""
        return self.mean(scores[:, None] > thresholds)

    def halfway(self, times: np.ndarray) -> float:
        """The first time by which half of the runs had arrived. One that never did has infinity."""
        order = np.argsort(times)
        arrived = np.cumsum(self._weights[0, order]) / self._runs
        return float(times[order][np.searchsorted(arrived, 0.5 - 1e-9)])


def estimate(values: np.ndarray) -> Estimate:
    """The interquartile mean of one task's runs, for each column of `[run, ...]`."""
    # Within a task, to draw runs is to draw ranks, so the same weights serve every column.
    return _middle_mean(_weights_of(len(values)), np.sort(values, 0))


@functools.lru_cache(16)
def _weights_of(runs: int) -> np.ndarray:
    return Strata([runs])._weights


def _middle_mean(weights: np.ndarray, ranked: np.ndarray) -> Estimate:
    runs, quarter = len(ranked), len(ranked) // 4
    inside = np.diff(weights.cumsum(1).clip(quarter, runs - quarter), prepend=quarter)
    return _percentiles(inside @ ranked / (runs - 2 * quarter))


def _percentiles(values: np.ndarray) -> Estimate:
    return Estimate(values[0], *np.percentile(values[1:], [2.5, 97.5], axis=0))
