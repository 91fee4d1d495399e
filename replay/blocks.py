"""Blocks of rows, each stored once and kept for as long as anything points into it."""

import numpy as np

from ..core.experience import Arrays, Chunk, Column, Layout, count_bytes
from .slab import Slab

GONE = -1
SERIAL = "#serial"  # blocks are numbered in the order of their arrival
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
        self._slab = Slab(rows | dict.fromkeys((_USERS, SERIAL), Column((), "int64")))
        self._block_bytes = count_bytes(rows)
        self.added = 0

    def __len__(self) -> int:
        return self._slab.used

    def append(self, streams: Streams, chunk: Chunk) -> np.ndarray:
        """Stores the blocks. Returns `[block, depth]` slots: each after its predecessors."""
        slots = self._slab.acquire(len(chunk.streams))
        for name, rows in chunk.rows.items():
            self._slab.columns[name][slots] = rows
        self._slab.columns[SERIAL][slots] = self.added + np.arange(len(slots))
        self.added += len(slots)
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

    # Slots mean nothing outside this process, so snapshots speak of serial numbers.

    def serials(self) -> np.ndarray:
        """Of every stored block, in order."""
        return np.sort(self._slab.columns[SERIAL][self._slab.columns[_USERS] > 0])

    def serials_of(self, slots: np.ndarray) -> np.ndarray:
        serials = np.full(slots.shape, GONE, np.int64)
        serials[slots != GONE] = self._slab.columns[SERIAL][slots[slots != GONE]]
        return serials

    def export(self, serials: np.ndarray, max_bytes: int) -> Arrays:
        """Copies of the first of these blocks: as many as fit, and at least one."""
        columns = self._slab.columns
        serials = serials[: max(1, max_bytes // self._block_bytes)]
        slots = np.flatnonzero(np.isin(columns[SERIAL], serials) & (columns[_USERS] > 0))
        slots = slots[np.argsort(columns[SERIAL][slots])]
        return {name: columns[name][slots] for name in (SERIAL, *self._layout.rows)}

    def reserve(self, live: np.ndarray, added: int) -> None:
        """Starts restoring an empty store: the i-th of the `live` serial numbers gets slot i."""
        slots = self._slab.acquire(len(live))
        self._slab.columns[SERIAL][slots] = live
        self.added = added

    def reserved_slots(self, live: np.ndarray, serials: np.ndarray) -> np.ndarray:
        return np.where(serials == GONE, GONE, np.searchsorted(live, serials))

    def restore(self, live: np.ndarray, exported: Arrays) -> None:
        wanted = np.isin(exported[SERIAL], live)
        slots = self.reserved_slots(live, exported[SERIAL][wanted])
        for name in self._layout.rows:
            self._slab.columns[name][slots] = exported[name][wanted]
