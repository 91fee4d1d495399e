"""Blocks of rows, each stored once and kept for as long as anything points into it."""

import numpy as np

from ..core.experience import Arrays, Chunk, Column, Layout
from .slab import Slab

GONE = -1
_USERS = "#users"


class Streams:
    """The newest blocks of each of an actor's environments, into which its next records point."""

    def __init__(self, envs: int, depth: int) -> None:
        self.recent = np.full((envs, depth), GONE, np.int64)
        self.next_number = np.zeros(envs, np.int64)


class BlockStore:
    def __init__(self, layout: Layout) -> None:
        length = layout.block_length
        # The most blocks that one record can touch.
        self.depth = -(-(layout.max_before + layout.max_after) // length) + 1
        self._layout = layout
        rows = {
            name: Column((length, *shape), dtype) for name, (shape, dtype) in layout.rows.items()
        }
        self._slab = Slab(rows | {_USERS: Column((), "int64")})

    def __len__(self) -> int:
        return self._slab.used

    def append(self, streams: Streams, chunk: Chunk) -> np.ndarray:
        """Stores the blocks. Returns `[block, depth]` slots: each after its predecessors."""
        slots = self._slab.acquire(len(chunk.streams))
        for name, rows in chunk.rows.items():
            self._slab.columns[name][slots] = rows
        old = streams.recent[chunk.streams]
        follows = chunk.block_numbers == streams.next_number[chunk.streams]
        recent = np.column_stack([np.where(follows[:, None], old[:, 1:], GONE), slots])
        self.hold(recent)
        self.drop(old)
        streams.recent[chunk.streams] = recent
        streams.next_number[chunk.streams] = chunk.block_numbers + 1
        return recent

    def hold(self, slots: np.ndarray) -> None:
        np.add.at(self._slab.columns[_USERS], slots[slots != GONE], 1)

    def drop(self, slots: np.ndarray) -> None:
        slots, times = np.unique(slots[slots != GONE], return_counts=True)
        users = self._slab.columns[_USERS]
        users[slots] -= times
        self._slab.release(slots[users[slots] == 0])

    def gather(self, rows: np.ndarray) -> Arrays:
        """Rows are numbered `slot * block_length + position`."""
        return {
            name: self._slab.columns[name].reshape(-1, *column.shape).take(rows, 0)
            for name, column in self._layout.rows.items()
        }
