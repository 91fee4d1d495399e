"""A pipe that ends a child process when its parent dies, however the parent dies."""

import contextlib
import fcntl
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

from .private_files import private


class Lifeline:
    """The parent's side of that pipe. Use `start`, or give the child `child_end` and `attach` it.

    On Linux the kernel itself kills the child once the parent's end closes. So it also ends a child
    that is stopped, still starting, or inside native code. Unlike `PR_SET_PDEATHSIG`, it reaches a
    whole process group, and does not fire when only the starting thread ends.
    """

    def __init__(self) -> None:
        self.child_end, self._own_end = os.pipe()
        self._own_file = private(open(self._own_end, "wb", 0, closefd=False))  # noqa: SIM115

    def attach(self, pid: int, whole_group: bool = False) -> None:
        """Arms the pipe for the child that now holds `child_end`, or the group that it leads.

        The child must also watch the pipe, in case its parent dies before this call.
        """
        try:
            with contextlib.suppress(ProcessLookupError):  # it has died already
                self._arm(-pid if whole_group else pid, signal.SIGKILL)
        finally:
            os.close(self.child_end)

    def start(
        self, command: Sequence[Any], by: signal.Signals, whole_group: bool, **options: Any
    ) -> subprocess.Popen[Any]:
        """Starts a child that need not watch the pipe, as it is armed before the command runs.

        The child leads a new process group. This takes a real fork, so the parent should be small.
        """
        try:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=[self.child_end],
                process_group=0,
                preexec_fn=lambda: self._arm(-os.getpid() if whole_group else os.getpid(), by),
                **options,
            )
        finally:
            os.close(self.child_end)

    def cut(self) -> None:
        """Closes the parent's end, which ends the child if it is still alive."""
        self._own_file.close()
        os.close(self._own_end)

    def _arm(self, owner: int, by: signal.Signals) -> None:
        fcntl.fcntl(self.child_end, fcntl.F_SETOWN, owner)
        if hasattr(fcntl, "F_SETSIG"):  # Linux
            fcntl.fcntl(self.child_end, fcntl.F_SETSIG, by)
            fcntl.fcntl(self.child_end, fcntl.F_SETFL, os.O_ASYNC)


def exit_with_parent(child_end: int) -> None:
    """Has a thread end the group that this process leads, where the kernel does not."""

    def watch() -> None:
        os.read(child_end, 1)  # returns when the parent's end closes, however it died
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
