"""The ways to start a run or to go on with one. Each sees it through as a `Session`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ..configs.loading import Overrides, Source
from ..configs.schema import FIELDS, Config
from ..tracking.resumption import open_place
from ..tracking.run_folder import RunFolder
from ..tracking.stored_run import StoredRun
from ..tracking.summary import Summary
from ..tracking.warm_start import read_new_layers
from .inline import Inline
from .session import OnEvaluation, Session
from .slurm.job import JobFiles
from .supervisor import Supervisor
from .trust import Allow, check_going_on

RunDir = str | os.PathLike[str]
# The config of a job or of a sweep's run states every key. The command that wrote it has warned.
_CHECKED = frozenset(FIELDS)


def train(
    config: Source,
    overrides: Overrides = (),
    *,
    run_dir: RunDir | None = None,
    inline: bool = False,
    quiet: bool = False,
    on_evaluation: OnEvaluation | None = None,
) -> Summary:
    """The same run as `qtroupe train`. Works from a notebook, and from a script with no main guard.

    config: a preset's name, the path of a YAML file, or the same keys as a mapping.
    overrides: `["learner.lr=1e-3"]` or `{"learner.lr": 1e-3}`.
    on_evaluation: gets each evaluation's line of `metrics.jsonl`, and stops the run with True.

    Raises ConfigError for bad input and RunError if the run fails. After Ctrl-C it saves the run
    and then raises KeyboardInterrupt.
    """
    layers = read_new_layers(config, overrides)
    loaded = layers.load()
    folder = None if run_dir is None else RunFolder(Path(run_dir))
    if folder:
        folder.check_unused()
    session = _local(inline)(loaded, quiet, on_evaluation, unwritten=layers.unwritten)
    return session.run(folder or run_name(config, loaded))


def resume(
    run_dir: RunDir,
    overrides: Overrides = (),
    *,
    inline: bool = False,
    quiet: bool = False,
    on_evaluation: OnEvaluation | None = None,
    allow: Allow = (),
) -> Summary:
    """The same as `qtroupe resume`: goes on with a run. Returns and raises as `train` does.

    allow: modules whose code a run from someone else may call, as in `load_policy`.
    """
    stored = StoredRun(RunFolder(Path(run_dir)))
    config = stored.config.requested(overrides)
    check_going_on(stored, allow)
    return _local(inline)(config, quiet, on_evaluation).run(stored)


def carry_on(config: Config, folder: RunFolder, inline: bool) -> Summary:
    """Starts a sweep's run, or goes on with it."""
    session = _local(inline)(config, unwritten=_CHECKED)
    return session.run(StoredRun(folder) if folder.holds_run() else folder)


def coordinate(
    source: Source, overrides: Overrides, run_dir: RunDir | None, allow: Allow = ()
) -> Summary:
    """`qtroupe coordinator`, which starts a run or picks up the one that its folder holds."""
    folder = None if run_dir is None else RunFolder(Path(run_dir))
    config, stored = open_place(source, overrides, folder)
    if stored:
        check_going_on(stored, allow, source, overrides)
        return Session(config).run(stored)
    is_job = folder and source == str(JobFiles(folder.path).config)
    unwritten = _CHECKED if is_job else read_new_layers(source, overrides).unwritten
    return Session(config, unwritten=unwritten).run(folder or run_name(source, config))


def run_name(source: Source, config: Config) -> str:
    name = config.env.id if isinstance(source, Mapping) else Path(source).stem
    return re.sub(r"[^\w.-]+", "-", name)


def _local(inline: bool) -> type[Session]:
    return Inline if inline else Supervisor
