"""Starts the process for an algorithm's trial. It needs only the standard library, so a command
can call it before its own imports."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

from ..core.lifeline import Lifeline
from .user_modules import child_environment

_started_early: list[subprocess.Popen] = []


@contextlib.contextmanager
def trial_process() -> Iterator[subprocess.Popen]:
    """A process that imports torch and then waits for its request. It ends with this block."""
    if _started_early:
        process = _started_early.pop()
        try:
            yield process
        finally:
            process.kill()
        return
    lifeline = Lifeline()
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "qtroupe.launch.trial_process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=child_environment(),
        pass_fds=[lifeline.child_end],
        process_group=0,  # so that Ctrl-C reaches this process alone
    ) as process:
        lifeline.attach(process.pid, whole_group=True)
        try:
            yield process
        finally:
            process.kill()
            lifeline.cut()


@contextlib.contextmanager
def head_start(wanted: bool = True) -> Iterator[None]:
    """Starts that process now, for the next trial within this block."""
    with contextlib.ExitStack() as cleanup:
        if wanted:
            _started_early.append(cleanup.enter_context(trial_process()))
            cleanup.callback(_started_early.clear)
        yield
