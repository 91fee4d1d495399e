"""Spaces as trees of arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

Path = tuple[str | int, ...]


def is_text(space: spaces.Space) -> bool:
    return not isinstance(space, spaces.Dict | spaces.Tuple) and np.dtype(space.dtype).kind == "U"


def without_text(space: Any) -> Any:
    """The space with its text parts removed, at any depth."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(k, without_text(one)) for k, one in space.items() if not is_text(one)])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([without_text(one) for one in space.spaces if not is_text(one)])
    return space


def build(space: Any, leaf: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Builds nested dicts and tuples in the form of `without_text(space)`.

    Each value is `leaf(path, space)`, for the array at that place.
    """
    if isinstance(space, spaces.Dict):
        return {k: build(one, leaf, (*path, k)) for k, one in space.items() if not is_text(one)}
    if isinstance(space, spaces.Tuple):
        parts = enumerate(space.spaces)
        return tuple(build(one, leaf, (*path, i)) for i, one in parts if not is_text(one))
    return leaf(path, space)


def sample_at(space: Any, arrays: dict[Path, np.ndarray], row: int) -> Any:
    """A copy of one row of the arrays, in the form and the types that the space's samples have."""

    def leaf(path: Path, one: spaces.Space) -> Any:
        values = arrays[path][row, ...].copy()
        return values[()] if isinstance(one, spaces.Discrete) else values

    return build(space, leaf)
