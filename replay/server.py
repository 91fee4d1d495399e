"""The replay role: takes chunks from actors and gives batches to the learner, in the set ratio."""

from collections import deque

import numpy as np

from ..configs.schema import Config
from ..core import seeds
from ..core.experience import Layout
from ..protocol.codec import ProtocolError
from ..protocol.messages import Batches, Done, Insert, Message, Sample, Wait
from ..protocol.sockets import Request, Server, unexpected
from .blocks import Streams
from .checks import check_chunk, check_new_priorities
from .limiter import RateLimiter
from .table import Table


class _Sender:
    """The actor that holds a slot."""

    def __init__(self, incarnation: str, streams: Streams, predecessors: deque[str]) -> None:
        self.incarnation = incarnation
        self.streams = streams
        self.predecessors = predecessors
        self.stored = -1  # the number of its newest stored chunk


class ReplayServer:
    """A request that the limiter holds back is told to wait, and is answered when its turn comes.

    At most one request waits for each actor slot and one for the learner.
    """

    def __init__(self, config: Config, layout: Layout, server: Server, incarnation: str) -> None:
        replay, learner = config.replay, config.learner
        rng = seeds.generator(config.seed, "replay")
        self.table = Table(layout, replay.capacity, replay.alpha, replay.beta, rng)
        # Room for a chunk or a request, so that both sides can work at once.
        slack = max(
            (replay.ratio or 0) * config.actors.envs * layout.block_length,
            learner.prefetch * learner.batch_size * layout.trained_steps,
        )
        self.limiter = RateLimiter(replay.ratio, replay.warmup, slack)
        self._config, self._layout = config, layout
        self._server, self._incarnation = server, incarnation
        self._senders: dict[int, _Sender] = {}
        self._inserts: dict[int, tuple[Insert, Request]] = {}  # by slot, longest waiting first
        self._sample: tuple[Sample, Request] | None = None
        self._duplicates = 0

    def step(self, timeout: float) -> None:
        self._server.serve(self._handle, timeout)

    def counters(self) -> dict[str, float]:
        return {
            "collected_steps": self.limiter.collected,
            "trained_steps": self.limiter.trained,
            "stored_steps": self.table.steps,
            "duplicate_chunks": self._duplicates,
            "dropped_records": self.table.dropped_records,
            "late_priorities": self.table.late_priorities,
            "refused_requests": self._server.refused,
        }

    def _handle(self, message: Message, request: Request) -> Message | None:
        if isinstance(message, Insert):
            return self._handle_insert(message, request)
        if isinstance(message, Sample):
            return self._handle_sample(message, request)
        raise unexpected(message, "replay")

    def _handle_insert(self, insert: Insert, request: Request) -> Message | None:
        actors = self._config.actors
        if insert.slot >= actors.count:
            raise ProtocolError(f"actor slot {insert.slot} is past actors.count ({actors.count})")
        check_chunk(insert.chunk, self._layout, actors.envs, f"actor {insert.slot}")
        if insert.number <= self._sender(insert).stored:
            self._duplicates += 1
            return Done()
        self._inserts[insert.slot] = insert, request
        self._advance()
        return Wait(reason="the learner is behind") if insert.slot in self._inserts else None

    def _handle_sample(self, sample: Sample, request: Request) -> Message | None:
        learner = self._config.learner
        if sample.batches * sample.batch_size > learner.prefetch * learner.batch_size:
            raise ProtocolError("oversized request: above learner.prefetch × learner.batch_size")
        if new := sample.priorities:
            check_new_priorities(new.keys, new.values)
            if new.incarnation == self._incarnation:
                self.table.reprioritize(new.keys, new.values)
            else:
                self.table.late_priorities += len(new.keys)
        self._sample = sample, request
        self._advance()
        reason = "the actors are behind" if self.limiter.warm else "replay is warming up"
        return Wait(reason=reason) if self._sample else None

    def _sender(self, insert: Insert) -> _Sender:
        sender = self._senders.get(insert.slot)
        if sender and sender.incarnation == insert.incarnation:
            return sender
        predecessors = sender.predecessors if sender else deque(maxlen=16)
        if insert.incarnation in predecessors:
            raise ProtocolError(f"actor slot {insert.slot} has gone to a newer process")
        if sender:
            predecessors.append(sender.incarnation)
            self.table.blocks.drop(sender.streams.recent)
        streams = Streams(self._config.actors.envs, self.table.blocks.depth)
        self._senders[insert.slot] = _Sender(insert.incarnation, streams, predecessors)
        return self._senders[insert.slot]

    def _advance(self) -> None:
        """Serves the waiting requests that the limiter now allows."""
        while True:
            if self._sample and self.limiter.may_sample:
                (sample, request), self._sample = self._sample, None
                self._server.reply(request, self._draw(sample))
            elif self._inserts and self.limiter.may_insert:
                insert, request = self._inserts.pop(next(iter(self._inserts)))
                sender = self._senders[insert.slot]
                self.limiter.collected += self.table.insert(sender.streams, insert.chunk)
                sender.stored = insert.number
                self._server.reply(request, Done())
            else:
                return

    def _draw(self, sample: Sample) -> Batches:
        stacked = self.table.sample(sample.batches, sample.batch_size)
        self.limiter.trained += int(np.minimum(stacked.after, self._layout.trained_steps).sum())
        return Batches(
            incarnation=self._incarnation, env_steps=self.limiter.collected, stacked=stacked
        )
