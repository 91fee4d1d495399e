"""The weights that a run keeps as policy files: the best, the last, and those yet to be scored."""

import contextlib
import logging
import re
from collections import deque
from pathlib import Path
from typing import NamedTuple

from ..agents.policy.file import Measured, read_policy, write_policy
from ..agents.spec import AgentSpec, NetworkSpec
from ..configs.goals import rank
from ..core.errors import ConfigError
from ..core.experience import Version, Weights
from .stored_run import StoredRun

_GRID_CAPACITY = 2  # one is being played, and the next is ready
_WAITING_NAME = re.compile(r"step-(\d+)-x(\d+)\.safetensors")
_log = logging.getLogger(__name__)


class Kept(NamedTuple):
    """Weights, with any score that competes for the best, and any that is reported."""

    weights: Weights
    score: Measured | None = None
    reported: Measured | None = None

    @property
    def updates(self) -> int:
        return self.weights.version.updates


class KeptPolicies:
    """The best and the last policy of a run, over all of its starts.

    The best gives way only to a score that ranks as high, and the last only to weights with at
    least as many updates. So a learner that returns from an older checkpoint takes neither back. If
    one file is lost, the other stands in.
    """

    def __init__(self, run: StoredRun, agent: AgentSpec) -> None:
        self._folder, self._agent = run.folder, agent
        self._older_best: Weights | None = None  # whose file reports the score that chose them
        self._on_disk = {path: self._read(run, path) for path in (run.folder.best, run.folder.last)}
        best, last = self._on_disk.values()
        self.found_last = last is not None
        self.best = best or last
        found = [one for one in (last, best) if one]
        self.last = self._inherited = max(found, key=lambda one: one.updates, default=None)
        line = run.latest("evaluation")
        self._scored_before = last.updates if last and last.reported else line and line["updates"]
        self._offered = self.is_confirmed = False

    def offer_best(self, kept: Kept, confirmed: bool = False) -> None:
        """Weights that an earlier start has scored get no second try, unless `confirmed`.

        A confirmed best gives way only to another, since a score on few episodes may be luck.
        """
        best, self._offered = self.best, True
        if best is None:
            better = True
        elif best.score is None:
            better = kept.score is not None or kept.updates > best.updates
        else:
            counts = confirmed or kept.updates != self._scored_before
            better = counts and kept.score is not None
            better = better and (confirmed or not self.is_confirmed)
            better = better and self._rank(kept) >= self._rank(best)
        if better:
            self.best, self.is_confirmed = kept, confirmed

    def report_best(self, version: Version, held_out: Measured) -> None:
        """Takes a score on held-out episodes, unless other weights have become the best."""
        if self.best and self.best.weights.version == version:
            self.best, self._offered = self.best._replace(reported=held_out), True

    def offer_last(self, kept: Kept) -> Kept:
        """Returns the last policy, which may be newer than `kept`."""
        last, self._offered = self.last, True
        # Without training, what an earlier start has scored stays as it is.
        settled = last is not None and last is self._inherited and last.reported is not None
        if last is None or kept.updates >= last.updates + settled:
            self.last = last = kept
        return last

    def write(self) -> None:
        """Writes what has changed. A start that has brought no weights changes nothing."""
        for path, kept in ((self._folder.best, self.best), (self._folder.last, self.last)):
            stored = self._on_disk[path]
            if not (self._offered and kept) or (kept is stored and path.exists()):
                continue
            if path == self._folder.best and kept.weights is self._older_best and path.exists():
                continue  # an older release's file is not rewritten for a score alone
            if stored is None and path.exists():  # others may be able to read it
                path.replace(path.with_name(f"{path.name}.damaged"))
            write_policy(path, self._agent, kept.weights, kept.score, kept.reported)
            self._on_disk[path] = kept

    def _rank(self, kept: Kept) -> tuple[float, ...]:
        assert kept.score
        return *rank(self._agent.config, kept.score.mean_return, kept.score.metric), kept.updates

    def _read(self, run: StoredRun, path: Path) -> Kept | None:
        if not (policy := run.policy(path)):
            return None
        if not same_network(policy.agent.network, self._agent.network):
            _log.warning("%s holds another network than the run's settings give", path)
            return None
        steps = int(run.progress["env_steps"]) if run.progress else 0
        weights = Weights(Version("", policy.updates), steps, policy.arrays)
        if path == run.folder.best and not policy.held_out:
            self._older_best = weights
            return Kept(weights, policy.chosen_by)
        return Kept(weights, policy.chosen_by, policy.reported)


def same_network(one: NetworkSpec, other: NetworkSpec) -> bool:
    """Whether they have the same sizes, which policy files of every format state alike."""
    first, second = (
        (spec.env.leaves, spec.env.action_space, spec.hidden, spec.core_size, spec.core_layers)
        for spec in (one, other)
    )
    return first == second


class Waiting(NamedTuple):
    weights: Weights
    multiples: int  # that they stand for: one step of all environments may pass several


class Grid:
    """Which multiples of `evaluation.every` have their weights, and the queue to score those.

    Each entry is also a policy file in `folder`, so a resumed run scores what was left. Under the
    `budget` schedule, no multiple is ever due.
    """

    def __init__(self, folder: Path, agent: AgentSpec) -> None:
        self._folder, self._agent = folder, agent
        options = agent.config.evaluation
        self.every = options.every if options.schedule == "grid" else None
        self.queue = deque(filter(None, map(_read_waiting, sorted(folder.glob("step-*")))))
        self.covered = self.queue[-1].weights.env_steps if self.queue else 0
        """The steps up to which every multiple has its weights."""

    @property
    def next_multiple(self) -> int | None:
        return self.every and (self.covered // self.every + 1) * self.every

    @property
    def is_full(self) -> bool:
        # The only copy of an environment is free only after its episode, which must go on.
        return len(self.queue) >= _GRID_CAPACITY and not self._agent.config.env.single_copy

    def due(self, env_steps: int) -> int:
        """How many multiples up to `env_steps` lack their weights."""
        return max(0, env_steps // self.every - self.covered // self.every) if self.every else 0

    def cover(self, env_steps: int) -> None:
        self.covered = max(self.covered, env_steps)

    def add(self, weights: Weights) -> None:
        """Queues the weights for all multiples that are due, even if their file raises OSError."""
        waiting = Waiting(weights, self.due(weights.env_steps))
        self.queue.append(waiting)
        self.cover(weights.env_steps)
        self._folder.mkdir(parents=True, exist_ok=True)
        write_policy(self._path(waiting), self._agent, weights)

    def first_is(self, weights: Weights) -> bool:
        """Whether these are the first in the queue. A file does not keep the whole version."""
        if not self.queue:
            return False
        first = self.queue[0].weights
        same_moment = first.env_steps == weights.env_steps
        return same_moment and first.version.updates == weights.version.updates

    def drop_first(self) -> None:
        self._path(self.queue.popleft()).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # unless others wait
            self._folder.rmdir()

    def _path(self, waiting: Waiting) -> Path:
        steps = waiting.weights.env_steps
        return self._folder / f"step-{steps:015}-x{waiting.multiples}.safetensors"


def _read_waiting(path: Path) -> Waiting | None:
    if not (name := _WAITING_NAME.fullmatch(path.name)):
        return None
    try:
        policy = read_policy(path)
    except ConfigError as error:
        _log.warning("%s. Step %s gets no score.", error, f"{int(name[1]):,}")
        return None
    return Waiting(Weights(Version("", policy.updates), int(name[1]), policy.arrays), int(name[2]))
