"""Columns with reusable slots, whose memory grows with what is stored."""

import numpy as np

from ..core.experience import Column, allocate, count_bytes

GROWTH = 1.0625


def slot_bytes(columns: dict[str, Column]) -> int:
    """The memory that one slot of a `Slab` with these columns takes."""
    return count_bytes(columns) + 8  # with its place in the list of free slots


class Slab:
    """Growable `[slot, ...]` arrays, with a list of the slots that are free.

    Keep no view of a column: growing may move it.
    """

    def __init__(self, columns: dict[str, Column], limit: int = 2**31 - 1) -> None:
        self.columns = allocate(columns, 0)
        self.size = 0
        self.slot_bytes = slot_bytes(columns)
        self._limit = limit
        self._free = np.zeros(0, np.int64)
        self._free_count = 0

    @property
    def used(self) -> int:
        return self.size - self._free_count

    def bytes_with(self, count: int) -> int:
        """The bytes that will be allocated once this many more slots are in use."""
        return self._size_with(count) * self.slot_bytes

    def acquire(self, count: int) -> np.ndarray:
        """Takes `count` free slots, growing if there are too few. They may hold old values."""
        if count > self._free_count:
            self._grow(self._size_with(count))
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def release(self, slots: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots
        self._free_count += len(slots)

    def _size_with(self, count: int) -> int:
        if count <= self._free_count:
            return self.size
        return max(self.used + count, min(int(self.size * GROWTH), self._limit))

    def _grow(self, size: int) -> None:
        # In place: realloc remaps a large array's pages, where a copy would double the memory.
        for column in (*self.columns.values(), self._free):
            column.resize((size, *column.shape[1:]), refcheck=False)
        self.release(np.arange(size - 1, self.size - 1, -1))
        self.size = size
