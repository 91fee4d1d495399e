"""The replay role: takes chunks from actors and gives batches to learners, in the set ratio."""

import dataclasses

from ..configs.schema import Config
from ..core.experience import Layout, Source
from ..processes.stopwatch import WAITING, Stopwatch
from ..protocol.codec import ProtocolError
from ..protocol.messages import Batches, Done, Insert, Message, Sample, Wait
from ..protocol.sockets import Request, Server, unexpected
from .checks import check_chunk, check_new_priorities
from .shard import Shard
from .snapshots import Snapshots


class ReplayServer:
    """Answers `Insert` and `Sample` requests for one shard, and takes its snapshots.

    A request that the limiter holds back is told to wait, and is answered when its turn comes. At
    most one request waits for each actor, and for each of a learner's two lanes.
    """

    def __init__(
        self,
        config: Config,
        layout: Layout,
        server: Server,
        incarnation: str,
        index: int = 0,
        snapshots: Snapshots | None = None,
    ) -> None:
        def empty() -> Shard:
            return Shard(config, layout, index)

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
        self._collected = self._trained = self._duplicates = 0
        part = config.learner.batch_size // config.learner.count
        self._trained_per_drawn = part / (part - config.demonstrated_items)

    def step(self, timeout: float) -> None:
        """Serves the requests that come within `timeout`, and moves a due snapshot on."""
        asked = self._server.wait(timeout)
        self._watch.lap(WAITING)
        if asked:
            self._server.serve(self._handle, 0)
            self._watch.lap("messages")
        if self._snapshots:
            self._snapshots.step(self.shard)
            self._watch.lap("snapshots")

    def save(self) -> None:
        if self._snapshots:
            self._snapshots.save(self.shard)

    def counters(self) -> dict[str, float]:
        return self._watch.counters() | {
            "collected_steps": self._collected,
            "trained_steps": self._trained,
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
        """Checks a chunk and queues it. Returns None if it was stored and answered at once."""
        actors = self._config.actors
        if insert.slot >= actors.count:
            raise ProtocolError(f"actor slot {insert.slot} is past actors.count ({actors.count})")
        check_chunk(insert.chunk, self._layout, actors.envs, f"actor {insert.slot}")
        self._watch.lap("inserting")
        if insert.number <= self.shard.sender(insert.slot, insert.incarnation).stored:
            self._duplicates += 1
            return Done()
        self._inserts[insert.slot] = insert, request
        self._serve_waiting()
        return Wait(reason="the learner is behind") if insert.slot in self._inserts else None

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
        lane = sample.slot, sample.lane
        self._samples[lane] = sample, request
        self._serve_waiting()
        reason = "the actors are behind" if self.limiter.warm else "replay is warming up"
        return Wait(reason=reason) if lane in self._samples else None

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
                steps = self.table.insert(sender.streams, insert.chunk)
                self.limiter.collected += steps
                self._collected += steps
                sender.stored = insert.number
                self._server.reply(request, Done())
                self._watch.lap("inserting")
            else:
                return

    def _count_trained(self, drawn: int) -> None:
        """Counts steps drawn from replay, and the demonstrations that fill up their batches."""
        steps = round(drawn * self._trained_per_drawn)
        self.limiter.trained += steps
        self._trained += steps

    def _draw(self, sample: Sample) -> Batches:
        """Samples a request's batches, if there are items, and adds the balance and the mass."""
        stacked = None
        if sample.batch_size and len(self.table):
            source = Source(self._index, self._incarnation, sample.batch_size)
            stacked = self.table.sample(sample.batches, sample.batch_size)
            stacked = dataclasses.replace(stacked, sources=(source,))
        self._watch.lap("sampling")
        return Batches(
            collected_steps=self.limiter.collected,
            owed_steps=self.limiter.owed,
            mass=self.table.mass,
            stacked=stacked,
        )
