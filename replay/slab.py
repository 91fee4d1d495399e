"""Columns with reusable slots, whose memory grows with what is stored."""

import numpy as np

from ..core.experience import Column, allocate

_GROWTH = 1.125


class Slab:
    """Keep no view of a column: growing may move it."""

    def __init__(self, columns: dict[str, Column], limit: int = 2**31 - 1) -> None:
        self.columns = allocate(columns, 0)
        self.size = 0
        self._limit = limit
        self._free = np.zeros(0, np.int64)
        self._free_count = 0

    @property
    def used(self) -> int:
        return self.size - self._free_count

    def acquire(self, count: int) -> np.ndarray:
        if count > self._free_count:
            self._grow(max(self.used + count, min(int(self.size * _GROWTH), self._limit)))
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def release(self, slots: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots
        self._free_count += len(slots)

    def _grow(self, size: int) -> None:
        # In place: realloc remaps a large array's pages, where a copy would double the memory.
        for column in (*self.columns.values(), self._free):
            column.resize((size, *column.shape[1:]), refcheck=False)
        self.release(np.arange(size - 1, self.size - 1, -1))
        self.size = size
