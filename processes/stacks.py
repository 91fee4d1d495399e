"""The stack of another process that has hung or crashed, from its `faulthandler`'s file."""

import contextlib
import faulthandler
import os
import re
import signal
import time

STACK_SIGNAL = signal.SIGUSR2
SHOWN_FRAMES = 12
_STACK = re.compile(r"(?:Stack|Current thread \w+).* \(most recent call first\):\n((?:  .*\n)+)")
_TAIL_BYTES = 2**16
_ANSWER_SECONDS = 2.0


def write_stacks_to(descriptor: int) -> None:
    """Makes this process write its stack there when it crashes or is asked, even in native code."""
    faulthandler.enable(descriptor)
    faulthandler.register(STACK_SIGNAL, descriptor, all_threads=False)


def ask_for_stack(pid: int, descriptor: int) -> str:
    """Signals a process that has called `write_stacks_to`, and returns as `last_stack` does."""
    start, deadline = os.fstat(descriptor).st_size, time.monotonic() + _ANSWER_SECONDS
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, STACK_SIGNAL)
    while not last_stack(descriptor, start) and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.05)  # it writes line by line
    return last_stack(descriptor, start)


def last_stack(descriptor: int, start: int = 0) -> str:
    """The last stack after the byte `start`, worded to end a message, or "" if there is none."""
    start = max(start, os.fstat(descriptor).st_size - _TAIL_BYTES)
    found = _STACK.findall(os.pread(descriptor, _TAIL_BYTES, start).decode(errors="replace"))
    if not found:
        return ""
    return ", at:\n" + "\n".join(reversed(found[-1].splitlines()[:SHOWN_FRAMES]))
