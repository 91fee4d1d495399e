"""Proportional prioritized replay (Schaul et al. 2016) over records that point into blocks."""

import math

import numpy as np

from ..core.experience import Arrays, Batch, Chunk, Layout
from .blocks import BLOB_OVERHEAD, GONE, BlockStore, Slab, Streams, slot_bytes
from .footprint import INDEX_BYTES, record_columns
from .tree import SumTree

MIN_PRIORITY = 1e-6  # so that an item with no error can still be drawn

_AGES_TRIED = 2048

# A key is its slot and how often that slot has been emptied, so it never names a later item.
_SLOT_BITS = 32
_SLOT_MASK = 2**_SLOT_BITS - 1


class Table:
    """Holds the newest records, within `capacity` steps and `max_bytes`. Trusts its chunks.

    `reserve` bytes are kept from the slabs, which never shrink, for what no eviction can free.
    """

    def __init__(
        self,
        layout: Layout,
        capacity: int,
        alpha: float,
        beta: float,
        rng: np.random.Generator,
        max_bytes: float = math.inf,
        reserve: int = 0,
    ) -> None:
        self.blocks, columns = BlockStore(layout), record_columns(layout)
        self.added = self.evicted = self.steps = self.dropped_records = self.late_priorities = 0
        self._top_priority = 1.0  # of the learner's latest, for items that come without any
        self._layout, self._depth = layout, layout.depth
        self._offsets = np.array(layout.offsets)[:, None]
        self._capacity, self.alpha, self._beta, self._rng = capacity, alpha, beta, rng
        self._max_bytes, self._reserve = max_bytes, reserve
        # For as many records as it can ever hold. Each has at least one step.
        self._room = max(1, int(min(capacity, max_bytes / (slot_bytes(columns) + INDEX_BYTES))))
        self._tree = SumTree(self._room)
        self._queue = np.zeros(self._room, np.int32)  # a ring of slots, oldest first
        self._slab = Slab(columns, limit=self._room)

    def __len__(self) -> int:
        return self.added - self.evicted

    @property
    def mass(self) -> float:
        """The sum of priority^α."""
        return self._tree.total

    @property
    def bytes(self) -> int:
        """All that it has allocated."""
        return self._slab_bytes(0, 0) + self.blocks.packed_bytes

    def insert(self, streams: Streams, chunk: Chunk) -> int:
        """Returns the environment steps that arrived whole."""
        length, depth = self._layout.block_length, self._depth
        block, anchor, before, after, new_steps = chunk.spans
        if self._max_bytes < math.inf:
            self._make_room(chunk)
        recent = self.blocks.append(streams, chunk)
        # From here on, an anchor counts from the oldest of its record's `depth` blocks.
        anchor = anchor + (depth - 1) * length
        oldest = (anchor - before) // length
        blocks = recent[block[:, None], np.maximum(np.arange(depth), oldest[:, None])]
        whole = np.flatnonzero((blocks != GONE).all(1))
        self.dropped_records += len(blocks) - len(whole)

        # A chunk that is larger than the table evicts its own first records.
        steps = new_steps[whole]
        fits = steps[::-1].cumsum()[::-1] <= self._capacity
        self._evict(self.steps + int(steps.sum()) - self._capacity)
        kept = whole[fits]

        slots = self._slab.acquire(len(kept))
        spans = {"#anchor": anchor, "#before": before, "#after": after, "#steps": new_steps}
        for name, column in (chunk.records | spans | {"#blocks": blocks}).items():
            self._slab.columns[name][slots] = column[kept]
        self.blocks.hold(blocks[kept])
        given = chunk.priorities
        first = np.full(len(kept), self._top_priority) if given is None else given[kept]
        self._set_priorities(slots, first)
        self._queue[(self.added + np.arange(len(slots))) % self._room] = slots
        self.added += len(slots)
        self.steps += int(steps[fits].sum())
        return int(steps.sum())

    def sample(self, batches: int, batch_size: int) -> Batch:
        """Batches stacked on a leading axis. Each draws once from each equal share of the total."""
        shares = (np.arange(batch_size) + self._rng.random((batches, batch_size))) / batch_size
        slots = self._tree.find(shares.ravel() * self._tree.total).reshape(shares.shape)
        mass = self._tree.get(slots)
        # (N·P(i))^-β over its largest value in the batch, in which N and the total cancel.
        least = mass.min(1)
        weights = (least[:, None] / mass) ** self._beta
        return self._gather(slots, weights, least**-self._beta)

    def _gather(self, slots: np.ndarray, weights: np.ndarray, weight_scale: np.ndarray) -> Batch:
        """The items in `[batches, batch]` slots, however those were chosen."""
        columns, length = self._slab.columns, self._layout.block_length
        before, after = columns["#before"][slots], columns["#after"][slots]
        anchor = columns["#anchor"][slots]
        offsets = np.minimum(np.maximum(self._offsets, -before[:, None]), after[:, None])
        block, position = np.divmod(anchor[:, None] + offsets, length)
        places = slots[:, None] * self._depth + block
        rows = columns["#blocks"].take(places).astype(np.int64) * length + position
        packed, anchors = {}, None
        if self._layout.packed:
            oldest = (anchor - before) // length
            needed = np.arange(self._depth) >= oldest[..., None]
            packed = self.blocks.gather_packed(columns["#blocks"].take(slots, 0), needed)
            anchors = anchor - oldest * length
        return Batch(
            keys=columns["#emptied"][slots].astype(np.int64) << _SLOT_BITS | slots,
            weights=weights.astype(np.float32),
            before=before,
            after=after,
            rows=self.blocks.gather(rows),
            records={name: columns[name].take(slots, 0) for name in self._layout.records},
            weight_scale=weight_scale,
            packed=packed,
            anchors=anchors,
        )

    def reprioritize(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Priorities for items that have been evicted are dropped and counted."""
        slots = keys & _SLOT_MASK
        live = np.flatnonzero(slots < self._slab.size)
        live = live[self._slab.columns["#emptied"][slots[live]] == keys[live] >> _SLOT_BITS]
        live = live[self._tree.get(slots[live]) > 0]
        self.late_priorities += len(keys) - len(live)
        self._set_priorities(slots[live], priorities[live])
        if len(priorities):
            self._top_priority = float(priorities.max())

    def sample_age(self) -> float:
        """Steps that have arrived since a drawn item did, on average. Any thread may ask."""
        added, count = self.added, len(self)
        ages = np.linspace(0, count - 1, min(max(count, 0), _AGES_TRIED)).astype(np.int64)
        masses = self._tree.get(self._queue[(added - 1 - ages) % self._room])
        return float(masses @ ages / masses.sum() * self.steps / count) if masses.any() else 0.0

    def masses(self) -> np.ndarray:
        """Each record's priority^α, oldest first."""
        return self._tree.get(self._slots(self.evicted, len(self)))

    def export(self, first: int, max_bytes: int) -> Arrays:
        """Copies of records from the `first` that was added: as many as fit, and at least one."""
        slots = self._slots(first, max(1, max_bytes // self._slab.slot_bytes))
        columns = {name: column[slots] for name, column in self._slab.columns.items()}
        del columns["#emptied"]  # keys do not outlive their process
        return columns | {"#blocks": self.blocks.serials_of(columns["#blocks"])}

    def reserve(self, evicted: int, masses: np.ndarray, alpha: float | None) -> None:
        """Starts restoring an empty table, from the `masses` of one with this `alpha`, if known."""
        self.evicted, self.added = evicted, evicted + len(masses)
        slots = self._slab.acquire(len(masses))
        self._queue[np.arange(self.evicted, self.added) % self._room] = slots
        self._tree.set(slots, masses ** (self.alpha / alpha) if alpha else masses)

    def restore(self, first: int, exported: Arrays) -> None:
        gone = max(0, self.evicted - first)
        columns = {name: column[gone:] for name, column in exported.items()}
        columns["#blocks"] = self.blocks.reserved_slots(columns["#blocks"])
        slots = self._slots(first + gone, len(columns["#steps"]))
        for name, column in columns.items():
            self._slab.columns[name][slots] = column
        self.blocks.hold(columns["#blocks"])
        self.steps += int(columns["#steps"].sum())

    def _slots(self, first: int, at_most: int) -> np.ndarray:
        return self._queue[np.arange(first, min(first + at_most, self.added)) % self._room]

    def _set_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self._tree.set(slots, np.maximum(priorities, MIN_PRIORITY, dtype=np.float64) ** self.alpha)

    def _slab_bytes(self, blocks: int, records: int) -> int:
        slabs = self.blocks.bytes_with(blocks) + self._slab.bytes_with(records)
        return slabs + INDEX_BYTES * self._room

    def _make_room(self, chunk: Chunk) -> None:
        """Beforehand, so that the limit holds at every moment."""
        blocks, records = len(chunk.streams), chunk.record_count
        arriving = sum(one.data.size + blocks * BLOB_OVERHEAD for one in chunk.packed.values())
        while len(self):
            slabs = self._slab_bytes(blocks, records)
            may_grow = slabs <= max(self._max_bytes - self._reserve, self._slab_bytes(0, 0))
            if may_grow and slabs + self.blocks.packed_bytes + arriving <= self._max_bytes:
                return
            self._evict(max(blocks * self._layout.block_length // 2, self.steps // 1024, 1))

    def _evict(self, steps: int) -> None:
        """Removes the fewest of the oldest records that free this many steps."""
        if steps <= 0 or not len(self):
            return
        columns = self._slab.columns
        oldest = self._slots(self.evicted, steps)
        freed = columns["#steps"][oldest].cumsum()
        slots = oldest[: np.searchsorted(freed, steps) + 1]
        self._tree.set(slots, 0.0)
        self.blocks.drop(columns["#blocks"][slots])
        columns["#emptied"][slots] += 1
        self._slab.release(slots)
        self.evicted += len(slots)
        self.steps -= int(freed[len(slots) - 1])
