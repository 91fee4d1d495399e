"""Makes a sweep's runs on this machine, several at once."""

import contextlib
import os
import signal
import time

from ...core.errors import RunError, describe_error
from ...processes.child import Child, Job
from ...processes.interrupts import Interrupts, pausing
from ...processes.machine import usable_cpus, usable_memory
from ...roles.gpus import FIRST_GPU, gpus_wanted
from ...tracking.stored_run import StoredRun
from ...tracking.summary import describe_scores, yardstick
from ..progress import outliving_the_reader
from .runs import SweepRun, cpus_of, run_command

_TIDY_SECONDS = 5.0
_SAVED = (0, 130, -signal.SIGTERM)  # a run that SIGTERM itself ended had not started to train


def run_trials(runs: list[SweepRun], inline: bool, jobs: int | None, bytes_each: float) -> None:
    """Makes the runs on this machine, `jobs` at once, or as many as its CPUs and memory allow.

    A run that fails does not stop the others. After an interrupt, all save and end.
    """
    cpus = max(cpus_of(run.config, inline) for run in runs)
    if any(run.config.env.limits_copies for run in runs):  # they would share a lock or ports
        jobs = jobs or 1
    jobs = jobs or max(1, min(usable_cpus() // cpus, int(usable_memory()[0] // bytes_each)))
    jobs = min(jobs, len(runs))
    _say(f"{len(runs)} runs to go, {jobs} at once, in {runs[0].home}")
    waiting, failed, fault = list(runs), 0, None
    running: dict[int, tuple[SweepRun, Child]] = {}  # by place
    pauses = pausing(lambda: [child.pid for _, child in running.values()], signal.SIGTSTP)
    with Interrupts() as interrupts, pauses:
        try:
            while (waiting or running) and not interrupts.caught:
                for place in range(jobs):
                    if place in running and running[place][1].poll() is not None:
                        run, child = running.pop(place)
                        failed += bool(status := child.end())
                        _say(_outcome(run, status))
                    if place not in running and waiting:
                        run = waiting.pop(0)
                        running[place] = run, _start(run, inline, place, jobs)
                time.sleep(0.05)
        except Exception as error:  # the runs that are under way still save
            fault = str(error) if isinstance(error, OSError) else describe_error(error)
        finally:
            _stop([child for _, child in running.values()], interrupts)
    if lost := [run.name for run, child in running.values() if child.returncode not in _SAVED]:
        raise RunError(f"the last state of {', '.join(lost)} was not saved. See their logs.")
    if fault:
        raise RunError(f"the sweep failed, and its runs are saved: {fault}")
    if interrupts.caught:
        raise KeyboardInterrupt
    if failed:
        raise RunError(f"{failed} of {len(runs)} runs failed. The same command tries them again.")


def _start(run: SweepRun, inline: bool, place: int, jobs: int) -> Child:
    """Starts a run's process, on the share of the CPUs that belongs to its `place` of `jobs`."""
    with run.file.with_suffix(".log").open("ab") as log:
        job = Job.command(
            [*run_command(inline), run.file, run.folder.path],
            outputs=(log.fileno(), log.fileno()),
            variables={FIRST_GPU: str(place * gpus_wanted(run.config))},
            last_signal=signal.SIGTERM,  # if the sweep is killed, the run still saves
        )
        child = Child(job)
    if not (child.started() and child.pid):
        raise ChildProcessError(f"cannot start a process for {run.name}")
    # Runs size their threads by the CPUs that they may use.
    if hasattr(os, "sched_getaffinity") and jobs <= len(cpus := sorted(os.sched_getaffinity(0))):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(child.pid, cpus[place::jobs])
    return child


def _stop(children: list[Child], interrupts: Interrupts) -> None:
    """Lets the runs save and end, unless the user gives up waiting."""
    with contextlib.suppress(KeyboardInterrupt):
        for child in children:
            child.signal(signal.SIGTERM)
        if children:
            _say("waiting for the runs to finish and save. Interrupting again gives that up.")
        for child in children:
            child.wait()
    interrupts.settle()
    for child in children:
        child.signal(signal.SIGINT)  # which makes it give up saving, but still tidy up
        child.end(_TIDY_SECONDS)


def _say(line: str) -> None:
    with outliving_the_reader():
        print(line, flush=True)


def _outcome(run: SweepRun, status: int) -> str:
    """The line to print for a run that has ended."""
    if status:
        return f"{run.name}: failed with status {status}. See {run.file.with_suffix('.log')}"
    if not (ending := (stored := StoredRun(run.folder)).ending):
        return f"{run.name}: ended"
    effort = f"{ending.env_steps:,} steps and {ending.seconds:.0f} s"
    scores = describe_scores(ending.as_stored() | yardstick(stored.config.trained, stored.spec))
    return f"{run.name}: {scores}, after {effort}"
