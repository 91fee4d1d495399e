"""Batches from several shards, drawn and weighted as if from one table.

Each shard fills a share of every batch that follows its share of the total priority mass. No shard
sees the run's balance, so the learner keeps the replay ratio: it draws while any shard is owed
training, and credits the steps that it drew to the shards in proportion to what they are owed.
"""

import dataclasses
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from ..core.experience import Batch, Packed
from ..protocol.clients import PriorityOutbox
from ..protocol.messages import Batches, Sample
from ..protocol.sockets import Address, Client, Transport

PATIENCE_SECONDS = 1.0  # after which a round goes on without a shard
_IDLE_SECONDS = 0.005


def apportion(total: int, shares: np.ndarray) -> np.ndarray:
    """Whole numbers that add up to `total`, in proportion to `shares`."""
    ends = np.round(total * shares.cumsum() / shares.sum()).astype(np.int64)
    return np.diff(ends, prepend=0)


def merge(parts: list[Batch], masses: list[float]) -> Batch:
    """Stacked batches side by side. A shard that gave more than its mass's share weighs less."""
    weights = np.concatenate(
        [
            part.weights * part.weight_scale[:, None] * (mass / sum(masses) / part.keys.shape[1])
            for part, mass in zip(parts, masses, strict=True)
        ],
        1,
    )
    largest = weights.max(1)
    return dataclasses.replace(
        side_by_side(parts),
        weights=(weights / largest[:, None]).astype(np.float32),
        weight_scale=largest * weights.shape[1],
    )


def side_by_side(parts: list[Batch]) -> Batch:
    """The items of several batches in one. They may all be stacked on a leading axis."""
    axis, first = parts[0].keys.ndim - 1, parts[0]

    def join(field: str) -> np.ndarray:
        return np.concatenate([getattr(part, field) for part in parts], axis)

    return Batch(
        *map(join, ("keys", "weights", "before", "after")),
        rows={name: np.concatenate([p.rows[name] for p in parts], axis + 1) for name in first.rows},
        records={n: np.concatenate([p.records[n] for p in parts], axis) for n in first.records},
        sources=tuple(source for part in parts for source in part.sources),
        packed={name: _join_packed([p.packed[name] for p in parts]) for name in first.packed},
        anchors=None if first.anchors is None else join("anchors"),
    )


def _join_packed(parts: list[Packed]) -> Packed:
    sizes = np.concatenate([part.sizes for part in parts], -1)
    if sizes.ndim > 1:
        parts = [part.at(batch) for batch in range(len(sizes)) for part in parts]
    return Packed(np.concatenate([part.data for part in parts]), sizes)


@dataclass
class _Link:
    client: Client
    outbox: PriorityOutbox = field(default_factory=PriorityOutbox)
    reply: Batches | None = None  # in this round
    late: bool = False
    credit: int = 0  # trained steps that it has not been told of
    total_credit: int = 0


class ShardedSampler:
    def __init__(
        self,
        transport: Transport,
        addresses: list[Address],
        request: Sample,
        incarnation: str,
        warmup: int,
        trained_steps: int,
    ) -> None:
        self._links = [_Link(Client(transport, address, "replay")) for address in addresses]
        self._transport, self._request, self._incarnation = transport, request, incarnation
        self._warmup, self._trained_steps = warmup, trained_steps
        self._ready: deque[Batch] = deque()
        self._ask(np.zeros(len(addresses), np.int64))

    def next(self, timeout: float) -> Batch | None:
        if not self._ready and self._collect(timeout):
            replies = [link.reply for link in self._links if link.reply]
            drawn = [(reply.stacked, reply.mass) for reply in replies if reply.stacked]
            if drawn:
                stacked = merge([part for part, _ in drawn], [mass for _, mass in drawn])
                self._ready.extend(map(stacked.at, range(self._request.batches)))
                self._credit(stacked.count_trained(self._trained_steps))
            else:
                self._transport.pause(min(timeout, _IDLE_SECONDS))
            self._ask(self._plan_draws())
        return self._ready.popleft() if self._ready else None

    def reprioritize(self, batch: Batch, priorities: np.ndarray) -> None:
        start = 0
        for shard, issuer, count in batch.sources:
            part = slice(start, start := start + count)
            self._links[shard].outbox.add(issuer, batch.keys[part], priorities[part])

    def _collect(self, timeout: float) -> bool:
        """Whether the round is over. A shard that was late is not waited for until it answers."""
        deadline = time.monotonic() + timeout
        overdue = time.monotonic() - self._asked_at > PATIENCE_SECONDS
        for link in self._links:
            if link.client.busy:
                wait = 0 if link.late else max(0, deadline - time.monotonic())
                link.reply = link.client.receive(Batches, wait)
                link.late = link.reply is None and (link.late or overdue)
        return all(link.late or link.reply for link in self._links)

    def _owed(self) -> np.ndarray:
        owed = [link.reply.owed_steps - link.credit if link.reply else 0 for link in self._links]
        return np.maximum(owed, 0.0)

    def _credit(self, steps: int) -> None:
        owed = self._owed()
        shares = owed if owed.any() else np.array([link.reply is not None for link in self._links])
        for link, credit in zip(self._links, apportion(steps, shares).tolist(), strict=True):
            link.credit += credit

    def _plan_draws(self) -> np.ndarray:
        replies = [link.reply for link in self._links]
        warm = sum(reply.collected_steps for reply in replies if reply) >= self._warmup
        masses = np.array([reply.mass if reply else 0 for reply in replies])
        if not (warm and masses.any() and self._owed().any()):
            return np.zeros(len(replies), np.int64)
        # At least one from each, or no weight could make up for its absence.
        filled = masses > 0
        return filled + apportion(self._request.batch_size - int(filled.sum()), masses)

    def _ask(self, draws: np.ndarray) -> None:
        for link, count in zip(self._links, draws.tolist(), strict=True):
            if not link.client.busy:
                link.total_credit += link.credit
                fields = {"batch_size": count, "credit": (self._incarnation, link.total_credit)}
                link.client.send(
                    self._request.model_copy(update=fields | {"priorities": link.outbox.take()})
                )
                link.reply, link.credit = None, 0
        self._asked_at = time.monotonic()
