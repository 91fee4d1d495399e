"""The learner role: updates on prefetched batches, with weights and checkpoints in between."""

import logging
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import torch

from ..agents.batch import ALONE
from ..agents.policy.file import write_policy
from ..agents.tensors import export_weights
from ..agents.tuning import ThreadTuner
from ..core.errors import lost_checkpoint
from ..core.experience import Round, Version, Weights
from ..processes.stopwatch import WAITING, Stopwatch
from ..protocol.sockets import Server
from ..protocol.weights import GridSender, WeightsServer
from ..storage.archive import ArchiveSeries, DamagedError
from .drift import DriftCheck
from .group import Group
from .sampling import Prefetcher
from .trainer import Staged, Trainer
from .updater import Updater

_log = logging.getLogger(__name__)


class Checkpoints:
    """Restores a trainer from the newest whole checkpoint, and saves it `every` so many seconds."""

    def __init__(self, series: ArchiveSeries, every: float, trainer: Updater) -> None:
        self._series, self._every, self._trainer = series, every, trainer
        self._due_at = time.monotonic() + every
        self.saved_updates: int | None = None  # of the checkpoint last written or read
        self._failing = False

    def restore(self, had_one: bool = False, policy: Weights | None = None) -> None:
        """Loads the newest checkpoint, or else the run's newest `policy`.

        If the run `had_one` with trained weights, finding none is a loss. That raises ConfigError,
        unless `checkpoint.if_lost` allows it.
        """
        trainer, fault = self._trainer, None
        try:
            if saved := self._series.newest(lambda archive: archive):
                trainer.import_state(saved)
                self.saved_updates = trainer.updates
                _log.info("restored the checkpoint of update %d", trainer.updates)
        except DamagedError as error:
            fault = f"{error}. No checkpoint is whole"
        if had_one and not (fault or trainer.updates):
            fault = f"the run has trained, but {self._series.folder} holds no checkpoint of that"
        if fault and trainer.agent.config.checkpoint.if_lost != "use_policy":
            raise lost_checkpoint(fault)
        reached = policy.version.updates if policy else 0
        fault = fault or f"no checkpoint in {self._series.folder}"
        if policy and reached and not trainer.updates:
            trainer.load_weights(policy.arrays)
            trainer.algorithm.updates = reached
            _log.warning("%s. Going on from the policy of update %d.", fault, reached)
        elif reached > trainer.updates:
            text = "the newest checkpoint in %s is of update %d, and the run had reached %d"
            _log.warning(text, self._series.folder, trainer.updates, reached)

    def step(self) -> None:
        if time.monotonic() < self._due_at:
            return
        try:
            self.save()
            self._failing = False
        except OSError as error:
            if not self._failing:
                _log.warning("could not write a checkpoint; the earlier ones stand: %s", error)
            self._failing = True
        self._due_at = time.monotonic() + self._every

    def save(self) -> None:
        if self.saved_updates != self._trainer.updates:
            self._series.folder.mkdir(parents=True, exist_ok=True)  # if it was deleted meanwhile
            self._series.add(self._trainer.export_state())
            self.saved_updates = self._trainer.updates


class Publisher:
    """Gives out the weights: to whoever asks, to the `grid` of scores, and to files in `policies`.

    Those who ask get a new version `every` so many updates, or with None only from `open_round`.
    `env_steps` tells the run's total.
    """

    def __init__(
        self,
        trainer: Updater,
        server: Server,
        incarnation: str,
        every: int | None,
        env_steps: Callable[[], int],
        grid: GridSender | None = None,
        policies: Path | None = None,
    ) -> None:
        self._trainer, self._incarnation, self._every = trainer, incarnation, every
        self._env_steps, self.grid, self._policies = env_steps, grid, policies
        self._server = WeightsServer(server, "the learner", self._current, env_steps)
        self._published: Weights | None = None
        self._passed: int | None = None  # until the first call, when the run's total is known
        self._versions = 0

    def counters(self) -> dict[str, float]:
        return self._server.counters() | {"versions": self._versions}

    def serve(self) -> None:
        self._server.serve(0)
        if self.grid:
            self.grid.step(self.newest)

    def open_round(self, timeout: float, round: Round) -> Version:
        """Gives out the newest weights for a round, and waits up to `timeout` for a request."""
        self._published = self.newest(round)
        self._versions += 1
        self._server.serve(timeout)
        return self._published.version

    def newest(self, round: Round | None = None) -> Weights:
        version = Version(self._incarnation, self._trainer.updates, round)
        return Weights(version, self._env_steps(), export_weights(self._trainer.algorithm.network))

    def keep_policy(self) -> None:
        """Writes a file if the run has passed a multiple of `checkpoint.policy_every` steps.

        It is named after that multiple, and is never replaced.
        """
        agent = self._trainer.agent
        if not (self._policies and (every := agent.config.checkpoint.policy_every)):
            return
        before, self._passed = self._passed, self._env_steps() // every * every
        if before is None or self._passed <= before:
            return
        path = self._policies / f"step-{self._passed:012}.safetensors"
        try:
            self._policies.mkdir(exist_ok=True)
            if not path.exists():
                write_policy(path, agent, self.newest())
        except OSError as error:
            _log.warning("could not write %s, and goes on without: %s", path, error)

    def _current(self) -> Weights | None:
        # Copied only on demand, and then shared by all who ask.
        weights = self._published
        if self._every is None:
            return weights
        if weights is None or self._trainer.updates >= weights.version.updates + self._every:
            weights = self._published = self.newest()
            self._versions += 1
        return weights


