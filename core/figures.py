"""Figures: the numbers in an episode's `info`, by name, and their totals over episodes."""

import logging
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .spec import FLOAT32_MAX

Figures = dict[str, float]

MAX_NAMES = 64  # in a run, or in one command's episodes
MAX_NAME_LENGTH = 100
MAX_DEPTH = 4  # of dicts within one another
MAX_ENTRIES = 1024  # that are looked at in one `info`
# Prefixes of an actor's counters for each figure.
FIGURE_SUM, FIGURE_COUNT = "info_sum/", "info_count/"
PLAIN_NUMBERS = frozenset({float, bool, np.float64, np.float32, np.int64, np.bool_})
_log = logging.getLogger(__name__)


def as_number(value: Any) -> float | None:
    """The value of a number, a boolean or an array of one. None for others, and if not finite."""
    if type(value) in PLAIN_NUMBERS:
        value = float(value)
    else:
        if isinstance(value, np.ndarray | np.generic):
            if value.size != 1 or value.dtype.kind not in "biuf":
                return None
            value = value.item()
        elif not isinstance(value, numbers.Real):
            return None
    return float(value) if abs(value) <= FLOAT32_MAX else None  # pyright: ignore


def is_name(text: str) -> bool:
    return 0 < len(text) <= MAX_NAME_LENGTH and text.isprintable()


def read_figures(info: Any) -> Figures:
    """Each number of an `info`. One within a dict is called `outer/inner`."""
    figures, room = {}, MAX_ENTRIES
    unread = [("", info, 1)] if isinstance(info, Mapping) else []
    for prefix, holder, depth in unread:
        for key, value in holder.items():
            if (room := room - 1) < 0:
                return figures
            if (number := as_number(value)) is not None:
                if is_name(name := f"{prefix}{key}"):
                    figures[name] = number
            elif depth < MAX_DEPTH and isinstance(value, Mapping):
                unread.append((f"{prefix}{key}/", value, depth + 1))
    return figures


def find_entry(info: Any, name: str) -> tuple[Mapping[Any, Any], Any] | None:
    """The dict and the key that have the figure of this name, if any do."""
    if type(info) is not dict and not isinstance(info, Mapping):
        return None
    if name in info:
        return info, name
    if "/" in name or name.isdigit():  # keys may hold a slash themselves, or be numbers
        for key, value in info.items():
            if name == f"{key}":
                return info, key
            if name.startswith(start := f"{key}/") and (
                found := find_entry(value, name.removeprefix(start))
            ):
                return found
    return None


class FigureNames:
    """Admits the first `MAX_NAMES` names. Those that are `wanted` always have a place."""

    def __init__(self, wanted: Iterable[str] = ()) -> None:
        self._names, self._warned = set(wanted), False

    def admits(self, name: str) -> bool:
        if name not in self._names:
            if len(self._names) >= MAX_NAMES:
                if not self._warned:
                    self._warned = True
                    _log.warning(
                        "info has over %d names, so %s and further ones are left out. Those in "
                        "env.metrics never are.",
                        MAX_NAMES,
                        name,
                    )
                return False
            self._names.add(name)
        return True


def as_columns(episodes: Sequence[Figures], wanted: Iterable[str] = ()) -> dict[str, np.ndarray]:
    """An `[episode]` array for each name, with NaN where an episode did not give it."""
    names = FigureNames(wanted)
    given = dict.fromkeys(name for figures in episodes for name in figures)
    return {
        name: np.array([figures.get(name, np.nan) for figures in episodes])
        for name in given
        if names.admits(name)
    }
