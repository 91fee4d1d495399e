"""What runs inside a Slurm job: the batch step, with the coordinator, and a task for each role.

SIGTERM to either means: save and leave. To the batch step, SIGUSR1 is Slurm's warning of the time
limit, and SIGUSR2 is a task's word that its role keeps dying.
"""

import contextlib
import functools
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ...configs.loading import load_config
from ...core.errors import ConfigError, RunError
from ...processes.child import BackOff, Child, Job, describe_exit
from ...processes.logs import in_background
from ...processes.machine import LEARNER_CPUS, start_with_one_thread
from ...protocol.keys import own_key_file
from ...roles.addresses import reserve_port
from .commands import ask, job_states, task_steps
from .layout import deal_tasks, job_tasks, learner_cpus, parse_slots

HEALTHY_SECONDS = 120.0  # of life, after which a role's earlier deaths are forgiven
INTERRUPTED = 130
JOB_MODULE = "qtroupe.launch.slurm_job"
GPU_LEARNER = "--gpu-learner"
_KEY_VARIABLE = "QTROUPE_JOB_KEY"  # carries the key through srun, since nodes may share no home
_FIRST_BACK_OFF = 0.5
_POLL_SECONDS = 0.1
_LEAVING_SECONDS, _STEP_EXIT_SECONDS = 2.0, 20.0
_STEP_SAVE_SECONDS = 300.0  # for tasks that have outlived their srun
_STEP_POLL_SECONDS = 2.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TIME_LIMIT, _FAILURE = signal.SIGUSR1, signal.SIGUSR2
_PATIENCE = 1800.0  # with a controller that does not answer
_log = logging.getLogger(__name__)


class JobFiles:
    """The paths of a Slurm job's files, in the run folder's `slurm/`."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.folder = folder = run_dir / "slurm"
        self.script = folder / "job.sh"
        self.config = folder / "config.yaml"
        self.job_id = folder / "job-id"
        self.log = folder / "job.log"


class Restarter:
    """Starts a role's process, or `srun`, again when it dies, until a signal says to stop."""

    def __init__(self) -> None:
        self.signals: set[int] = set()

    def stop(self, number: int = signal.SIGTERM, _: object = None) -> None:
        """Tells the role to save and leave. It also serves as a signal handler."""
        self.signals.add(number)

    def run(
        self, name: str, once: Callable[[], tuple[int, str]], is_final: Callable[[int], bool]
    ) -> int:
        """Calls `once`, which gives an exit status and its words, until that `is_final`.

        Returns the last status, also after `stop`. Raises RunError if the process keeps dying.
        """
        back_off, status = BackOff(_FIRST_BACK_OFF, HEALTHY_SECONDS), INTERRUPTED
        while not self.signals:
            started_at = time.monotonic()
            status, how = once()
            if is_final(status) or self.signals:
                break
            # Roles also leave like that while the run saves, which is no reason to fail it.
            weight = 0 if status == INTERRUPTED else 1
            if (delay := back_off.after_death(time.monotonic() - started_at, weight)) is None:
                raise RunError(f"{name} {how}, and keeps dying")
            time.sleep(delay)
            if not self.signals:
                _log.warning("%s %s; restarting it", name, how)
        return status

    def run_role(self, command: list[str]) -> tuple[int, str]:
        """Runs a role once, until it exits or is frozen."""
        child, told = Child(Job.command(command, outputs=(1, 2))), False
        while not (fault := child.fault()):
            if self.signals and child.pid and not told:
                child.signal(signal.SIGTERM)
                child.signal(signal.SIGCONT)  # a frozen one can still save
                told = True
            child.wait(_POLL_SECONDS)
        return child.end(), fault


