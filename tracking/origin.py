"""What a run starts from: other weights, and demonstrations. It keeps its own copy of both."""

import contextlib
import hashlib
import logging
from pathlib import Path

from ..agents.policy.file import StoredPolicy, read_policy
from ..agents.spec import AgentSpec
from ..core.errors import ConfigError
from ..core.fitting import misfit
from ..storage.archive import Archive, DamagedError, read_archive, write_archive
from ..storage.files import user_path
from ..storage.upgrade import ORIGIN
from .run_folder import RunFolder
from .stored_run import StoredRun

WEIGHTS, DEMONSTRATIONS = "weights", "demonstrations"
_KEY = "start.weights"
_log = logging.getLogger(__name__)


def read_start_weights(agent: AgentSpec, shapes: dict[str, tuple[int, ...]]) -> Archive:
    """The weights that `start.weights` names, and their origin. `shapes` are the new network's."""
    path = user_path(agent.config.start.weights or "")
    try:
        if path.is_dir():
            path = StoredRun(RunFolder(path)).best_file
        policy = read_policy(path)
    except ConfigError as error:
        raise ConfigError(f"{_KEY}: {error}") from None
    problems = (
        misfit(agent.env, policy.agent.env, "learning"),
        _other_network(policy, agent, shapes),
    )
    if any(problems):
        raise ConfigError(
            f"{_KEY}: this run does not fit {path}: {'; '.join(filter(None, problems))}. Give this "
            "run the spaces, the algorithm and the agent.network of that one."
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


def keep_origin(run: StoredRun, kind: str, archive: Archive) -> None:
    try:
        run.folder.origin.mkdir(parents=True, exist_ok=True)
        write_archive(_path(run, kind), ORIGIN, run.id, archive)
    except OSError as error:
        raise ConfigError(f"--run-dir: cannot write {_path(run, kind)}: {error}") from None


def kept_origin(run: StoredRun, kind: str) -> Archive | None:
    """The run's own copy, or None with a warning if that is lost."""
    try:
        return read_archive(_path(run, kind), ORIGIN, run.id)
    except (DamagedError, OSError) as error:
        _log.warning("%s. Going back to start.%s.", error, kind)
        return None


def has_kept(run: StoredRun, kind: str) -> bool:
    """Whether `kept_origin` would find the run's own copy."""
    with contextlib.suppress(DamagedError, OSError):
        return _path(run, kind).is_file() and bool(read_archive(_path(run, kind), ORIGIN, run.id))
    return False


def _path(run: StoredRun, kind: str) -> Path:
    return run.folder.origin / f"{kind}.npz"
