"""`qtroupe slurm`: checks a config, writes a job for it into the run folder, and submits that."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from ...configs.cluster import LEARNERS_APART, ClusterConfig
from ...configs.import_paths import MODULE_FOLDERS, find_user_modules
from ...configs.loading import Overrides, dump_config
from ...configs.schema import Config
from ...core.errors import ConfigError
from ...protocol.keys import own_key_file
from ...storage.drafts import drafts
from ...tracking.resumption import check_checkpoint, check_environment, open_place
from ...tracking.run_folder import RunFolder
from ...tracking.stored_run import StoredRun
from ..preflight.origin import Origin
from ..preflight.preflight import preflight
from ..preflight.probe import probing
from ..preflight.resuming import check_resumption
from ..training import run_name
from ..trust import Allow, check_going_on
from .commands import call_sbatch, job_states, sbatch_command
from .job import GPU_LEARNER, JOB_MODULE, JobFiles
from .layout import count_slots, learner_has_gpu

# The job's layout and its signals depend on these.
_RESERVED = ("array", "chdir", "export", "ntasks", "signal", "wrap")


def submit(
    source: str,
    overrides: Overrides,
    run_dir: Path | None,
    options: list[str],
    save_seconds: int,
    dry_run: bool,
    allow: Allow = (),
) -> None:
    """`options` are sbatch's, as `--name=value`. A folder that holds a run is continued."""
    folder = RunFolder(run_dir) if run_dir else None
    config, stored = open_place(source, overrides, folder)
    if stored:
        check_going_on(stored, allow, source, overrides)
    # Addresses are known only once the job has its nodes.
    cluster = ClusterConfig(timeout=config.cluster.timeout, insecure=config.cluster.insecure)
    config = config.model_copy(update={"cluster": cluster})
    check_sbatch(options, dry_run)
    several_nodes = any(re.match(r"--nodes=(?!1\b)", option) for option in options)
    if several_nodes and config.learner.count > 1 and not cluster.insecure:
        raise ConfigError(LEARNERS_APART)
    name = run_name(source, config)
    config = _check_start(config, folder, stored)
    folder = folder or RunFolder.fresh(name)

    files = JobFiles(folder.path)
    own = [
        f"--job-name=qtroupe-{name}",
        f"--ntasks={count_slots(config, options)}",
        "--requeue",
        f"--signal=B:USR1@{save_seconds}",
        f"--output={_slurms_own_output(files.log)}",
        "--open-mode=append",
    ]
    script = job_script([*own, *options], files, learner_has_gpu(config, options))
    with drafts(files.config, files.script) as (config_draft, script_draft):
        config_draft.write_bytes(dump_config(config).encode())
        script_draft.write_bytes(script.encode(errors="surrogateescape"))
    own_key_file()  # now, since nodes may only be able to read the user's home
    (files.folder / "qtroupe.key").unlink(missing_ok=True)  # where earlier releases kept a key

    command = sbatch_command([*own, *options], files.script)
    if dry_run:
        print(f"wrote the job. Submit it with: {shlex.join(command)}")
        return
    job = call_sbatch(command)
    files.job_id.write_text(f"{job}\n")
    print(f"submitted job {job}. The run is in {folder.path}, and the job's log is {files.log}")


def job_script(options: list[str], files: JobFiles, gpu_learner: bool) -> str:
    command = [sys.executable, "-P", "-m", JOB_MODULE, "batch", str(files.run_dir)]
    command += [GPU_LEARNER] * gpu_learner
    lines = [
        *sbatch_lines(options),
        f"exec >>{shlex.quote(str(files.log))} 2>&1",
        f"cd {shlex.quote(str(Path.cwd()))} || exit 1",
        f"exec {shlex.join(command)}",
    ]
    return "\n".join(lines) + "\n"


def sbatch_lines(options: list[str]) -> list[str]:
    lines = ["#!/bin/sh", *(f"#SBATCH {_quote_for_sbatch(option)}" for option in options)]
    folders = os.environ.get(MODULE_FOLDERS)  # a dry run's script is submitted without it
    return [*lines, f"export {MODULE_FOLDERS}={shlex.quote(folders)}"] if folders else lines


def check_sbatch(options: list[str], dry_run: bool) -> None:
    for option in options:
        _check_option(option)
    if not dry_run and not shutil.which("sbatch"):
        raise ConfigError("sbatch is not on PATH. Submit from a login node, or use --dry-run.")


def _slurms_own_output(log: Path) -> str:
    """Slurm reads a path as a pattern, and cannot spell them all. The script opens its log too."""
    path = str(log)
    return path if path.isprintable() and not re.search(r"[%\\]", path) else os.devnull


def _quote_for_sbatch(option: str) -> str:
    """No shell reads these lines: sbatch does, and it knows only quotes and backslashes."""
    name, equals, value = option.partition("=")
    if re.fullmatch(r"[\w@:,./=+-]*", value):
        return option
    return name + equals + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _check_option(option: str) -> None:
    match = re.fullmatch(r"--([a-z][a-z-]*)(=.+)?", option)
    if not (match and option.isprintable()):
        raise ConfigError(
            f"{option!r} should be one of sbatch's long options on one line, such as --mem=32G"
        )
    if any(name.startswith(match[1]) for name in _RESERVED):  # sbatch takes abbreviations
        raise ConfigError(f"--sbatch: the job would not work with another --{match[1]}")


def _check_start(config: Config, folder: RunFolder | None, stored: StoredRun | None) -> Config:
    """Makes the coordinator's checks now, so that no mistake waits in the queue."""
    if folder:
        _check_idle(folder)
    if stored:
        stored.survey()
        check_environment(stored, config)
        check_checkpoint(stored, config)
    elif folder:
        folder.check_unused()
    find_user_modules()
    plan = preflight(config, stored=stored and stored.spec)
    if stored:
        with probing():
            check_resumption(plan, stored)
    Origin(plan, stored)
    return plan.config


def check_not_queued(record: Path, folder: Path) -> None:
    """`record` holds the ids of the folder's last jobs, if it had any."""
    if record.exists() and shutil.which("squeue"):
        job = record.read_text().strip()
        if job_states(job):
            raise ConfigError(f"{folder} belongs to job {job}, which is still in the queue")


def _check_idle(folder: RunFolder) -> None:
    check_not_queued(JobFiles(folder.path).job_id, folder.path)
    if folder.holds_run() and folder.is_held():
        raise ConfigError(f"{folder.path} is in use by a live run, and two cannot own one folder")
