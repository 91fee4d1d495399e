"""The replay role: takes chunks from actors and gives batches to learners, in the set ratio."""

import copy
import dataclasses
import functools

import numpy as np

from ..configs.schema import Config
from ..core.errors import BadValueError
from ..core.experience import SPAN_FIELDS, Chunk, Layout, Source, check_array, check_columns
from ..processes.stopwatch import Stopwatch
from ..protocol import packing
from ..protocol.codec import ProtocolError
from ..protocol.messages import Batches, Done, Insert, Message, Sample
from ..protocol.sockets import Request, Server, unexpected
from .shard import Shard
from .snapshots import Snapshots


class ReplayServer:
    """Answers `Insert` and `Sample` requests for one shard, and takes its snapshots.

    A request that the limiter holds back is answered when its turn comes. At most one request
    waits for each actor, and for each of a learner's two lanes.
    """

    def __init__(
        self,
        config: Config,
        layout: Layout,
        server: Server,
        incarnation: str,
        index: int = 0,
        snapshots: Snapshots | None = None,
        timed: bool = False,
        usual: Layout | None = None,
    ) -> None:
        empty = functools.partial(Shard, config, layout, index, timed, usual)
        self.shard = snapshots.restore(empty) if snapshots else empty()
        for slot in self.shard.senders.keys() - range(config.actors.count):
            self.shard.forget(slot)  # a resumed run has fewer actors
        self.table, self.limiter = self.shard.table, self.shard.limiter
        self._config, self._layout, self._snapshots = config, layout, snapshots
        self._server, self._incarnation, self._index = server, incarnation, index
        self._watch = Stopwatch("inserting", "sampling", "priorities", "messages", "snapshots")
        # By slot, longest waiting first.
        self._inserts: dict[int, tuple[Insert, Request]] = {}
        self._samples: dict[tuple[int, int], tuple[Sample, Request]] = {}
        self._credits: dict[int, tuple[str, int]] = {}
        self._duplicates, self._restored = 0, copy.copy(self.limiter)
        part = config.learner.batch_size // config.learner.count
        self._trained_per_drawn = part / (part - config.demonstrated_items)

    def step(self, timeout: float) -> None:
        """Serves the requests that come within `timeout`, and moves a due snapshot on."""
        self._server.serve(self._handle, timeout, self._watch)
        if self._snapshots:
            self._snapshots.step(self.shard)
            self._watch.lap("snapshots")

    def save(self) -> None:
        if self._snapshots:
            self._snapshots.save(self.shard)

    def counters(self) -> dict[str, float]:
        return self._watch.counters() | {
            "collected_steps": self.limiter.collected - self._restored.collected,
            "trained_steps": self.limiter.trained + self.limiter.extra - self._restored.trained,
            "extra_steps": self.limiter.extra,
            "stored_steps": self.table.steps,
            "stored_bytes": self.table.bytes,
            "sample_age": self.table.sample_age(),
            "duplicate_chunks": self._duplicates,
            "dropped_records": self.table.dropped_records,
            "late_priorities": self.table.late_priorities,
            "refused_requests": self._server.refused,
            "snapshots": self._snapshots.written if self._snapshots else 0,
        }

    def _handle(self, message: Message, request: Request) -> Message | None:
        self._watch.lap("messages")
        if isinstance(message, Insert):
            return self._handle_insert(message, request)
        if isinstance(message, Sample):
            return self._handle_sample(message, request)
        raise unexpected(message, "replay")

    def _handle_insert(self, insert: Insert, request: Request) -> Message | None:
        """Checks a chunk, and queues it unless it is stored already."""
        actors = self._config.actors
        check_slot(insert.slot, actors.count)
        check_chunk(insert.chunk, self._layout, actors.envs, f"actor {insert.slot}")
        self._watch.lap("inserting")
        if insert.number <= self.shard.sender(insert.slot, insert.incarnation).stored:
            self._duplicates += 1
            return Done()
        self._inserts[insert.slot] = insert, request
        self._serve_waiting()
        return None

    def _handle_sample(self, sample: Sample, request: Request) -> Message | None:
        """Applies the priorities that came with a request, and then serves or queues it."""
        learner = self._config.learner
        if sample.slot >= learner.count:
            raise ProtocolError(f"learner {sample.slot} is past learner.count ({learner.count})")
        if sample.batches * sample.batch_size > learner.prefetch * learner.batch_size:
            raise ProtocolError("oversized request: above learner.prefetch × learner.batch_size")
        if new := sample.priorities:
            check_new_priorities(new.keys, new.values)
            if new.incarnation == self._incarnation:
                self.table.reprioritize(new.keys, new.values)
            else:
                self.table.late_priorities += len(new.keys)
            self._watch.lap("priorities")
        if sample.credit:  # one of several shards, so the learner keeps the ratio
            # Totals, so a resent request counts once. A learner's first total is only its start.
            name, total = sample.credit
            known, counted = self._credits.get(sample.slot, ("", 0))
            counted = counted if known == name else total
            self._count_trained(max(0, total - counted))
            self._credits[sample.slot] = name, max(total, counted)
            self._serve_waiting()
            return self._draw(sample)
        self._samples[sample.slot, sample.lane] = sample, request
        self._serve_waiting()
        return None

    def _serve_waiting(self) -> None:
        """Serves the waiting requests that the limiter now allows."""
        while True:
            if self._samples and self.limiter.may_sample:
                sample, request = self._samples.pop(next(iter(self._samples)))
                reply = self._draw(sample)
                if reply.stacked:
                    self._count_trained(reply.stacked.count_trained(self._layout.trained_steps))
                self._server.reply(request, reply)
                self._watch.lap("messages")
            elif self._inserts and self.limiter.may_insert:
                insert, request = self._inserts.pop(next(iter(self._inserts)))
                sender = self.shard.senders[insert.slot]
                self.limiter.count_collected(self.table.insert(sender.streams, insert.chunk))
                sender.stored = insert.number
                self._server.reply(request, Done())
                self._watch.lap("inserting")
            else:
                return

    def _count_trained(self, drawn: int) -> None:
        """Counts steps drawn from replay, and the demonstrations that fill up their batches."""
        self.limiter.count_trained(round(drawn * self._trained_per_drawn))

    def _draw(self, sample: Sample) -> Batches:
        """Samples a request's batches, if there are items, and adds the balance and the mass."""
        stacked = None
        if sample.batch_size and len(self.table):
            totals = self.limiter.collected, self.limiter.extra
            source = Source(self._index, self._incarnation, sample.batch_size, *totals)
            stacked = self.table.sample(sample.batches, sample.batch_size)
            stacked = dataclasses.replace(stacked, sources=(source,))
        self._watch.lap("sampling")
        return Batches(
            collected_steps=self.limiter.collected,
            owed_steps=self.limiter.owed,
            spare_steps=int(self.limiter.spare),
            mass=self.table.mass,
            stacked=stacked,
        )


