"""Decides which weights a run keeps as its best and its last policy."""

import logging
from pathlib import Path
from typing import NamedTuple

from ..agents.networks.plan import NetworkSpec
from ..agents.policy.file import write_policy
from ..agents.spec import AgentSpec
from ..configs.goals import rank
from ..core.experience import Version, Weights
from .scores import Measured, choosing_score, file_fields, stored_scores
from .stored_run import StoredRun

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
        self._older: set[Path] = set()  # files that report the score which chose them
        self._on_disk = {path: self._read(run, path) for path in (run.folder.best, run.folder.last)}
        best, last = self._on_disk.values()
        self.found_last = last is not None
        self.best = best or last
        self.last = self._inherited = (
            best if best and (last is None or best.updates > last.updates) else last
        )
        self._scored_before = run.scored_updates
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
            if stored and path in self._older and kept.weights is stored.weights and path.exists():
                continue  # an older release's file is not rewritten for a score alone
            if stored is None and path.exists():  # others may be able to read it
                path.replace(path.with_name(f"{path.name}.damaged"))
            write_policy(path, self._agent, kept.weights, **file_fields(kept.score, kept.reported))
            self._older.discard(path)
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
        if path == run.folder.best and policy.evaluation is None:
            self._older.add(path)
            return Kept(weights, choosing_score(policy))
        return Kept(weights, choosing_score(policy), stored_scores(policy))


def same_network(one: NetworkSpec, other: NetworkSpec) -> bool:
    """Whether they have the same sizes, which policy files of every format state alike."""
    first, second = (
        (spec.env.leaves, spec.env.action_space, spec.hidden, spec.core_size, spec.core_layers)
        for spec in (one, other)
    )
    return first == second
