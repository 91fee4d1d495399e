"""When a child process is started again, and what its parent can tell about it."""

import os
import signal

DEATH_LIMIT = 5  # in a row


class BackOff:
    """Counts one role's deaths in a row, and doubles the wait before each restart.

    A life of `healthy_seconds` forgives the deaths before it.
    """

    def __init__(self, first_delay: float, healthy_seconds: float) -> None:
        self._first_delay, self._healthy_seconds = first_delay, healthy_seconds
        self._deaths = 0.0

    def after_death(self, lived_seconds: float, weight: float = 1.0) -> float | None:
        """Counts a death, and returns the seconds to wait, or None if the role keeps dying.

        A death with a `weight` below 1 counts for less.
        """
        self._deaths = weight + (0 if lived_seconds > self._healthy_seconds else self._deaths)
        return None if self._deaths >= DEATH_LIMIT else self._first_delay * 2 ** (self._deaths - 1)


def is_stopped(pid: int) -> bool:
    """Whether a child process has been stopped by a signal such as SIGSTOP."""
    if not hasattr(os, "waitid"):  # macOS before Python 3.13
        return False
    try:
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # it has just exited
        return False


def describe_exit(status: int) -> str:
    """Words for a `Popen.returncode`, to follow the process's name."""
    if status < 0:
        return f"was killed ({signal.strsignal(-status)})"
    return f"exited with status {status}"