def check_slot(slot: int, actors: int) -> None:
    if slot >= actors:
        raise ProtocolError(f"actor slot {slot} is past actors.count ({actors})")


def check_chunk(chunk: Chunk, layout: Layout, envs: int, source: str) -> None:
    """Raises ProtocolError unless the table can trust the chunk."""
    blocks, records = chunk.streams.size, chunk.record_count
    try:
        check_array("streams", chunk.streams, (blocks,), "int64")
        check_array("block_numbers", chunk.block_numbers, (blocks,), "int64")
        check_array("spans", chunk.spans, (SPAN_FIELDS, records), "int64")
        if chunk.priorities is not None:
            _check_priorities(chunk.priorities, records)
        check_columns(chunk.rows, layout.plain_rows, blocks, layout.block_length)
        _check_packed(chunk, layout)
        check_columns(chunk.records, layout.records, records)
        check_range("streams", chunk.streams, 0, envs - 1)
        if len(np.unique(chunk.streams)) != blocks:
            raise BadValueError("streams holds one environment twice")
        if records > blocks * (layout.block_length + layout.max_after):
            raise BadValueError(f"{records} records cannot end in {blocks} blocks")
        block, anchor, before, after, new_steps = chunk.spans
        check_range("a record's block", block, 0, blocks - 1)
        check_range("a record's rows before", before, 0, layout.max_before)
        check_range("a record's rows after", after, 1, layout.max_after)
        check_range("a record's last row", anchor + after, 0, layout.block_length - 1)
        check_range("a record's new steps", new_steps, 1, layout.trained_steps)
    except BadValueError as error:
        raise ProtocolError(f"chunk from {source}: {error}") from None


def check_new_priorities(keys: np.ndarray, priorities: np.ndarray) -> None:
    try:
        check_array("keys", keys, (keys.size,), "int64")
        _check_priorities(priorities, keys.size)
    except BadValueError as error:
        raise ProtocolError(f"priorities from the learner: {error}") from None


def _check_packed(chunk: Chunk, layout: Layout) -> None:
    if tuple(chunk.packed) != layout.packed:
        raise BadValueError(f"packed columns are {list(chunk.packed)!s:.200}, not {layout.packed}")
    for name, packed in chunk.packed.items():
        check_array(name, packed.data, (packed.data.size,), "uint8")
        check_array(f"sizes of {name}", packed.sizes, chunk.streams.shape, "int64")
    packing.check_columns(chunk.packed, layout)
    if packing.checksum(chunk.packed.values()) != chunk.checksum:
        raise BadValueError("the checksum of its images or items is wrong")


def _check_priorities(priorities: np.ndarray, count: int) -> None:
    check_array("priority", priorities, (count,), "float32")
    if (priorities < 0).any():
        raise BadValueError("priority is negative")


def check_range(name: str, values: np.ndarray, low: int, high: int) -> None:
    if values.size and (values.min() < low or values.max() > high):
        raise BadValueError(f"{name} is outside {low} to {high}")
