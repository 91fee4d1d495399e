"""The learner role: updates on prefetched batches, and answers requests for weights in between."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..core.experience import Batch, Version, Weights
from ..protocol.clients import Sampler
from ..protocol.messages import Done, GetWeights, Message, NewWeights
from ..protocol.sockets import Request, Server, unexpected
from .checkpoints import Checkpoints
from .trainer import Trainer

if TYPE_CHECKING:
    from .group import Group


class Publisher:
    """`env_steps` tells the run's total, with which weights are stamped."""

    def __init__(
        self,
        trainer: Trainer,
        server: Server,
        incarnation: str,
        every: int,
        env_steps: Callable[[], int],
    ) -> None:
        self.server = server
        self._trainer, self._incarnation = trainer, incarnation
        self._every, self._env_steps = every, env_steps
        self._published: Weights | None = None

    def serve(self) -> None:
        self.server.serve(self._handle, 0)

    def newest(self) -> Weights:
        version = Version(self._incarnation, self._trainer.updates)
        return Weights(version, self._env_steps(), self._trainer.online.export_weights())

    def _handle(self, message: Message, request: Request) -> Message:
        if not isinstance(message, GetWeights):
            raise unexpected(message, "the learner")
        if message.min_env_steps > self._env_steps():
            return Done()
        # Copied only on demand, and then shared by all who ask.
        weights = self._published
        if weights is None or self._trainer.updates >= weights.version.updates + self._every:
            weights = self._published = self.newest()
        return Done() if message.have == weights.version else NewWeights(weights=weights)


class Learner:
    """Of several learners, only the first publishes weights and keeps checkpoints."""

    def __init__(
        self,
        trainer: Trainer,
        replay: Sampler,
        publisher: Publisher | None,
        checkpoints: Checkpoints | None = None,
        group: "Group | None" = None,
    ) -> None:
        self._trainer, self._replay, self._group = trainer, replay, group
        self._publisher, self._checkpoints = publisher, checkpoints
        self._batch: Batch | None = None
        self._first_update = trainer.updates
        self._waited = 0.0

    def step(self, timeout: float) -> None:
        """Makes one update, or waits up to `timeout` for a batch or for the other learners."""
        if self._publisher:
            self._publisher.serve()
        if self._checkpoints:
            self._checkpoints.step()
        started = time.monotonic()
        batch = self._batch = self._batch or self._replay.next(timeout)
        share = 1.0
        if batch and self._group:
            steps = batch.count_trained(self._trainer.steps_per_item)
            share = self._group.agree(float(batch.weight_scale), steps, timeout)
        self._waited += time.monotonic() - started
        if batch and share is not None:
            self._batch = None
            priorities = self._trainer.update(
                batch, share, self._group.sum if self._group else None
            )
            self._replay.reprioritize(batch, priorities)

    def counters(self) -> dict[str, float]:
        if self._publisher is None:  # the first learner counts for all
            return {"weights_updates": self._trainer.updates}
        return {
            "updates": self._trainer.updates - self._first_update,
            "weights_updates": self._trainer.updates,
            "loss_sum": self._trainer.loss_sum,
            "waited_seconds": self._waited,
            "refused_requests": self._publisher.server.refused,
        }
