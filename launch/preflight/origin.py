"""Finds what `start.*` names before a run begins, so that a mistake costs nothing."""

from ...core.demonstrations import describe_demonstrations
from ...core.errors import ConfigError
from ...roles.place import Plan
from ...storage.archive import Archive
from ...tracking.origin import DEMONSTRATIONS, WEIGHTS, keep_origin, kept_origin, read_start_weights
from ...tracking.stored_run import StoredRun
from .probe import probe


class Origin:
    """A run's first weights and its demonstrations, as `archives` by kind.

    A `stored` run has its own copies, and needs no first weights once it has a checkpoint.
    """

    def __init__(self, plan: Plan, stored: StoredRun | None = None) -> None:
        start = plan.config.start
        wanted = {WEIGHTS: _weights} if start.weights else {}
        if stored and stored.had_checkpoint:
            wanted = {}
        if start.demonstrations:
            wanted[DEMONSTRATIONS] = _demonstrations
        kept = {kind: kept_origin(stored, kind) for kind in wanted} if stored else {}
        self.archives = {kind: kept.get(kind) or find(plan) for kind, find in wanted.items()}
        self._new = [kind for kind in wanted if not kept.get(kind)]

    def keep(self, run: StoredRun) -> None:
        for kind in self._new:
            keep_origin(run, kind, self.archives[kind])

    def describe(self) -> list[str]:
        texts = {
            WEIGHTS: "starting from the weights of {file}, which have had {updates:,} updates",
            DEMONSTRATIONS: "{episodes:,} demonstrations from {source}, with {steps:,} steps and a "
            "mean return of {mean_return:.4g}",
        }
        return [texts[kind].format(**archive.facts) for kind, archive in self.archives.items()]


def _weights(plan: Plan) -> Archive:
    return read_start_weights(plan.agent, plan.facts.algorithm.weights)


def _demonstrations(plan: Plan) -> Archive:
    from .teaching import gather_demonstrations

    config = plan.config
    if extras := plan.facts.algorithm.extras:
        raise ConfigError(
            f"start.demonstrations: {config.algorithm.id} stores {', '.join(extras)} with each "
            "action, which a teacher does not give"
        )
    assert config.start.demonstrations
    rows = probe(gather_demonstrations, config, plan.spec)
    return Archive({"source": config.start.demonstrations.id} | describe_demonstrations(rows), rows)
