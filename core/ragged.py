"""Ragged columns, whose axis after the player's is only as long as the items in them need."""

import numpy as np


def widened(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The array with zeros appended, until its last axes are at least this long."""
    own = array.shape[array.ndim - len(shape) :]
    if all(ours >= wanted for ours, wanted in zip(own, shape, strict=True)):
        return array
    wide = np.zeros(array.shape[: -len(shape)] + tuple(map(max, own, shape)), array.dtype)
    wide[tuple(map(slice, array.shape))] = array
    return wide


def join(arrays: list[np.ndarray], axis: int = 0) -> np.ndarray:
    """Concatenates arrays, of which the later axes may differ in length."""
    shapes = {one.shape[axis + 1 :] for one in arrays}
    if len(shapes) > 1:
        widest = tuple(map(max, *shapes))
        arrays = [widened(one, widest) for one in arrays]
    return np.concatenate(arrays, axis)
