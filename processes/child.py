"""A child process as its parent sees it: how it is started, watched, ended and restarted.

A child begins as a *spare*: a fork or a new interpreter that waits for a job on a socket. The spare
then becomes the child's keeper, and reports on that socket.
"""

import contextlib
import fcntl
import json
import math
import os
import select
import signal
import socket
import stat
import subprocess
import sys
import termios
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import psutil

from . import keeper
from .keeper import Job
from .machine import ONE_THREAD
from .private_files import private, scratch_file
from .user_code import working_directory
from .watchdog import CallTimer, Record, describe_stuck

FROZEN_SECONDS = 5.0  # after which a child that a signal has stopped counts as dead
DEATH_LIMIT = 5  # in a row
_MOST_UNREAD = 2**14  # of the 64 KiB that a pipe holds
_spares: list[tuple[socket.socket, Callable[[], object]]] = []  # each with what reaps it


class Child:
    """A process that does `job`. It ends, with all that it has started, when this process does.

    `spare` is the socket of one that a fork server makes. `returncode` is as `subprocess` has it.
    """

    def __init__(self, job: Job, spare: socket.socket | None = None) -> None:
        self.pid = 0  # until it has `started`
        self.returncode: int | None = None
        self.stopped = False  # by a signal
        self.still_seconds = 0.0  # for which it has been stopped or in one call, as of `fault`
        self._job, self._reap = _in_our_surroundings(job), lambda: None
        if spare is None:
            spare, self._reap = _spares.pop() if _spares else _new_interpreter(self._job)
        self._link, self._unread, self._news = spare, b"", select.poll()
        self._news.register(spare, select.POLLIN)
        self._record, self._timer = Record(scratch_file()), CallTimer()
        with contextlib.suppress(ConnectionError):  # `poll` tells that the spare has died
            socket.send_fds(spare, [b" "], [self._record.fileno(), *job.files])
            spare.sendall(json.dumps(self._job._asdict()).encode() + b"\n")

    def started(self, timeout: float = math.inf) -> bool:
        """Waits until it has a `pid`, or until its spare has died."""
        return self._listen(timeout, lambda: bool(self.pid))

    def wait(self, timeout: float = math.inf) -> int | None:
        """Returns its status, or None if it is still alive after `timeout` seconds."""
        self._listen(timeout, lambda: False)
        return self.returncode

    def poll(self) -> int | None:
        return self.wait(0)

    def fault(self, limit: float = math.inf) -> str | None:
        """Words for how it has ended, frozen, or spent `limit` seconds in one call, or else None.

        It keeps time only for a caller that asks every second or so.
        """
        if (status := self.poll()) is not None:
            return describe_exit(status) + self.stack()
        call = self._record.call_began_at()
        self.still_seconds = self._timer.age((self.stopped, call)) * bool(self.stopped or call)
        if self.stopped:
            return "was frozen" if self.still_seconds > FROZEN_SECONDS else None
        if self.still_seconds > limit:
            return f"was {describe_stuck(limit)}{self.stack()}"
        return None

    def stack(self) -> str:
        """Where it is, or where it has crashed, worded to end a message. It is "" if unknown."""
        return self._record.stack(self.pid if self.poll() is None else 0)

    def signal(self, number: int, whole_group: bool = False) -> None:
        """Sends a signal, unless it has ended or not yet started."""
        if self.pid and self.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                (os.killpg if whole_group and self._job.own_group else os.kill)(self.pid, number)

    def end(self, patience: float = 0) -> int:
        """Kills it after `patience` s, waits until nothing of it is left, and gives its status."""
        try:
            self.wait(patience)
        finally:
            self.signal(signal.SIGKILL)
            with contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_WR)  # which continues a keeper that is stopped
            if self.pid:
                self.wait()
            if self.returncode is None:
                self.returncode = -signal.SIGKILL
            self._link.close()
            self._record.close()
            self._reap()
        return self.returncode

    def _listen(self, timeout: float, enough: Callable[[], bool]) -> bool:
        """Takes the keeper's reports until they are `enough` or end. False if time runs out."""
        deadline = time.monotonic() + timeout
        while self.returncode is None and not enough():
            left = max(0, deadline - time.monotonic())
            if not self._news.poll(None if left == math.inf else 1000 * left):
                return False
            received = b""
            with contextlib.suppress(ConnectionError):
                received = self._link.recv(2**16)
            if not received:  # somebody has killed the keeper
                self.signal(signal.SIGKILL, whole_group=True)
                self.returncode = -signal.SIGKILL
            *reports, self._unread = (self._unread + received).split(b"\n")
            for kind, value in map(json.loads, reports):
                if kind in keeper.STREAMS:
                    self._show(kind, value)
                else:
                    setattr(self, kind, value)
        return True

    def _show(self, stream: str, lines: list[str]) -> None:
        text = "".join(f"[{self._job.name}] {line}\n" for line in lines)
        with contextlib.suppress(OSError, ValueError):  # a closed terminal is no reason to fail
            if _unread_bytes(output := getattr(sys, stream)) < _MOST_UNREAD:
                print(text, end="", file=output, flush=True)


