"""What runs inside a Slurm job: the batch step, with the coordinator, and a task for each role.

SIGTERM to either means: save and leave. To the batch step, SIGUSR1 is Slurm's warning of the time
limit, and SIGUSR2 is a task's word that its role keeps dying.
"""

import contextlib
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..configs.loading import load_config
from ..configs.schema import Config
from ..core.lifeline import Lifeline
from .restarts import BackOff, describe_exit, is_stopped
from .threads import start_with_one_thread

HEALTHY_SECONDS = 120.0  # of life, after which a role's earlier deaths are forgiven
INTERRUPTED = 130
_FIRST_BACK_OFF = 0.5
_POLL_SECONDS = 0.1
_STOPPED_POLLS = 50  # counted, not timed, since Slurm may suspend the whole job
_STEP_EXIT_SECONDS = 20.0
_log = logging.getLogger(__name__)


class JobFiles:
    """The paths of a Slurm job's files, in the run folder's `slurm/`."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.folder = folder = run_dir / "slurm"
        self.script = folder / "job.sh"
        self.config = folder / "config.yaml"
        self.keys = folder / "qtroupe.key"
        self.job_id = folder / "job-id"
        self.log = folder / "job.log"


def task_roles(config: Config) -> list[tuple[str, int]]:
    """The role and index of each Slurm task, by task number.

    Those that use GPUs come first, to spread over the nodes.
    """
    counts = {"learner": 0, "inference": 0, "replay": 0, "evaluator": 0} | config.processes
    return [(role, index) for role, count in counts.items() for index in range(count)]


def job_field(job: str, field: str) -> str:
    """Asks `squeue` for one field of a job, such as `%T`.

    It is empty if the job has left the queue.
    """
    command = ["squeue", "--noheader", f"--jobs={job}", f"--format={field}"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


class RoleRestarter:
    """Runs one role, and starts it again when it dies or is frozen."""

    def __init__(self, name: str, command: list[str]) -> None:
        self.stopping = False
        self._name, self._command = name, command
        self._process: subprocess.Popen | None = None

    def stop(self, *_: object) -> None:
        """Tells the role to save and leave. It also serves as a signal handler.

        It signals only once, since a second signal would make the role skip its saving.
        """
        first, self.stopping = not self.stopping, True
        if first and self._process:
            self._process.terminate()

    def run(self, is_final: Callable[[int], bool]) -> int:
        """Runs and restarts the role until `is_final` accepts its exit status, and returns that.

        Returns 1 if the role keeps dying, and INTERRUPTED if `stop` ended it in another way.
        """
        back_off = BackOff(_FIRST_BACK_OFF, HEALTHY_SECONDS)
        while not self.stopping:
            started_at = time.monotonic()
            status = self._run_once()
            if is_final(status):
                return status
            if self.stopping:
                break
            delay = back_off.after_death(time.monotonic() - started_at)
            how = describe_exit(status)
            if delay is None:
                _log.error("%s %s, and keeps dying", self._name, how)
                return 1
            time.sleep(delay)
            if not self.stopping:
                _log.warning("%s %s; restarting it", self._name, how)
        return INTERRUPTED

    def _run_once(self) -> int:
        """Runs the role until it exits, killing it if it stays stopped. Returns its status."""
        lifeline = Lifeline()
        self._process = process = subprocess.Popen(
            self._command, stdin=subprocess.DEVNULL, process_group=0, pass_fds=[lifeline.child_end]
        )
        lifeline.attach(process.pid, whole_group=True)
        if self.stopping:  # the signal came while it was being started
            process.terminate()
        stopped = 0
        while process.poll() is None:
            stopped = stopped + 1 if is_stopped(process.pid) else 0
            if stopped > _STOPPED_POLLS:
                process.kill()
            time.sleep(_POLL_SECONDS)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # whatever its environments started
        lifeline.cut()
        return process.returncode


class BatchStep:
    """The job's batch step: runs the coordinator, starts the tasks, and requeues the job.

    It lasts for one life of the job, from its start to its end or its return to the queue.
    """

    def __init__(self, files: JobFiles) -> None:
        self._files, self._job = files, os.environ["SLURM_JOB_ID"]
        self._address = f"tcp://{_node_address()}:{_free_port()}"
        self._restarter = RoleRestarter(
            "coordinator", _role_command("coordinator", files, self._address)
        )
        self._near_time_limit = self._failed = self._tasks_signalled = False

    def run(self) -> int:
        """Runs until the coordinator ends, requeues an interrupted run, and returns a status."""
        signal.signal(signal.SIGTERM, self._restarter.stop)  # Slurm tells the tasks itself
        signal.signal(signal.SIGUSR1, self._on_warning)
        signal.signal(signal.SIGUSR2, self._on_failure)
        requeues = os.environ.get("SLURM_RESTART_COUNT", "0")
        _log.info("job %s starts, after %s requeues", self._job, requeues)
        steps_before = self._summary().get("env_steps", 0)
        tasks = threading.Thread(target=self._run_tasks, daemon=True)
        tasks.start()
        status = self._restarter.run(self._is_final)
        tasks.join(1)
        if tasks.is_alive() and job_field(self._job, "%T") == "RUNNING":
            self._stop_tasks()
        tasks.join(_STEP_EXIT_SECONDS)
        if status != INTERRUPTED:
            return status
        if self._failed:
            return 1
        # After scancel, and when Slurm requeues the job itself, it no longer counts as running.
        if job_field(self._job, "%T") != "RUNNING":
            return INTERRUPTED
        if self._near_time_limit and self._summary().get("env_steps", 0) <= steps_before:
            _log.error("the time limit came before any step, so a requeue would gain nothing")
            return 1
        _log.info("requeueing job %s", self._job)
        return 1 if subprocess.run(["scontrol", "requeue", self._job]).returncode else INTERRUPTED

    def _is_final(self, status: int) -> bool:
        """Whether the coordinator's exit status ends the job, with no restart.

        Status 1 is a failed run if the summary says so, and else a crash.
        """
        return status in (0, 2, INTERRUPTED) or (status == 1 and bool(self._summary().get("error")))

    def _summary(self) -> dict:
        try:
            return json.loads((self._files.run_dir / "summary.json").read_bytes())
        except (OSError, ValueError):
            return {}

    def _on_warning(self, *_: object) -> None:
        _log.info("the time limit is near: saving")
        self._near_time_limit = True
        self._restarter.stop()
        self._stop_tasks()

    def _on_failure(self, *_: object) -> None:
        self._failed = True
        self._restarter.stop()
        self._stop_tasks()

    def _stop_tasks(self) -> None:
        if not self._tasks_signalled:
            self._tasks_signalled = True
            subprocess.run(["scancel", "--quiet", "--signal=TERM", self._job])  # steps only

    def _run_tasks(self) -> None:
        """Runs `srun` with a task for each role, and stops the coordinator if that fails."""
        count = len(task_roles(load_config(self._files.config)))
        srun = ["srun", f"--ntasks={count}", "--distribution=cyclic", "--export=ALL", "--label"]
        srun += ["--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--quiet"]
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # some versions do not pass it on
            srun.append(f"--cpus-per-task={cpus}")
        srun += [sys.executable, "-P", "-m", "qtroupe.launch.slurm_job", "task"]
        srun += [str(self._files.run_dir), self._address]
        # srun answers SIGTERM by killing its tasks, unsaved, and some sites send that signal to
        # all descendants of the batch step. So it runs as an orphan, and reports through a pipe.
        detached = ["sh", "-c", '("$@" >&2; echo $?) &', "sh", *srun]
        result = subprocess.run(detached, stdout=subprocess.PIPE, text=True, start_new_session=True)
        status = result.stdout.strip()
        if status != "0" and not self._tasks_signalled:
            # A pre-emption with a grace time signals the tasks alone.
            self._failed |= status not in (str(INTERRUPTED), str(128 + signal.SIGTERM))
            self._restarter.stop()


def run_task(files: JobFiles, address: str) -> int:
    """Runs this Slurm task's role under a `RoleRestarter`, and tells the batch step if it fails."""
    role, index = task_roles(load_config(files.config))[int(os.environ["SLURM_PROCID"])]
    os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]  # picks a learner's GPU
    restarter = RoleRestarter(
        f"{role} {index}", [*_role_command(role, files, address), f"--index={index}"]
    )
    signal.signal(signal.SIGTERM, restarter.stop)
    status = restarter.run(lambda status: status in (0, 2))
    if status in (1, 2):
        subprocess.run(["scancel", "--batch", "--signal=USR2", os.environ["SLURM_JOB_ID"]])
    return status


