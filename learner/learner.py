"""The learner role: updates on prefetched batches, and answers requests for weights in between."""

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..agents.tensors import export_weights
from ..core.experience import Version, Weights
from ..processes.stopwatch import WAITING, Stopwatch
from ..protocol.sockets import Server
from ..protocol.weights import GridSender, WeightsServer
from .checkpoints import Checkpoints
from .policy_series import PolicySeries
from .prefetch import Prefetcher
from .threads import ThreadTuner
from .trainer import Staged, Started, Trainer

if TYPE_CHECKING:
    from .group import Group

_AHEAD = 2


class Publisher:
    """Answers requests for weights, with a new version `every` so many updates.

    `env_steps` tells the run's total, with which weights are stamped.
    """

    def __init__(
        self,
        trainer: Trainer,
        server: Server,
        incarnation: str,
        every: int,
        env_steps: Callable[[], int],
        grid: GridSender | None = None,
    ) -> None:
        self._trainer, self._incarnation, self._grid = trainer, incarnation, grid
        self._every, self._env_steps = every, env_steps
        self._published: Weights | None = None
        self._server = WeightsServer(server, "the learner", self._current, env_steps)
        self._versions = 0

    def counters(self) -> dict[str, float]:
        return self._server.counters() | {"versions": self._versions}

    @property
    def held(self) -> bool:
        """Whether training should wait for the evaluator."""
        return self._grid is not None and self._grid.held

    def serve(self) -> None:
        self._server.serve(0)
        if self._grid:
            self._grid.step(self.newest)

    def newest(self) -> Weights:
        version = Version(self._incarnation, self._trainer.updates)
        return Weights(version, self._env_steps(), export_weights(self._trainer.algorithm.network))

    def _current(self) -> Weights:
        # Copied only on demand, and then shared by all who ask.
        weights = self._published
        if weights is None or self._trainer.updates >= weights.version.updates + self._every:
            weights = self._published = self.newest()
            self._versions += 1
        return weights


class Learner:
    """The learner's loop. Of several, only the first publishes weights and keeps checkpoints."""

    def __init__(
        self,
        trainer: Trainer,
        batches: Prefetcher[Staged],
        publisher: Publisher | None,
        checkpoints: Checkpoints | None = None,
        group: "Group | None" = None,
        tuner: ThreadTuner | None = None,
        policies: PolicySeries | None = None,
    ) -> None:
        self._trainer, self._batches, self._group = trainer, batches, group
        self._publisher, self._checkpoints, self._tuner = publisher, checkpoints, tuner
        self._policies = policies
        self._staged: Staged | None = None
        self._started: deque[Started] = deque()
        self._first_update = trainer.updates
        self._threads = torch.get_num_threads()
        self._watch = Stopwatch("updating", "unpacking", "weights", "checkpoints")

    def step(self, timeout: float) -> None:
        """Makes one update, or waits up to `timeout` for a batch or for the other learners."""
        watch = self._watch
        if self._publisher:
            self._publisher.serve()
            watch.lap("weights")
        if self._checkpoints:
            self._checkpoints.step()
            if self._policies:
                self._policies.step()
            watch.lap("checkpoints")
        # The first of a group cannot pause alone. The replay ratio holds a group back.
        if self._publisher and self._publisher.held and not self._group:
            time.sleep(timeout)
            watch.lap(WAITING)
            return
        if self._staged is None and self._batches.fill(timeout):
            watch.lap(WAITING)
            self._staged = self._batches.take()
            watch.lap("unpacking")
        staged, group, share = self._staged, self._group, 1.0
        if group and staged:
            steps = staged.batch.count_trained(self._trainer.steps_per_item)
            share = group.agree(float(staged.batch.weight_scale), steps, timeout)
        elif group:  # so that it hears of a learner that leaves
            group.agree(0, 0, 0)
        watch.lap(WAITING)
        if staged and share is not None:
            self._update(share)
        if not (group and group.committed):  # or an error here would strand the others
            self._return_priorities()
        watch.lap("updating")

    def wind_down(self) -> None:
        """Agrees on the last update with the other learners."""
        if self._group:
            self._group.leave(self._update)

    def counters(self) -> dict[str, float]:
        own = self._watch.counters() | {
            "weights_updates": self._trainer.updates,
            "threads": self._tuner.threads if self._tuner else self._threads,
        }
        if self._publisher is None:  # the first learner counts for all
            return own
        return (
            own
            | self._trainer.metrics.counters
            | self._publisher.counters()
            | {
                "updates": self._trainer.updates - self._first_update,
                "checkpointed": int(bool(self._checkpoints and self._checkpoints.holds_training)),
                "loss_sum": self._trainer.loss_sum,
                "waited_seconds": self._watch.seconds[WAITING],
            }
        )

    def _update(self, share: float) -> None:
        assert self._staged
        staged, self._staged = self._staged, None
        self._started.append(self._trainer.start(staged, share, self._group))
        if self._tuner:
            self._tuner.count_update()
            self._trainer.tuner.threads = self._tuner.kept

    def _return_priorities(self) -> None:
        """Finishes updates, but leaves a GPU some, so that it never waits for the host."""
        while self._started and (self._started[0].result.ready or len(self._started) > _AHEAD):
            started = self._started.popleft()
            if (priorities := self._trainer.finish(started)) is not None:
                self._batches.sampler.reprioritize(started.batch, priorities)
