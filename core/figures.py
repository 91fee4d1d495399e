"""Figures: the numbers in an episode's `info`, by name, and their totals over episodes."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

Figures = dict[str, float]

MAX_NAMES = 64  # in a run, or in one command's episodes
MAX_NAME_LENGTH = 100
# Prefixes of an actor's counters for each figure.
FIGURE_SUM, FIGURE_COUNT = "info_sum/", "info_count/"
# Of a policy in a game with sides, and not of an episode.
NASH_CONV, RATING = "nash_conv", "rating"
_log = logging.getLogger(__name__)


def is_name(text: str) -> bool:
    return 0 < len(text) <= MAX_NAME_LENGTH and text.isprintable()


class FigureNames:
    """Admits the first `MAX_NAMES` names. Those that are `wanted` always have a place."""

    def __init__(self, wanted: Iterable[str] = ()) -> None:
        self._names, self._warned = set(wanted), False

    def admits(self, name: str) -> bool:
        if name in self._names or len(self._names) < MAX_NAMES:
            self._names.add(name)
            return True
        if not self._warned:
            self._warned = True
            message = "info has over %d names, so %s and further ones are left out. %s"
            _log.warning(message, MAX_NAMES, name, "Those in env.metrics never are.")
        return False


def as_columns(episodes: Sequence[Figures], wanted: Iterable[str] = ()) -> dict[str, np.ndarray]:
    """An `[episode]` array for each name, with NaN where an episode did not give it."""
    names = FigureNames(wanted)
    given = dict.fromkeys(name for figures in episodes for name in figures)
    return {
        name: np.array([figures.get(name, np.nan) for figures in episodes])
        for name in given
        if names.admits(name)
    }