def _role_command(role: str, files: JobFiles, address: str) -> list[str]:
    """The command line that starts a role, given the coordinator's address."""
    cluster = {"coordinator": address, "key_file": str(files.keys)}
    if _spans_nodes() and role in ("coordinator", "replay", "learner", "inference"):
        cluster |= {"bind": "0.0.0.0", "advertise": _node_address()}
    command = [sys.executable, "-u", "-P", "-m", "qtroupe.launch", role, str(files.config)]
    command += [f"cluster.{k}={json.dumps(v, ensure_ascii=False)}" for k, v in cluster.items()]
    return [*command, f"--run-dir={files.run_dir}"]


def _spans_nodes() -> bool:
    return int(os.environ["SLURM_JOB_NUM_NODES"]) > 1


def _node_address() -> str:
    """The address at which Slurm itself reaches this node. A job on one node uses loopback."""
    if not _spans_nodes():
        return "127.0.0.1"
    node = os.environ["SLURMD_NODENAME"]
    shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True)
    match = re.search(r"\bNodeAddr=(\S+)", shown.stdout)
    return match[1] if match else node


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def main(part: str, run_dir: str, *address: str) -> int:
    start_with_one_thread()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    files = JobFiles(Path(run_dir))
    return BatchStep(files).run() if part == "batch" else run_task(files, *address)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
