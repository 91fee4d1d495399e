"""Runs a sweep's trials on this machine, each on CPUs of its own."""

import contextlib
import os
import signal
import subprocess
import time

from ...core.errors import RunError, describe_error
from ...processes.interrupts import Interrupts, pausing
from ...processes.lifeline import Lifeline
from ...processes.machine import usable_cpus, usable_memory
from ...roles.gpus import FIRST_GPU, gpus_wanted
from ...tracking.summary import describe_scores
from ..progress import outliving_the_reader
from .sweep import SweepRun, cpus_of, run_command

_TIDY_SECONDS = 5.0
_WAITING = "waiting for the runs to finish and save. Interrupting again gives that up."


def run_trials(trials: list[SweepRun], inline: bool, jobs: int | None, bytes_each: float) -> None:
    """Runs the trials, `jobs` at once, or by default as many as the CPUs and memory allow.

    A run that fails does not stop the others. After an interrupt, all save and end.
    """
    cpus = max(cpus_of(trial.config, inline) for trial in trials)
    if any(one.config.env.limits_copies for one in trials):  # runs would share a lock or ports
        jobs = jobs or 1
    jobs = jobs or max(1, min(usable_cpus() // cpus, int(usable_memory()[0] // bytes_each)))
    jobs = min(jobs, len(trials))
    print(f"{len(trials)} runs to go, {jobs} at once, in {trials[0].home}", flush=True)
    waiting, failed, fault = list(trials), [], None
    running: dict[int, tuple[SweepRun, subprocess.Popen]] = {}
    pauses = pausing(lambda: [process.pid for _, process in running.values()], signal.SIGTSTP)
    with Interrupts() as interrupts, pauses, contextlib.ExitStack() as cleanup:
        lifelines = [cleanup.enter_context(contextlib.ExitStack()) for _ in range(jobs)]
        try:
            try:
                while (waiting or running) and not interrupts.caught:
                    for place in [one for one in range(jobs) if one not in running][: len(waiting)]:
                        trial = waiting.pop(0)
                        running[place] = trial, _start(trial, inline, place, jobs, lifelines[place])
                    time.sleep(0.1)
                    failed += _reap(running, lifelines)
            except Exception as error:  # the runs that are under way still save
                fault = str(error) if isinstance(error, OSError) else describe_error(error)
            for _, process in running.values():
                process.terminate()
            with contextlib.suppress(KeyboardInterrupt):
                if running:
                    with outliving_the_reader():
                        print(_WAITING, flush=True)
                for _, process in running.values():
                    process.wait()
        finally:
            interrupts.settle()
            for _, process in running.values():
                _end(process)
    # One that SIGTERM itself ended had not started to train.
    saved = (0, 130, -signal.SIGTERM)
    if lost := [trial.name for trial, one in running.values() if one.returncode not in saved]:
        raise RunError(f"the last state of {', '.join(lost)} was not saved. See their logs.")
    if fault:
        raise RunError(f"the sweep failed, and its runs are saved: {fault}")
    if interrupts.caught:
        raise KeyboardInterrupt
    if failed:
        raise RunError(
            f"{len(failed)} of {len(trials)} runs failed. The same command tries them again."
        )


def _reap(
    running: dict[int, tuple[SweepRun, subprocess.Popen]], lifelines: list[contextlib.ExitStack]
) -> list[SweepRun]:
    """Frees the places of the trials that have ended, and returns those that failed."""
    failed = []
    for place, (trial, process) in list(running.items()):
        if process.poll() is not None:
            del running[place]
            lifelines[place].close()
            failed += [trial] * bool(process.returncode)
            with outliving_the_reader():
                print(_outcome(trial, process.returncode), flush=True)
    return failed


def _end(process: subprocess.Popen) -> None:
    """Ends a trial at once. Another SIGINT makes it give up saving, but still tidy up."""
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_TIDY_SECONDS)
    process.kill()
    process.wait()


def _start(
    trial: SweepRun, inline: bool, place: int, jobs: int, cleanup: contextlib.ExitStack
) -> subprocess.Popen:
    """Starts a trial's process, on the share of the CPUs that belongs to its `place` of `jobs`."""
    command = [*run_command(inline), trial.file, trial.folder.path]
    env = os.environ | {FIRST_GPU: str(place * gpus_wanted(trial.config))}
    lifeline = Lifeline()
    cleanup.callback(lifeline.cut)
    with trial.file.with_suffix(".log").open("ab") as log:
        # In a group of its own, so that Ctrl-C reaches it once, from here.
        # If the sweep is killed, SIGTERM lets the run save.
        process = lifeline.start(
            command, signal.SIGTERM, whole_group=False, stdout=log, stderr=log, env=env
        )
    # Runs size their threads by the CPUs that they may use.
    if hasattr(os, "sched_getaffinity") and jobs <= len(cpus := sorted(os.sched_getaffinity(0))):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(process.pid, cpus[place::jobs])
    return process


def _outcome(trial: SweepRun, status: int) -> str:
    """The line to print for a trial that has ended."""
    if status:
        return f"{trial.name}: failed with status {status}. See {trial.file.with_suffix('.log')}"
    if not (summary := trial.summary):
        return f"{trial.name}: ended"
    text = "after {env_steps:,} steps and {seconds:.0f} s"
    return f"{trial.name}: {describe_scores(summary)}, {text.format(**summary)}"
