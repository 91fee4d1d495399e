"""Blocks of rows, each stored once and kept for as long as anything points into it."""

import itertools

import numpy as np

from ..core.experience import Arrays, Chunk, Column, Layout, Packed, allocate, count_bytes
from ..protocol import packing

GROWTH = 1.0625  # of a slab that is full
GONE = -1
SERIAL = "#serial"  # blocks are numbered in the order of their arrival
BLOB_OVERHEAD = 56  # of a `bytes` object, with its allocator's
_REFERENCES = "#users"
_PACKED_BYTES = "#packed"
_SIZES = "#sizes/"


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

    def __len__(self) -> int:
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
        return max(len(self) + count, min(int(self.size * GROWTH), self._limit))

    def _grow(self, size: int) -> None:
        # In place: realloc remaps a large array's pages, where a copy would double the memory.
        for column in (*self.columns.values(), self._free):
            column.resize((size, *column.shape[1:]), refcheck=False)
        self.release(np.arange(size - 1, self.size - 1, -1))
        self.size = size


def block_columns(layout: Layout) -> dict[str, Column]:
    """The slab columns that hold one block: its rows, reference count and serial number.

    Packed blocks differ in size, so their slots hold `bytes` objects.
    """
    length = layout.block_length
    rows = {name: Column((length, *c.shape), c.dtype) for name, c in layout.plain_rows.items()}
    counts = (_REFERENCES, SERIAL, _PACKED_BYTES) if layout.packed else (_REFERENCES, SERIAL)
    blobs = dict.fromkeys(layout.packed, Column((), "object"))
    return rows | blobs | dict.fromkeys(counts, Column((), "int64"))


class Streams:
    """The newest blocks of each of an actor's environments, into which its next records point.

    `recent` is `[env, depth]` slots, oldest first, and `next_number` is the block number that each
    `[env]` should send next.
    """

    def __init__(self, envs: int, depth: int) -> None:
        self.recent = np.full((envs, depth), GONE, np.int64)
        self.next_number = np.zeros(envs, np.int64)


class BlockStore(Slab):
    """A slab of reference-counted blocks of rows."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(block_columns(layout))
        self._layout, self._plain = layout, layout.plain_rows
        self.packed_bytes = self.added = 0

    def append(self, streams: Streams, chunk: Chunk) -> np.ndarray:
        """Stores a chunk's blocks, and moves its actor's `streams` on.

        Returns `[block, depth]` slots: each new block last, after its predecessors in its stream. A
        predecessor that was never stored is GONE.
        """
        slots = self.acquire(len(chunk.streams))
        for name, rows in chunk.rows.items():
            self.columns[name][slots] = rows
        for name, packed in chunk.packed.items():
            self._store_packed(name, slots, packing.split(packed))
        self.columns[SERIAL][slots] = self.added + np.arange(len(slots))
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
        """Adds a reference to each slot, as often as it occurs. GONE is skipped."""
        np.add.at(self.columns[_REFERENCES], slots[slots != GONE], 1)

    def drop(self, slots: np.ndarray) -> None:
        """Undoes `hold`, and frees the blocks to which nothing refers any more."""
        slots, times = np.unique(slots[slots != GONE], return_counts=True)
        references = self.columns[_REFERENCES]
        references[slots] -= times
        unused = slots[references[slots] == 0]
        self.release(unused)
        if self._layout.packed:
            self.packed_bytes -= int(self.columns[_PACKED_BYTES][unused].sum())
            for name in (_PACKED_BYTES, *self._layout.packed):
                self.columns[name][unused] = 0

    def gather(self, rows: np.ndarray) -> Arrays:
        """Copies rows of the uncompressed columns, numbered `slot * block_length + position`."""
        return {
            name: self.columns[name].reshape(-1, *column.shape).take(rows, 0)
            for name, column in self._plain.items()
        }

    def gather_packed(self, slots: np.ndarray, needed: np.ndarray) -> dict[str, Packed]:
        """Joins the compressed blocks of the `[..., depth]` slots that are `needed`.

        The result has one size for each item, which covers all of that item's blocks.
        """
        gathered = {}
        for name in self._layout.packed:
            blocks = packing.join(self.columns[name][slots[needed]].tolist())
            sizes = np.zeros(slots.shape, np.int64)
            sizes[needed] = blocks.sizes
            gathered[name] = Packed(blocks.data, sizes.sum(-1))
        return gathered

    def _store_packed(self, name: str, slots: np.ndarray, blobs: list[bytes]) -> None:
        sizes = np.fromiter(map(len, blobs), np.int64) + BLOB_OVERHEAD
        self.columns[name][slots] = np.fromiter(blobs, object)
        self.columns[_PACKED_BYTES][slots] += sizes
        self.packed_bytes += int(sizes.sum())

    # Slots mean nothing outside this process, so snapshots speak of serial numbers.

    def serials(self) -> np.ndarray:
        """The serial numbers of all stored blocks, in ascending order."""
        return np.sort(self.columns[SERIAL][self.columns[_REFERENCES] > 0])

    def serials_of(self, slots: np.ndarray) -> np.ndarray:
        """The serial numbers of the blocks in these slots. GONE stays GONE."""
        serials = np.full(slots.shape, GONE, np.int64)
        serials[slots != GONE] = self.columns[SERIAL][slots[slots != GONE]]
        return serials

    def export(self, serials: np.ndarray, max_bytes: int) -> Arrays:
        """Copies the first of these blocks for a snapshot: as many as fit, and at least one."""
        columns = self.columns
        serials = serials[: max(1, max_bytes // self.slot_bytes)]
        slots = np.flatnonzero(np.isin(columns[SERIAL], serials) & (columns[_REFERENCES] > 0))
        slots = slots[np.argsort(columns[SERIAL][slots])]
        if self._layout.packed:
            sizes = columns[_PACKED_BYTES][slots] + self.slot_bytes
            slots = slots[: max(1, int((sizes.cumsum() <= max_bytes).sum()))]
        exported = {name: columns[name][slots] for name in (SERIAL, *self._plain)}
        for name in self._layout.packed:
            packed = packing.join(columns[name][slots].tolist())
            exported |= {name: packed.data, _SIZES + name: packed.sizes}
        return exported

    def reserve(self, live: np.ndarray, added: int) -> None:
        """Starts restoring an empty store: the i-th of the `live` serial numbers gets slot i."""
        slots = self.acquire(len(live))
        self.columns[SERIAL][slots] = live
        self.added = added

    def reserved_slots(self, serials: np.ndarray) -> np.ndarray:
        """The slots that `reserve` gave to these serial numbers. GONE stays GONE."""
        return np.where(serials == GONE, GONE, np.searchsorted(self.columns[SERIAL], serials))

    def restore(self, exported: Arrays) -> None:
        """Fills reserved slots from what `export` gave, skipping blocks that have none."""
        wanted = np.isin(exported[SERIAL], self.columns[SERIAL])
        slots = self.reserved_slots(exported[SERIAL][wanted])
        for name in self._plain:
            self.columns[name][slots] = exported[name][wanted]
        for name in self._layout.packed:
            sizes = exported.get(_SIZES + name)  # format 1 kept images as they were
            data = exported[name]
            packed = packing.pack(data) if sizes is None else Packed(data, sizes)
            blobs = itertools.compress(packing.split(packed), wanted.tolist())
            self._store_packed(name, slots, list(blobs))
