"""What a parent can tell about a child process."""

import os
import signal


def is_stopped(pid: int) -> bool:
    """By a signal such as SIGSTOP."""
    if not hasattr(os, "waitid"):  # macOS before Python 3.13
        return False
    try:
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # it has just exited
        return False


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed ({signal.strsignal(-status)})"
    return f"exited with status {status}"