class BatchStep(Restarter):
    """The job's batch step: runs the coordinator, starts the tasks, and requeues the job.

    It lasts for one life of the job, from its start to its end or its return to the queue.
    """

    def __init__(self, files: JobFiles, flags: Sequence[str]) -> None:
        super().__init__()
        self._files, self._flags, self._job = files, flags, os.environ["SLURM_JOB_ID"]
        self._reservation = reserve_port()
        self._address = f"tcp://{_node_address()}:{self._reservation.getsockname()[1]}"

    def live(self) -> int:
        """Runs until the coordinator ends, requeues an interrupted run, and returns a status."""
        for number in (*_STOP_SIGNALS, _TIME_LIMIT, _FAILURE):
            signal.signal(number, self.stop)
        requeues = os.environ.get("SLURM_RESTART_COUNT", "0")
        _log.info("job %s starts, after %s requeues", self._job, requeues)
        steps_before = self._summary().get("env_steps", 0)
        command = _role_command("coordinator", self._files, self._address, str(own_key_file()))
        tasks = in_background(self._run_tasks)
        in_background(self._pass_on_stop)
        try:
            status = self.run("coordinator", lambda: self.run_role(command), self._is_final)
        finally:
            tasks.join(_LEAVING_SECONDS)
            self.stop()
            if tasks.is_alive():  # perhaps they started after the signal
                in_background(self._stop_tasks)
            tasks.join(_STEP_EXIT_SECONDS)
        if status not in (INTERRUPTED, -signal.SIGTERM):
            if self._is_final(status):
                return status
            raise RunError(f"the coordinator {describe_exit(status)}, so the run may not be saved")
        if _FAILURE in self.signals:
            return 1
        # After scancel, and when Slurm requeues the job itself, it no longer counts as running.
        if job_states(self._job, _PATIENCE) != ["RUNNING"]:
            return INTERRUPTED
        if _TIME_LIMIT in self.signals and self._summary().get("env_steps", 0) <= steps_before:
            raise RunError("the time limit came before any step, so a requeue would gain nothing")
        _log.info("requeueing job %s", self._job)
        ask(["scontrol", "requeue", self._job], _PATIENCE)
        return INTERRUPTED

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

    def _pass_on_stop(self) -> None:
        """Tells the tasks to restart no role. Saving does not wait for this, or for Slurm."""
        while not self.signals:
            time.sleep(_POLL_SECONDS)
        if _TIME_LIMIT in self.signals:
            _log.info("the time limit is near: saving")
        self._stop_tasks()

    def _stop_tasks(self) -> None:
        with contextlib.suppress(RunError):  # they have ended meanwhile, or Slurm is ending them
            ask(["scancel", "--signal=TERM", self._job], _PATIENCE)  # steps only

    def _run_tasks(self) -> None:
        """Runs the tasks, and starts them again if `srun` dies. Else it stops the coordinator."""
        try:
            if self.run("srun", self._srun, lambda status: status in (0, INTERRUPTED)):
                self.stop()  # a pre-emption with a grace time signals the tasks alone
        except (RunError, ConfigError, OSError) as error:
            _log.error("%s", error)
            self.stop(_FAILURE)

    def _clear_steps(self) -> None:
        """Makes the tasks of a dead `srun` save and end. They still hold their CPUs and locks."""
        self._stop_tasks()
        deadline = time.monotonic() + _STEP_SAVE_SECONDS
        while steps := task_steps(self._job, _PATIENCE):
            if time.monotonic() > deadline:
                ask(["scancel", "--quiet", *steps], _PATIENCE)
            time.sleep(_STEP_POLL_SECONDS)

    def _srun(self) -> tuple[int, str]:
        processes = sum(load_config(self._files.config).processes.values())
        count = max(processes, int(os.environ["SLURM_NTASKS"]))
        srun = ["srun", f"--ntasks={count}", "--distribution=cyclic", "--export=ALL", "--label"]
        srun += ["--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--quiet", "--cpu-bind=none"]
        srun.append(f"--cpus-per-task={_cpus_per_task()}")  # some versions do not pass it on
        srun += [sys.executable, "-P", "-m", JOB_MODULE, "task"]
        srun += [str(self._files.run_dir), self._address, *self._flags]
        # srun answers SIGTERM by killing its tasks, unsaved, and some sites send that signal to
        # all descendants of the batch step. So it runs as an orphan, and reports through a pipe.
        detached = ["sh", "-c", '("$@" >&2; echo $?) &', "sh", *srun]
        variables = os.environ | {_KEY_VARIABLE: own_key_file().read_text().strip()}
        result = subprocess.run(
            detached, stdout=subprocess.PIPE, text=True, env=variables, start_new_session=True
        )
        status = int(result.stdout or 128 + signal.SIGKILL)  # no word if the shell was killed too
        if status not in (0, INTERRUPTED) and not self.signals:
            self._clear_steps()
        return status, describe_exit(status)


