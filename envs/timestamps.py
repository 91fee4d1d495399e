"""Finds the element of an observation that tells the date and time, if there is one.

A timestamp never has the same value twice. So a network that reads it as a number learns the dates
of its training by heart, and meets only new ones afterwards.
"""

import itertools
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.leaves import Leaf, Timestamp
from ..core.spec import EnvSpec
from ..core.trees import Path
from .batched import Step

_EARLIEST, _LATEST = 5e8, 5e9  # seconds since 1970, in 1985 and in 2128
_PER_SECOND = 1, 10**3, 10**6, 10**9
_NAMES = {"time", "timestamp", "date", "datetime", "epoch", "clock", "now", "ts"}
_DAY = 86_400
_log = logging.getLogger(__name__)


def only_candidate(values: Mapping[Leaf, np.ndarray]) -> tuple[Path, Timestamp] | None:
    """The element that has the size of a timestamp, if it is the only one.

    With two, such as a deadline beside the present, their difference may matter.
    """
    found = [(leaf.path, one) for leaf in values for one in timestamp_sized(leaf, values[leaf])]
    return found[0] if len(found) == 1 else None


def confirmed(
    spec: EnvSpec, candidate: tuple[Path, Timestamp], steps: list[Step]
) -> dict[Path, Timestamp]:
    """The candidate by its leaf's path, if it passes like a time in these consecutive steps."""
    path, timestamp = candidate
    (leaf,) = (one for one in spec.leaves if one.path == path)
    rounded = leaf.numpy_dtype.type  # the steps may have been played with more precision
    times = [
        (bool(step.first[0]), rounded(step.observation[leaf.name].flat[timestamp.index]))
        for step in steps
    ]
    if not _is_time(leaf, times, _DAY * timestamp.per_second):
        return {}
    _log.info("%s holds a timestamp: see agent.network.calendar", leaf.name)
    return {path: timestamp}


def with_timestamps(spec: EnvSpec, found: Mapping[Path, Timestamp | None]) -> EnvSpec:
    leaves = (replace(leaf, timestamp=found.get(leaf.path)) for leaf in spec.leaves)
    return replace(spec, leaves=tuple(leaves))


def timestamp_sized(leaf: Leaf, values: np.ndarray) -> list[Timestamp]:
    """The elements among a leaf's values that could be a time since 1970, in some unit."""
    if leaf.sizes or leaf.height_axis is not None or leaf.numpy_dtype.itemsize < 4:
        return []
    return [
        Timestamp(int(index), unit)
        for unit in _PER_SECOND
        for index in np.flatnonzero((values >= _EARLIEST * unit) & (values < _LATEST * unit))
    ]


def _is_time(leaf: Leaf, times: list[tuple[bool, Any]], day: int) -> bool:
    """Whether it never falls, and has a name of time or steps that fit evenly with a `day`."""
    pairs = itertools.pairwise(times)
    gaps = np.array([float(new) - float(old) for (_, old), (first, new) in pairs if not first])
    if not gaps.any() or gaps.min() < 0:
        return False
    gap = gaps.mean()
    even = day / round(day / gap) if gap < day else day * round(gap / day)
    rounding = 2 * float(np.spacing(times[-1][1]))
    words = {word.lower() for word in re.findall("[A-Za-z][a-z]*", leaf.name)}
    return bool(words & _NAMES or abs(gaps - even).max() <= rounding)
