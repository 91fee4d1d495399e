"""The clients with which roles reach replay.

Each keeps a request under way while its role works.
"""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..core.experience import Batch, Chunk
from ..core.rollouts import RolloutChunk
from .messages import (
    MAX_SHIPMENTS,
    Batches,
    Dequeue,
    Dequeued,
    Done,
    Enqueue,
    Insert,
    Priorities,
    Sample,
)
from .sockets import Address, Client, Transport

_TWO_LANES_BATCHES = 8
_REPLY_BYTES = 2**26  # of rollouts, unless one chunk is larger
_SHARD_SECONDS = 0.001  # of waiting for one of several queues


class ReplayWriter:
    """An actor's client for sending chunks to replay, one at a time.

    Chunks are numbered, so that replay stores one that was sent twice only once.
    """

    def __init__(self, transport: Transport, address: Address, slot: int, incarnation: str) -> None:
        self._client = Client(transport, address, "replay")
        self._slot, self._incarnation = slot, incarnation
        self._sent = 0

    def offer(self, chunk: Chunk | RolloutChunk, timeout: float) -> bool:
        """Sends the chunk if replay takes the one before in time. Returns whether it was sent."""
        if not self.settled(timeout):
            return False
        fields = {"slot": self._slot, "incarnation": self._incarnation, "number": self._sent}
        kind = Enqueue if isinstance(chunk, RolloutChunk) else Insert
        self._client.send(kind.model_validate(fields | {"chunk": chunk}))
        self._sent += 1
        return True

    def settled(self, timeout: float) -> bool:
        """Whether replay has taken the last chunk, waiting up to `timeout` seconds for that."""
        return not self._client.busy or self._client.receive(Done, timeout) is not None


class QueueReader:
    """The learner's client of the queues of rollouts. It gives each chunk once.

    `chunk_bytes` is the size of one chunk, before compression.
    """

    def __init__(self, transport: Transport, shards: Sequence[Address], chunk_bytes: float) -> None:
        self._clients = [Client(transport, address, "replay") for address in shards]
        self._most = max(1, min(MAX_SHIPMENTS, int(_REPLY_BYTES / chunk_bytes)))
        self._newest: dict[int, tuple[int, str, int]] = {}  # the name of each slot's last chunk

    def receive(self, most: int, timeout: float) -> list[Enqueue]:
        """Up to `most` of each shard's oldest shipments, if any come within the timeout."""
        shipments, most = [], min(most, self._most)
        timeout = timeout if len(self._clients) == 1 else min(timeout, _SHARD_SECONDS)
        for client in self._clients:
            if not client.busy:
                client.send(Dequeue(received=[], most=most))
            if reply := client.receive(Dequeued, timeout if client is self._clients[0] else 0):
                client.send(Dequeue(received=[one.name for one in reply.shipments], most=most))
                shipments += reply.shipments
        # An actor sends a chunk again if its reply was lost.
        shipments = [one for one in shipments if self._newest.get(one.slot) != one.name]
        self._newest |= {one.slot: one.name for one in shipments}
        return shipments


class Sampler(Protocol):
    """A learner's source of batches, from one replay shard or from several."""

    def next(self, timeout: float) -> Batch | None: ...

    def reprioritize(self, batch: Batch, priorities: np.ndarray) -> None:
        """Queues new `[batch]` priorities for a batch's items.

        It may be called for any batch that `next` has given, in the order in which it gave them.
        """


class PriorityOutbox:
    """Holds new priorities until the next request to their shard carries them along."""

    def __init__(self) -> None:
        self._issuer = ""
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, issuer: str, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Queues priorities. `issuer` is the incarnation of the replay that gave out the keys."""
        if issuer != self._issuer:  # the others' keys ended with their process
            self._issuer, self._waiting = issuer, []
        self._waiting.append((keys, priorities))

    def take(self) -> Priorities | None:
        """Empties the outbox into one message, or returns None if it is empty."""
        if not self._waiting:
            return None
        keys, values = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting = []
        return Priorities(incarnation=self._issuer, keys=keys, values=values)


class ReplaySampler:
    """A `Sampler` for one shard. It prefetches: a request travels while batches are used.

    Many batches are asked for on two connections (*lanes*), so that replay draws one half while the
    other travels.
    """

    def __init__(self, transport: Transport, address: Address, request: Sample) -> None:
        halves = [request.batches // 2, -(-request.batches // 2)]
        sizes = halves if request.batches >= _TWO_LANES_BATCHES else [request.batches]
        self._lanes = deque(
            (
                Client(transport, address, "replay"),
                request.model_copy(update={"lane": lane, "batches": size}),
            )
            for lane, size in enumerate(sizes)
        )
        self._ready: deque[Batch] = deque()
        self._outbox = PriorityOutbox()

    def next(self, timeout: float) -> Batch | None:
        """The next batch, or None if replay has given none within the timeout."""
        if not self._ready:
            self._ask()
            client, request = self._lanes[0]
            reply = client.receive(Batches, timeout)
            if reply is None or reply.stacked is None:
                return None
            self._ask()
            self._lanes.rotate()
            self._ready.extend(map(reply.stacked.at, range(request.batches)))
        return self._ready.popleft()

    def reprioritize(self, batch: Batch, priorities: np.ndarray) -> None:
        self._outbox.add(batch.sources[0].incarnation, batch.keys, priorities)

    def _ask(self) -> None:
        for client, request in self._lanes:
            if not client.busy:
                client.send(request.model_copy(update={"priorities": self._outbox.take()}))
