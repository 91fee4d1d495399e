"""Finds what `start.*` names before a run begins, so that a mistake costs nothing."""

import hashlib
import logging

from ...agents.policy.file import StoredPolicy, read_policy
from ...agents.spec import AgentSpec
from ...core.demonstrations import describe_demonstrations
from ...core.errors import ConfigError
from ...core.fitting import misfit
from ...roles.place import Plan
from ...storage.archive import Archive, write_archive
from ...storage.files import user_path
from ...storage.upgrade import ORIGIN
from ...tracking.run_folder import DEMONSTRATIONS, WEIGHTS, RunFolder
from ...tracking.stored_run import StoredRun
from .probe import probe

_log = logging.getLogger(__name__)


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
        kept = {kind: stored and stored.origin(kind) for kind in wanted}
        self._new = [kind for kind in wanted if not kept[kind]]
        if stored:
            for kind in self._new:
                path = stored.folder.origin(kind)
                _log.warning("%s is missing or damaged. Going back to start.%s.", path, kind)
        self.archives = {kind: kept[kind] or find(plan) for kind, find in wanted.items()}

    def keep(self, run: StoredRun) -> None:
        """Gives the run its own copy of what it does not have yet."""
        for kind in self._new:
            with run.folder.writing():
                (path := run.folder.origin(kind)).parent.mkdir(parents=True, exist_ok=True)
                write_archive(path, ORIGIN, run.id, self.archives[kind])

    def describe(self) -> list[str]:
        texts = {
            WEIGHTS: "starting from the weights of {file}, which have had {updates:,} updates",
            DEMONSTRATIONS: "{episodes:,} demonstrations from {source}, with {steps:,} steps and a "
            "mean return of {mean_return:.4g}",
        }
        return [texts[kind].format(**archive.facts) for kind, archive in self.archives.items()]


def _weights(plan: Plan) -> Archive:
    """The weights that `start.weights` names, and their origin."""
    agent, shapes = plan.agent, plan.facts.algorithm.weights
    path = user_path(agent.config.start.weights or "")
    try:
        if path.is_dir():
            path = StoredRun(RunFolder(path)).best_file
        policy = read_policy(path)
    except ConfigError as error:
        raise ConfigError(f"start.weights: {error}") from None
    other_spaces = misfit(agent.env, policy.agent.env, "learning")
    if problems := "; ".join(filter(None, [other_spaces, _other_network(policy, agent, shapes)])):
        raise ConfigError(
            f"start.weights: this run does not fit {path}: {problems}. Give this run the spaces, "
            "the algorithm and the agent.network of that one."
        )
    origin = {
        "file": str(path.absolute()),
        "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
        "env": policy.agent.config.env.id,
        "updates": policy.updates,
        "eval_return": policy.eval_return,
    }
    return Archive(origin, policy.arrays)


def _other_network(
    policy: StoredPolicy, agent: AgentSpec, shapes: dict[str, tuple[int, ...]]
) -> str:
    theirs = {name: array.shape for name, array in policy.arrays.items()}
    # Layers before statistics, since a layer says more about the cause.
    for name in sorted(shapes | theirs, key=lambda name: not name.endswith("weight")):
        there, here = (
            f"of shape {list(one[name])}" if name in one else "missing" for one in (theirs, shapes)
        )
        if there != here:
            return f"the layer {name} is {there} there, and {here} here"
    old, new = policy.agent.network, agent.network
    meanings = {
        "agent.network.output_scale": (old.output_scale, new.output_scale),
        "agent.value_rescaling": (old.value_rescaling, new.value_rescaling),
    }
    for key, (there, here) in meanings.items():
        if there != here:
            return f"{key} is {there} there, and {here} here"
    return ""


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
