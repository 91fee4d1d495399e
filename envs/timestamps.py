"""Finds the element of an observation that tells the date and time, if there is one.

A timestamp never has the same value twice. So a network that reads it as a number learns the dates
of its training by heart, and meets only new ones afterwards.
"""

import contextlib
import itertools
import logging
import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from ..configs.schema import EnvConfig
from ..core.spec import EnvSpec, Leaf, Timestamp
from .batched import random_steps
from .masks import settled
from .serial import SerialEnvs

_EARLIEST, _LATEST = 5e8, 5e9  # seconds since 1970, in 1985 and in 2128
_PER_SECOND = 1, 10**3, 10**6, 10**9
_NAMES = {"time", "timestamp", "date", "datetime", "epoch", "clock", "now", "ts"}
_STEPS = 8  # however long they take, or the network would depend on the machine's load
_DAY = 86_400
_log = logging.getLogger(__name__)


def with_timestamp(
    config: EnvConfig, env: Any, spec: EnvSpec, observation: Any, seed: int, stored: EnvSpec | None
) -> EnvSpec:
    """The spec with the timestamp that random play shows. A `stored` agent keeps its own.

    Only one element may have the size of a timestamp. With two, such as a deadline beside the
    present, their difference may matter.
    """
    found = {leaf.path: leaf.timestamp for leaf in stored.leaves} if stored else {}
    with contextlib.suppress(Exception):  # an actor will meet it too, under `env.on_error`
        candidates = [
            (leaf, one)
            for leaf in spec.leaves
            for one in timestamp_sized(leaf, leaf.read(observation))
        ]
        if not stored and len(candidates) == 1:
            played = settled(spec, config.mask)
            envs = SerialEnvs(config.id, [env], played)
            (leaf, timestamp), times = candidates[0], []
            for step in random_steps(envs, played, seed, _STEPS, math.inf):
                time = step.observation[leaf.name].flat[timestamp.index]
                times.append((bool(step.first[0]), time))
            if _is_time(leaf, times, _DAY * timestamp.per_second):
                _log.info("%s holds a timestamp: see agent.network.calendar", leaf.name)
                found = {leaf.path: timestamp}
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
