"""The learner role: updates on prefetched batches, and answers requests for weights in between."""

import time

from ..core.experience import Version, Weights
from ..protocol.clients import ReplaySampler
from ..protocol.messages import Done, GetWeights, Message, NewWeights
from ..protocol.sockets import Request, Server, unexpected
from .trainer import Trainer


class Learner:
    def __init__(
        self,
        trainer: Trainer,
        replay: ReplaySampler,
        server: Server,
        incarnation: str,
        publish_every: int,
    ) -> None:
        self._trainer, self._replay, self._server = trainer, replay, server
        self._incarnation, self._publish_every = incarnation, publish_every
        self._published = self.snapshot()
        self._waited = 0.0

    def step(self, timeout: float) -> None:
        """Makes one update, or waits up to `timeout` for a batch."""
        self._server.serve(self._handle, 0)
        started = time.monotonic()
        batch = self._replay.next(timeout)
        self._waited += time.monotonic() - started
        if batch is not None:
            self._replay.reprioritize(batch, self._trainer.update(batch))

    def snapshot(self) -> Weights:
        version = Version(self._incarnation, self._trainer.updates)
        return Weights(version, self._replay.env_steps, self._trainer.online.export_weights())

    def counters(self) -> dict[str, float]:
        return {
            "updates": self._trainer.updates,
            "loss_sum": self._trainer.loss_sum,
            "waited_seconds": self._waited,
        }

    def _handle(self, message: Message, request: Request) -> Message:
        if not isinstance(message, GetWeights):
            raise unexpected(message, "the learner")
        if message.min_env_steps > self._replay.env_steps:
            return Done()
        # Copied only on demand, and then shared by all who ask.
        if self._trainer.updates >= self._published.version.updates + self._publish_every:
            self._published = self.snapshot()
        if message.have == self._published.version:
            return Done()
        return NewWeights(weights=self._published)