class BackOff:
    """Counts the deaths in a row of a child's successors, and doubles the wait before each start.

    A life of `healthy_seconds` forgives the deaths before it.
    """

    def __init__(self, first_delay: float, healthy_seconds: float) -> None:
        self._first_delay, self._healthy_seconds = first_delay, healthy_seconds
        self._deaths = 0.0

    def after_death(self, lived_seconds: float, weight: float = 1.0) -> float | None:
        """Counts a death, and returns the seconds to wait, or None if it keeps dying.

        A death with a `weight` below 1 counts for less.
        """
        self._deaths = weight + (0 if lived_seconds > self._healthy_seconds else self._deaths)
        return None if self._deaths >= DEATH_LIMIT else self._first_delay * 2 ** (self._deaths - 1)


def describe_exit(status: int) -> str:
    """Words for a `returncode`, to follow the process's name."""
    if status < 0:
        return f"was killed ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Our end, which no fork inherits, and a child's. They block, whatever user code has set."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    theirs.setblocking(True)
    return private(ours), theirs


def fork_spares(count: int) -> None:
    """Forks spares for the next children, while this process has no thread and no user code."""
    for _ in range(count * keeper.CAN_FORK):
        ours, theirs = socket_pair()
        if not (pid := os.fork()):
            _spares.clear()
            keeper.keep(theirs)
        theirs.close()
        _spares.append((ours, psutil.Process(pid).wait))


def dismiss_spares() -> None:
    """Ends those that no child has taken."""
    while _spares:
        link, reap = _spares.pop()
        link.close()
        reap()


def _unread_bytes(output: TextIO) -> int:
    """How much of an output waits in a pipe, which would hold this process up once it is full."""
    with contextlib.suppress(OSError, AttributeError):  # it is no file, as in a notebook
        if stat.S_ISFIFO(os.fstat(output.fileno()).st_mode):  # a file would give its length
            return int.from_bytes(fcntl.ioctl(output, termios.FIONREAD, bytes(4)), sys.byteorder)
    return 0


def _new_interpreter(job: Job) -> tuple[socket.socket, Callable[[], object]]:
    """A spare that has nothing of this process: no module, and no lock of another thread."""
    ours, theirs = socket_pair()
    with theirs:
        spare = subprocess.Popen(
            keeper.interpreter(job.search_path, "main()"),
            stdin=theirs.fileno(),
            env=job.variables,
            process_group=0 if job.own_group else None,
        )
    return ours, spare.wait


def _in_our_surroundings(job: Job) -> Job:
    """The job with this process's variables and modules, such as a script's own."""
    directory = Path(job.directory or working_directory() or "/")
    paths = {str(entry): directory / entry for entry in sys.path}
    # An entry that is no file is an import hook's, such as that of an editable install.
    search_path = [str(path) if os.path.exists(path) else entry for entry, path in paths.items()]  # noqa: PTH110
    # PYTHONPATH is for what user code starts. It cannot hold a folder with a colon in its name.
    python_path = os.pathsep.join(entry for entry in search_path if os.pathsep not in entry)
    variables = os.environ | ONE_THREAD | {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1"}
    return job._replace(
        directory=str(directory), search_path=search_path, variables={**variables, **job.variables}
    )
