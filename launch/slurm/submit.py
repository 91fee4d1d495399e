"""Writes and submits jobs: one for the run of `qtroupe slurm`, and arrays for `sweep --slurm`."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection
from pathlib import Path

from ...configs.cluster import LEARNERS_APART, ClusterConfig
from ...configs.import_paths import MODULE_FOLDERS, find_user_modules
from ...configs.loading import Overrides, dump_config
from ...configs.schema import Config
from ...core.errors import ConfigError, RunError
from ...protocol.keys import own_key_file
from ...storage.drafts import drafts
from ...tracking.resumption import check_checkpoint, check_environment, open_place
from ...tracking.run_folder import RunFolder
from ...tracking.stored_run import StoredRun
from ...tracking.warm_start import read_new_layers
from ..preflight.origin import Origin
from ..preflight.preflight import check_resumption, preflight, show_warnings
from ..preflight.probe import probing
from ..sweep import JOB_ID, SweepRun, cpus_of, run_command
from ..training import run_name
from ..trust import Allow, check_going_on
from .commands import (
    DEFAULT_ARRAY_SIZE,
    call_sbatch,
    check_not_queued,
    largest_array,
    sbatch_command,
)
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
    # The defaults are those for the job's device, and not for this machine's.
    device = {"learner.device": config.learner.device}
    if learner_has_gpu(config, options):
        config = config.replacing({"learner.device": "cuda"})
    unwritten = () if stored else read_new_layers(source, overrides).unwritten
    config = _check_start(config, folder, stored, unwritten).replacing(device)
    folder = folder or RunFolder.fresh(name)

    files = JobFiles(folder.path)
    options = [
        f"--job-name=qtroupe-{name}",
        f"--ntasks={count_slots(config, options)}",
        "--requeue",
        f"--signal=B:USR1@{save_seconds}",
        f"--output={_slurms_own_output(files.log)}",
        "--open-mode=append",
        *options,
    ]
    batch = [sys.executable, "-P", "-m", JOB_MODULE, "batch", str(files.run_dir)]
    batch += [GPU_LEARNER] * learner_has_gpu(config, options)
    script = _script(options, [], shlex.quote(str(files.log)), shlex.join(batch))
    with drafts(files.config, files.script) as (config_draft, script_draft):
        config_draft.write_bytes(dump_config(config).encode())
        script_draft.write_bytes(script)
    own_key_file()  # now, since nodes may only be able to read the user's home
    (files.folder / "qtroupe.key").unlink(missing_ok=True)  # where earlier releases kept a key

    command = sbatch_command(options, files.script)
    if dry_run:
        print(f"wrote the job. Submit it with: {shlex.join(command)}")
        return
    job = call_sbatch(command)
    files.job_id.write_text(f"{job}\n")
    print(f"submitted job {job}. The run is in {folder.path}, and the job's log is {files.log}")


def submit_array(
    runs: list[SweepRun], inline: bool, jobs: int | None, options: list[str], dry_run: bool
) -> None:
    """Submits a sweep, each run on one node, in as many arrays as the site's limit requires."""
    home, size = runs[0].home, DEFAULT_ARRAY_SIZE if dry_run else largest_array()
    cpus = max(cpus_of(run.config, inline, learner_has_gpu(run.config, options)) for run in runs)

    def options_from(first: int) -> list[str]:
        return [
            "--job-name=qtroupe-sweep",
            f"--array=0-{min(size, len(runs) - first) - 1}" + (f"%{jobs}" if jobs else ""),
            f"--cpus-per-task={cpus}",
            "--requeue",
            "--signal=B:TERM@60",
            "--output=/dev/null",
            *options,
        ]

    choice = [  # the script's argument is the number of the array's first run
        "number=$((${1:-0} + SLURM_ARRAY_TASK_ID))",
        f"set -- {shlex.join(run.name for run in runs)}",
        'shift "$number"',
        f"sweep={shlex.quote(str(home))}",
    ]
    one_run = f'{shlex.join(run_command(inline))} "$sweep/configs/$1.yaml" "$sweep/$1"'
    with drafts(script := home / "configs" / "array.sh") as (draft,):
        draft.write_bytes(_script(options_from(0), choice, '"$sweep/configs/$1.log"', one_run))
    if dry_run:
        print("wrote the job. Submit it with:")
    submitted: list[str] = []
    for first in range(0, len(runs), size):
        # Slurm counts `--jobs` for each array, so they take turns.
        turn = [f"--dependency=afterany:{job}" for job in submitted[-1:] if jobs]
        command = sbatch_command([*options_from(first), *turn], script, str(first))
        if dry_run:
            print(shlex.join(command))
            continue
        try:
            submitted.append(call_sbatch(command))
        except RunError as error:
            if not submitted:
                raise
            raise RunError(
                f"{error}. Only the first {first} runs are queued, as job {','.join(submitted)}. "
                "Once they have ended, the same command submits the rest."
            ) from None
        script.with_name(JOB_ID).write_text(",".join(submitted) + "\n")
    if submitted:
        print(f"submitted {len(runs)} runs as job {','.join(submitted)}. They are in {home}")


def check_sbatch(options: list[str], dry_run: bool) -> None:
    for option in options:
        match = re.fullmatch(r"--([a-z][a-z-]*)(=.+)?", option)
        if not (match and option.isprintable()):
            raise ConfigError(
                f"{option!r} should be one of sbatch's long options on one line, such as --mem=32G"
            )
        if any(name.startswith(match[1]) for name in _RESERVED):  # sbatch takes abbreviations
            raise ConfigError(f"--sbatch: the job would not work with another --{match[1]}")
    if not dry_run and not shutil.which("sbatch"):
        raise ConfigError("sbatch is not on PATH. Submit from a login node, or use --dry-run.")


def _script(options: list[str], setup: list[str], log: str, command: str) -> bytes:
    """A job that runs `command` in this working directory. All but `options` is for the shell."""
    lines = ["#!/bin/sh", *(f"#SBATCH {_quote_for_sbatch(option)}" for option in options)]
    if folders := os.environ.get(MODULE_FOLDERS):  # a dry run's script is submitted without it
        lines.append(f"export {MODULE_FOLDERS}={shlex.quote(folders)}")
    lines += [*setup, f"exec >>{log} 2>&1", f"cd {shlex.quote(str(Path.cwd()))} || exit 1"]
    return "\n".join([*lines, f"exec {command}", ""]).encode(errors="surrogateescape")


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


def _check_start(
    config: Config, folder: RunFolder | None, stored: StoredRun | None, unwritten: Collection[str]
) -> Config:
    """Makes the coordinator's checks now, so that no mistake waits in the queue."""
    if folder:
        check_not_queued(JobFiles(folder.path).job_id, folder.path)
        if folder.holds_run() and folder.is_held():
            raise ConfigError(f"{folder.path} is in use by a live run: two cannot own one folder")
    if stored:
        stored.survey()
        check_environment(stored, config)
        check_checkpoint(stored, config)
    elif folder:
        folder.check_unused()
    find_user_modules()
    with probing():
        plan = preflight(config, run=stored, unwritten=unwritten)
        if stored:
            check_resumption(plan, stored)
        Origin(plan, stored)
    show_warnings([plan])
    return plan.config