def run_task(files: JobFiles, address: str, *flags: str) -> int:
    """Runs this Slurm task's role under a `Restarter`, and tells the batch step if it fails."""
    slots = parse_slots(os.environ["SLURM_STEP_TASKS_PER_NODE"])
    node, place = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_LOCALID"])
    config = load_config(files.config)
    tasks = job_tasks(config, GPU_LEARNER in flags)
    on_node = deal_tasks(tasks, slots, _cpus_per_task(), config.cluster.insecure)[node]
    if place >= len(on_node):  # it only reserves CPUs
        return 0
    role, index, _ = on_node[place]
    os.environ["LOCAL_RANK"] = str(place)  # picks its GPU
    if role == "learner":
        os.environ[LEARNER_CPUS] = str(learner_cpus(on_node, slots[node] * _cpus_per_task()))
    with tempfile.NamedTemporaryFile("w", prefix="qtroupe-", suffix=".key", dir="/tmp") as key:
        print(os.environ.pop(_KEY_VARIABLE), file=key, flush=True)
        command = [*_role_command(role, files, address, key.name), f"--index={index}"]
        restarter, is_final = Restarter(), lambda status: status in (0, 2)
        for number in _STOP_SIGNALS:
            signal.signal(number, restarter.stop)
        try:
            status = restarter.run(f"{role} {index}", lambda: restarter.run_role(command), is_final)
            status = status if is_final(status) else INTERRUPTED
        except RunError as error:
            _log.error("%s", error)
            status = 1
    if status in (1, 2):
        ask(["scancel", "--batch", "--signal=USR2", os.environ["SLURM_JOB_ID"]], _PATIENCE)
    return status


def _cpus_per_task() -> int:
    return int(os.environ.get("SLURM_CPUS_PER_TASK", 1))


def _role_command(role: str, files: JobFiles, address: str, key_file: str) -> list[str]:
    """The command line that starts a role, given the coordinator's address."""
    cluster = {"coordinator": address, "key_file": key_file}
    if _spans_nodes() and role not in ("actor", "evaluator"):
        cluster |= {"bind": "0.0.0.0", "advertise": _node_address()}
    command = [sys.executable, "-u", "-P", "-m", "qtroupe.launch", role, str(files.config)]
    command += [f"cluster.{k}={json.dumps(v, ensure_ascii=False)}" for k, v in cluster.items()]
    return [*command, f"--run-dir={files.run_dir}"]


def _spans_nodes() -> bool:
    return int(os.environ["SLURM_JOB_NUM_NODES"]) > 1


@functools.cache
def _node_address() -> str:
    """The address at which Slurm itself reaches this node. A job on one node uses loopback."""
    if not _spans_nodes():
        return "127.0.0.1"
    node = os.environ["SLURMD_NODENAME"]
    try:
        shown = ask(["scontrol", "show", "node", node])
    except RunError as error:  # some sites keep that private
        _log.warning("%s. Using the node's name as its address", error)
        return node
    match = re.search(r"\bNodeAddr=(\S+)", shown)
    return match[1] if match else node


def main(part: str, run_dir: str, *rest: str) -> int:
    start_with_one_thread()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    files = JobFiles(Path(run_dir))
    try:
        return BatchStep(files, rest).live() if part == "batch" else run_task(files, *rest)
    except (RunError, ConfigError) as error:
        _log.error("%s", error)
        return 1
