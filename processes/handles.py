"""Handles on processes that we have started, ourselves or through a fork server."""

import contextlib
import functools
import os
import select
import signal
import socket
import struct
import time

import psutil

REPORT = struct.Struct("i")  # from a fork server: a process's id, and then each status of `waitpid`
CHANGES = os.WNOHANG | os.WUNTRACED | os.WCONTINUED
_LOOK_SECONDS = 1.0


class Process:
    """A child of this process. `returncode` is as `subprocess` has it."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.returncode: int | None = None
        self.stopped = False  # by a signal, as of the last `poll`

    @property
    def pid(self) -> int:
        return self._pid

    def poll(self) -> int | None:
        while self.returncode is None and (status := self._next_status()) is not None:
            self.stopped = os.WIFSTOPPED(status)
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout: float = float("inf")) -> int | None:
        """Gives None if it is still alive after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        return self.returncode

    def kill(self) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def _next_status(self) -> int | None:
        try:
            pid, status = os.waitpid(self._pid, CHANGES)
        except ChildProcessError:  # the program ignores SIGCHLD, so no status was kept
            return 0
        return status if pid else None


class ServedProcess(Process):
    """A child of a fork server, which sends `reports` on it.

    It outlives a server that is killed. Nobody then knows how it ends, so that counts as a kill.
    """

    def __init__(self, reports: socket.socket) -> None:
        super().__init__(0)
        self._reports, self._look_at, self._gone = reports, 0.0, False

    def wait_for_fork(self, timeout: float) -> bool:
        """Whether the server has answered or died by then, so that `pid` will not wait."""
        reports = select.poll()
        reports.register(self._reports, select.POLLIN)
        return bool(self._pid or reports.poll(1000 * timeout))

    @property
    def pid(self) -> int:
        """Waits for the fork. Raises ChildProcessError if the server has died before it."""
        if not self._pid:
            if not (report := self._reports.recv(REPORT.size, socket.MSG_WAITALL)):
                raise ChildProcessError("the fork server has died")
            self._pid = REPORT.unpack(report)[0]
        return self._pid

    def _next_status(self) -> int | None:
        _ = self.pid  # that report comes first
        with contextlib.suppress(BlockingIOError):
            if report := self._reports.recv(REPORT.size, socket.MSG_DONTWAIT):
                return REPORT.unpack(report)[0]
        return self._look()

    def _look(self) -> int | None:
        """Asks the system now and then, in case that the server is dead or stopped."""
        if time.monotonic() < self._look_at:
            return None
        self._look_at = time.monotonic() + _LOOK_SECONDS
        state = psutil.STATUS_ZOMBIE
        with contextlib.suppress(psutil.NoSuchProcess):
            state = self._known.status() if self._known.is_running() else state
        was_gone, self._gone = self._gone, state == psutil.STATUS_ZOMBIE
        self.stopped = state == psutil.STATUS_STOPPED
        return signal.SIGKILL if was_gone else None  # a live server has had time to report

    @functools.cached_property
    def _known(self) -> psutil.Process:
        return psutil.Process(self.pid)

    def __del__(self) -> None:
        self._reports.close()
