"""Calls Slurm's programs, so that neither the shell's variables nor a busy controller mislead them.

Slurm reads options from the environment too. There they beat `#SBATCH` lines, and lose only to the
command line.
"""

import logging
import os
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

from ...core.errors import ConfigError, RunError
from ...processes.child import Child, Job
from ...processes.private_files import scratch_file

DEFAULT_ARRAY_SIZE = 1001
_LOGIN_PATIENCE = 20.0  # seconds of asking again, while a user waits
_CALL_SECONDS = 120.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
_UNKNOWN_JOB = "Invalid job id"
_REFUSALS = (_UNKNOWN_JOB, "presently disabled", "already completing")  # as opposed to outages
# How to reach the controller, and two defaults of `sbatch`.
_KEPT = re.compile(r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|HINT|UMASK)")
# A surrounding job's, which `srun` would obey, and those that no option of ours can undo.
_DROPPED = re.compile(r"(SLURMD?|SRUN)_.*|SBATCH_(ARRAY_INX|WAIT|ERROR)")
_ALLOCATED_GPUS = re.compile(r"(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")
_log = logging.getLogger(__name__)


def sbatch_command(options: list[str], script: Path, *arguments: str) -> list[str]:
    """The command that submits a script as it was meant, also from within another job."""
    nested = "SLURM_JOB_ID" in os.environ
    misleading = [
        name
        for name in sorted(os.environ)
        if (_DROPPED.fullmatch(name) and not _KEPT.fullmatch(name))
        or (nested and _ALLOCATED_GPUS.fullmatch(name))
    ]
    unset = [word for name in misleading for word in ("-u", name)]
    sbatch = ["sbatch", "--parsable", "--export=ALL", *options, str(script), *arguments]
    return ["env", *unset, *sbatch] if unset else sbatch


def call_sbatch(command: list[str]) -> str:
    """Returns the job's id. It tries once, since a job whose answer was lost may be queued."""
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise RunError("sbatch did not take the job")  # it has said why
    return result.stdout.strip().partition(";")[0]


def ask(command: list[str], patience: float = _LOGIN_PATIENCE) -> str:
    """The output of `squeue`, `scontrol` or `scancel`, which is asked again while it fails.

    Raises a RunError once it has refused, or has failed for `patience` seconds.
    """
    if not shutil.which(command[0]):
        raise RunError(f"{command[0]} is not on PATH")
    filters = f"{command[0].upper()}_"  # such as SQUEUE_PARTITION, which would hide the job
    unset = [word for name in os.environ if name.startswith(filters) for word in ("-u", name)]
    deadline, pause = time.monotonic() + patience, _FIRST_PAUSE
    while True:
        status, output, complaint = _call(["/usr/bin/env", *unset, *command])
        if status == 0:
            return output
        complaint = complaint or "no answer"
        problem = f"`{shlex.join(command)}` failed: {complaint}"
        if any(words in complaint for words in _REFUSALS) or time.monotonic() > deadline:
            raise RunError(problem)
        _log.info("%s. Trying again", problem)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _call(command: list[str]) -> tuple[int, str, str]:
    """A program's status, output and errors. It ends with this process at the latest.

    Left behind, `scancel` would go on trying, and then hit the job's next life.
    """
    with scratch_file() as output, scratch_file() as errors:
        status = Child(Job.command(command, (output.fileno(), errors.fileno()))).end(_CALL_SECONDS)
        output.seek(0)
        errors.seek(0)
        return status, output.read().decode().strip(), errors.read().decode().strip()


def job_states(jobs: str, patience: float = _LOGIN_PATIENCE) -> list[str]:
    """The states, such as RUNNING, of those of the comma-separated jobs that are in the queue."""
    try:
        return ask(["squeue", "--noheader", f"--jobs={jobs}", "--format=%T"], patience).split()
    except RunError as error:
        if _UNKNOWN_JOB in str(error):
            return []
        raise


def check_not_queued(record: Path, folder: Path) -> None:
    """`record` holds the ids of the folder's last jobs, if it had any."""
    if record.exists() and shutil.which("squeue"):
        job = record.read_text().strip()
        if job_states(job):
            raise ConfigError(f"{folder} belongs to job {job}, which is still in the queue")


def task_steps(job: str, patience: float) -> list[str]:
    """The ids of a job's live steps that `srun` has started."""
    steps = ask(["squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%i"], patience)
    return re.findall(r"^\S+\.\d+$", steps, re.MULTILINE)


def largest_array() -> int:
    """How many jobs the site allows in one array."""
    settings = ask(["scontrol", "show", "config"])
    limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", settings)
    if not (size := min(map(int, limits), default=DEFAULT_ARRAY_SIZE)):
        raise RunError("this Slurm allows no job arrays: its MaxArraySize is 0")
    return size
