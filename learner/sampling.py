"""Where the learner's batches come from: replay's shards, demonstrations, and prefetch threads."""

import dataclasses
import functools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from ..configs.schema import Config
from ..core.experience import IMITATION, Batch, Layout, Packed
from ..protocol.clients import PriorityOutbox, Sampler
from ..protocol.messages import Batches, Sample
from ..protocol.packing import Unpacker
from ..protocol.sockets import Address, Client, Transport

Ready = TypeVar("Ready")
PATIENCE_SECONDS = 1.0  # after which a round goes on without a shard
_IDLE_SECONDS = 0.005


def _apportion(total: int, shares: np.ndarray) -> np.ndarray:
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
        _side_by_side(parts),
        weights=(weights / largest[:, None]).astype(np.float32),
        weight_scale=largest * weights.shape[1],
    )


def _side_by_side(parts: list[Batch]) -> Batch:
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
    """A `Sampler` of several shards, whose batches are drawn and weighted as if from one table.

    Each shard fills a share of every batch that follows its share of the total priority mass. No
    shard sees the run's balance, so the learner keeps the replay ratio: it draws while any shard is
    owed training, and credits the steps that it drew in proportion to what each is owed.
    Only steps beyond all that is owed go to what the shards have to spare.
    """

    def __init__(
        self,
        transport: Transport,
        addresses: Sequence[Address],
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
        for shard, issuer, count, *_ in batch.sources:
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

    def _balances(self) -> tuple[np.ndarray, np.ndarray]:
        """The steps that each shard is owed, and those that it allows beyond them."""
        owed = [link.reply.owed_steps - link.credit if link.reply else 0 for link in self._links]
        spare = [link.reply.spare_steps if link.reply else 0 for link in self._links]
        return np.maximum(owed, 0.0), np.maximum(np.minimum(owed, 0.0) + spare, 0.0)

    def _credit(self, steps: int) -> None:
        owed, spare = self._balances()
        if spare.any():
            owed += max(0, steps - owed.sum()) * spare / spare.sum()
        shares = owed if owed.any() else np.array([link.reply is not None for link in self._links])
        for link, credit in zip(self._links, _apportion(steps, shares).tolist(), strict=True):
            link.credit += credit

    def _plan_draws(self) -> np.ndarray:
        replies = [link.reply for link in self._links]
        warm = sum(reply.collected_steps for reply in replies if reply) >= self._warmup
        masses = np.array([reply.mass if reply else 0 for reply in replies])
        if not (warm and masses.any() and np.any(self._balances())):
            return np.zeros(len(replies), np.int64)
        # At least one from each, or no weight could make up for its absence.
        filled = masses > 0
        return filled + _apportion(self._request.batch_size - int(filled.sum()), masses)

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


@dataclass
class MixingSampler:
    """A `Sampler` that puts demonstrated items behind those of `replay`.

    They have no priorities. Each weighs as much as replay's items do on average, so that the share
    holds in the loss too (Hester et al. 2018, Paine et al. 2020). `updates` tells the learner's
    count, by which imitation fades.
    """

    config: Config
    replay: Sampler
    draw: Callable[[int], Batch]
    updates: Callable[[], int]

    def next(self, timeout: float) -> Batch | None:
        if (own := self.replay.next(timeout)) is None:
            return None
        start = self.config.start
        batch = _side_by_side([own, self.draw(self.config.demonstrated_items)])
        demonstrated = np.arange(len(batch.keys)) >= len(own.keys)
        imitation = start.imitation * max(0, 1 - self.updates() / start.imitation_updates)
        return dataclasses.replace(
            batch,
            weights=np.where(demonstrated, own.weights.mean(), batch.weights),
            weight_scale=own.weight_scale,
            records=batch.records | {IMITATION: demonstrated[:, None] * np.float32(imitation)},
        )

    def reprioritize(self, batch: Batch, priorities: np.ndarray) -> None:
        own = slice(-self.config.demonstrated_items)
        self.replay.reprioritize(dataclasses.replace(batch, keys=batch.keys[own]), priorities[own])


class Prefetcher(Generic[Ready]):
    """Threads unpack each batch and pass it to `stage`. The sockets stay with the caller's thread.

    With 0 threads, the caller does it all, which is quicker for batches with nothing to decode.
    """

    def __init__(
        self, sampler: Sampler, layout: Layout, stage: Callable[[Batch], Ready], threads: int
    ) -> None:
        self.sampler = sampler
        self._stage = stage
        self._pool = ThreadPoolExecutor(threads, "prefetch") if threads else None
        # One for each batch under way, and one for the batch in use.
        self._unpackers = deque(Unpacker(layout) for _ in range(threads + 1))
        self._coming: deque[Callable[[], Ready]] = deque()

    def fill(self, timeout: float) -> bool:
        """Whether a batch is on its way. This overwrites the one that `take` gave last."""
        while len(self._coming) < len(self._unpackers):
            batch = self.sampler.next(0 if self._coming else timeout)
            if batch is None:
                break
            self._unpackers.rotate()
            ready = functools.partial(self._ready, self._unpackers[0], batch)
            self._coming.append(self._pool.submit(ready).result if self._pool else ready)
        return bool(self._coming)

    def take(self) -> Ready:
        return self._coming.popleft()()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _ready(self, unpacker: Unpacker, batch: Batch) -> Ready:
        return self._stage(unpacker.unpack(batch) if batch.packed else batch)
