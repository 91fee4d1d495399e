"""A pipe that ends a child process when its parent dies, however the parent dies."""

import fcntl
import os
import signal


class Lifeline:
    """The parent's side of that pipe. Pass `child_end` to the child, and then call `attach`.

    On Linux the kernel itself kills the child once the parent's end closes. So it also ends a child
    that is stopped, still starting, or inside native code. Unlike `PR_SET_PDEATHSIG`, it reaches a
    whole process group, and does not fire when only the starting thread ends.
    """

    def __init__(self) -> None:
        self.child_end, self._own_end = os.pipe()

    def attach(
        self, pid: int, whole_group: bool = False, by: signal.Signals = signal.SIGKILL
    ) -> None:
        """Arms the pipe for the child that now holds `child_end`, or the group that it leads."""
        try:
            fcntl.fcntl(self.child_end, fcntl.F_SETOWN, -pid if whole_group else pid)
            if hasattr(fcntl, "F_SETSIG"):  # Linux
                fcntl.fcntl(self.child_end, fcntl.F_SETSIG, by)
                fcntl.fcntl(self.child_end, fcntl.F_SETFL, os.O_ASYNC)
        finally:
            os.close(self.child_end)

    def cut(self) -> None:
        """Closes the parent's end, which ends the child if it is still alive."""
        os.close(self._own_end)