class BaseLearner:
    """The learner's loop. Of several, only the first publishes weights and keeps checkpoints."""

    _waits_for_scores = True

    def __init__(
        self,
        trainer: Updater,
        publisher: Publisher | None,
        checkpoints: Checkpoints | None,
        group: Group | None,
        tuner: ThreadTuner | None,
        progress: Callable[[], float],
    ) -> None:
        self._updater, self._group = trainer, group
        self._publisher, self._checkpoints, self._tuner = publisher, checkpoints, tuner
        self._drift = DriftCheck(trainer, group) if group else None
        self._progress = progress
        self._first_update, self._threads = trainer.updates, torch.get_num_threads()
        self._watch = Stopwatch("updating", "unpacking", "weights", "checkpoints")

    def step(self, timeout: float) -> None:
        """Trains on one batch, or waits up to `timeout` for one or for the other learners."""
        watch, publisher = self._watch, self._publisher
        if publisher:
            publisher.serve()
            watch.lap("weights")
            if self._checkpoints:
                self._checkpoints.step()
            publisher.keep_policy()
            watch.lap("checkpoints")
            # The first of a group cannot wait for the evaluator alone. The actors hold it.
            held = publisher.grid and publisher.grid.held
            if held and self._waits_for_scores and not self._group:
                time.sleep(timeout)
                watch.lap(WAITING)
                return
        self._train(timeout)

    def wind_down(self) -> None:
        """Agrees on the last batch with the other learners."""
        if self._group:
            self._group.leave(self._update)

    def save(self) -> None:
        if self._checkpoints and self._publisher:
            self._checkpoints.save()
            self._publisher.keep_policy()

    def counters(self) -> dict[str, float]:
        trainer, threads = self._updater, self._tuner.threads if self._tuner else self._threads
        own = self._watch.counters() | {"weights_updates": trainer.updates, "threads": threads}
        if self._publisher is None:  # the first learner counts for all
            return own
        for_all = {
            "updates": trainer.updates - self._first_update,
            "checkpointed": int(bool(self._checkpoints and self._checkpoints.saved_updates)),
            "loss_sum": trainer.loss_sum,
            "grad_norm_sum": trainer.grad_norm_sum,
            "waited_seconds": self._watch.seconds[WAITING],
        }
        return own | for_all | trainer.metrics.counters | self._publisher.counters()

    def _train(self, timeout: float) -> None:
        raise NotImplementedError

    def _update(self, share: float) -> None:
        """Trains on the batch on which all learners have agreed."""
        raise NotImplementedError

    def _before_update(self) -> None:
        if self._drift:
            self._drift.before_update()
        self._updater.progress = self._group.progress if self._group else self._progress()


class Learner(BaseLearner):
    """Makes one update of each batch from a table, and returns new priorities."""

    def __init__(
        self,
        trainer: Trainer,
        batches: Prefetcher[Staged],
        publisher: Publisher | None,
        checkpoints: Checkpoints | None = None,
        group: Group | None = None,
        tuner: ThreadTuner | None = None,
        progress: Callable[[], float] = lambda: 0.0,
    ) -> None:
        super().__init__(trainer, publisher, checkpoints, group, tuner, progress)
        self._trainer, self._batches = trainer, batches
        self.ahead = 2  # updates that a GPU may still be working on
        self._staged: Staged | None = None
        self._started: deque[Staged] = deque()

    def _train(self, timeout: float) -> None:
        watch, group = self._watch, self._group
        if self._staged is None and self._batches.fill(timeout):
            watch.lap(WAITING)
            self._staged = self._batches.take()
            watch.lap("unpacking")
        staged, share = self._staged, 1.0
        if group and staged:
            steps = staged.batch.count_trained(self._trainer.steps_per_item)
            share = group.agree(float(staged.batch.weight_scale), steps, timeout, self._progress())
        elif group:  # so that it hears of a learner that leaves
            group.agree(0, 0, 0)
        watch.lap(WAITING)
        if staged and share is not None:
            self._update(share)
        if not (group and group.committed):  # or an error here would strand the others
            self._return_priorities()
        watch.lap("updating")

    def _update(self, share: float) -> None:
        assert self._staged
        staged, self._staged = self._staged, None
        self._before_update()
        self._started.append(self._trainer.start(staged, share, self._group or ALONE))
        if self._tuner:
            ratio = self._trainer.agent.config.replay.ratio or 0
            self._tuner.count_update(ratio * staged.batch.collected_steps, staged.batch.extra_steps)

    def _return_priorities(self) -> None:
        """Finishes updates, but leaves a GPU some, so that it never waits for the host."""
        while self._started and (
            self._started[0].delivery.ready or len(self._started) > self.ahead
        ):
            started = self._started.popleft()
            if (priorities := self._trainer.finish(started)) is not None:
                self._batches.sampler.reprioritize(started.batch, priorities)
