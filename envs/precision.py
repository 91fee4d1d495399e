"""Finds the leaves of an observation that their declared dtype would destroy.

An environment often declares float32 and returns float64. For a time or a large count, the
differences that matter are then lost in rounding.
"""

from dataclasses import replace

import numpy as np

from ..core.leaves import Leaf
from ..core.spec import EnvSpec
from .batched import Step

_LEVELS = 64  # of the declared dtype, that a feature's values should span at least
_NOISE = 64 * np.finfo(np.float64).eps  # of a value's size, by which mere rounding may move it


def is_narrowed(leaf: Leaf, given: np.ndarray) -> bool:
    """Whether the environment gives more precision than the leaf's floats have."""
    return leaf.dtype in ("float16", "float32") and not np.can_cast(given.dtype, leaf.dtype)


def is_destroyed(leaf: Leaf, steps: list[Step]) -> bool:
    """Whether the middle half of some feature's values lies within a few steps of the dtype."""
    values = np.stack([step.observation[leaf.name] for step in steps])
    low, high = np.quantile(values, [0.25, 0.75], axis=0, method="nearest")
    spread, size = high - low, np.abs(high)
    lost = (spread > _NOISE * size) & (spread < _LEVELS * np.finfo(leaf.dtype).eps * size)
    cosines = (size <= 1) & (size > 0.99)  # of small angles, which say as much in their sines
    return bool((lost & ~cosines).any())


def widened(spec: EnvSpec, chosen: list[Leaf]) -> EnvSpec:
    """The spec with float64 for the chosen leaves."""
    leaves = (replace(one, dtype="float64") if one in chosen else one for one in spec.leaves)
    return replace(spec, leaves=tuple(leaves))
