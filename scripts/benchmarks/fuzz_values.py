"""Mutations of a tree of plain values and arrays, for formats whose checksums stop blind ones."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

Scramble = Callable[[bytes], bytes]  # libFuzzer's own mutation

_NUMBERS = [0, 1, -1, 2, 3, 255, 2**16, 2**28, 2**31, 2**40, 2**63 - 1, -(2**63), 2**64 - 1]
_OTHERS = [None, True, 0.5, float("nan"), float("inf"), "", "x", [], {}, [[]], {"": {}}]
_DTYPES = ["?", "u1", "i1", "i2", "i4", "i8", "u8", "f2", "f4", "f8"]


def mutated(value: Any, rng: random.Random, scramble: Scramble) -> Any:
    """A copy of the tree with one node changed, dropped or repeated."""
    if rng.random() < 0.05:
        return rng.choice(_NUMBERS + _OTHERS)
    if isinstance(value, dict) and value:
        key = rng.choice(list(value))
        if rng.random() < 0.03:
            return {name: inner for name, inner in value.items() if name != key}
        return value | {key: mutated(value[key], rng, scramble)}
    if isinstance(value, list | tuple) and value:
        items, place = list(value), rng.randrange(len(value))
        changed = [mutated(items[place], rng, scramble)]
        items[place : place + 1] = rng.choice([changed] * 8 + [[], [items[place], *changed]])
        return type(value)(items)
    if isinstance(value, np.ndarray):
        return _mutated_array(value, rng, scramble)
    if isinstance(value, bytes):
        return scramble(value)
    if isinstance(value, str):
        return scramble(value.encode(errors="replace")).decode(errors="replace")
    return rng.choice(_NUMBERS + _OTHERS[:5])


def _mutated_array(array: np.ndarray, rng: random.Random, scramble: Scramble) -> np.ndarray:
    choice = rng.randrange(8)
    if choice == 0:
        with np.errstate(all="ignore"):
            return array.astype(rng.choice(_DTYPES))
    if choice == 1:  # many elements along some axes, but no bytes
        return np.empty((*array.shape[: rng.randrange(3)], 2**28, 0), array.dtype)
    if choice == 2 or not array.size:
        return np.resize(array, [rng.randrange(5) for _ in range(rng.randrange(4))])
    if choice == 3:
        changed = array.copy()
        changed.flat[rng.randrange(array.size)] = np.array(rng.choice(_NUMBERS)).astype(array.dtype)
        return changed
    data = scramble(array.tobytes()).ljust(array.nbytes, b"\0")[: array.nbytes]
    return np.frombuffer(data, array.dtype).reshape(array.shape)
