"""How roles reach replay and the learner. Each client keeps one request under way while its role
works."""

from collections import deque

import numpy as np

from ..core.experience import Batch, Chunk, Version, Weights
from .messages import Batches, Done, GetWeights, Insert, NewWeights, Priorities, Sample
from .sockets import Client, Transport


class ReplayWriter:
    def __init__(self, transport: Transport, address: str, slot: int, incarnation: str) -> None:
        self._client = Client(transport, address, "replay")
        self._slot = slot
        self._incarnation = incarnation
        self._sent = 0

    def offer(self, chunk: Chunk, timeout: float) -> bool:
        """Sends the chunk if replay has taken the one before."""
        if not self.settled(timeout):
            return False
        self._client.send(
            Insert(slot=self._slot, incarnation=self._incarnation, number=self._sent, chunk=chunk)
        )
        self._sent += 1
        return True

    def settled(self, timeout: float) -> bool:
        return not self._client.busy or self._client.receive(Done, timeout) is not None


class ReplaySampler:
    """Prefetches batches. Each request carries the priorities computed since the last."""

    def __init__(
        self, transport: Transport, address: str, incarnation: str, batch_size: int, prefetch: int
    ) -> None:
        self.env_steps = 0
        self._client = Client(transport, address, "replay")
        self._request = Sample(incarnation=incarnation, batches=prefetch, batch_size=batch_size)
        self._ready: deque[Batch] = deque()
        self._issuer = ""
        self._keys: list[np.ndarray] = []
        self._priorities: list[np.ndarray] = []

    def next(self, timeout: float) -> Batch | None:
        if not self._ready:
            if not self._client.busy:
                self._ask()
            reply = self._client.receive(Batches, timeout)
            if reply is None:
                return None
            self._ask()
            self._issuer, self.env_steps = reply.incarnation, reply.env_steps
            self._ready.extend(map(reply.stacked.at, range(self._request.batches)))
        return self._ready.popleft()

    def reprioritize(self, batch: Batch, priorities: np.ndarray) -> None:
        """For the batch that `next` gave last."""
        self._keys.append(batch.keys)
        self._priorities.append(priorities)

    def _ask(self) -> None:
        priorities = None
        if self._keys:
            priorities = Priorities(
                incarnation=self._issuer,
                keys=np.concatenate(self._keys),
                values=np.concatenate(self._priorities),
            )
            self._keys, self._priorities = [], []
        self._client.send(self._request.model_copy(update={"priorities": priorities}))


class WeightsReader:
    """Pulls the newest weights, so a slow reader skips versions and a late one waits for none."""

    def __init__(self, transport: Transport, address: str, server: str = "the learner") -> None:
        self.version: Version | None = None
        self._client = Client(transport, address, server)

    def ask(self, min_env_steps: int = 0) -> None:
        if not self._client.busy:
            self._client.send(GetWeights(have=self.version, min_env_steps=min_env_steps))

    def collect(self, timeout: float) -> Weights | None:
        """What `ask` brought, if it is new."""
        reply = self._client.receive((NewWeights, Done), timeout) if self._client.busy else None
        if not isinstance(reply, NewWeights):
            return None
        self.version = reply.weights.version
        return reply.weights
