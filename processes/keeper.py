"""A keeper: the small process between a parent and each of its children.

It forks the child, and tells the parent of its output, its stops and its exit. When the child ends
or the parent dies, it kills all that the child has started. On Linux it is a subreaper, so that
includes daemons. It runs no user code, so nothing can hold it up.
"""

import contextlib
import fcntl
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from . import own_process
from .logs import append_to_log, in_background
from .machine import raise_file_limit
from .watchdog import keep_record

CAN_FORK = sys.platform == "linux"  # Apple's libraries do not work in a fork
TITLE = "qtroupe keeper"
STREAMS = ("stdout", "stderr")
_MOST_FILES = 16
_CHUNK_BYTES, _LINE_BYTES = 2**14, 2000
_BURST_SECONDS = 10  # of a job's `lines_per_second`, which it may print at once
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Job(NamedTuple):
    """What a child does: it calls `function(*files, *arguments)`, and exits."""

    name: str  # in `ps`, and before each line of its output
    function: str  # as `module:name`. Nothing imports the parent's `__main__`.
    files: Sequence[int] = ()  # descriptors, for which it gets its own
    arguments: Sequence[Any] = ()  # as JSON can carry them
    variables: Mapping[str, str] = {}  # laid over the parent's
    directory: str = ""  # by default the parent's
    search_path: Sequence[str] = ()  # `Child` fills it in
    lines_per_second: float = 0  # of its output, which the parent prints. 0 leaves that alone.
    log: str = ""  # gets all of that output
    own_group: bool = True  # so that a terminal's signals do not reach it
    last_signal: int = signal.SIGKILL  # that it gets when the parent dies
    ends_orphans: bool = True  # also those that have left its group

    @classmethod
    def command(cls, command: Sequence[object], outputs: Sequence[int], **options: Any) -> "Job":
        """The job of running a program, with `outputs` as its standard output and error."""
        return cls("command", f"{__name__}:execute", outputs, list(map(str, command)), **options)


def execute(output: int, errors: int, *command: str) -> NoReturn:
    os.dup2(output, 1)
    os.dup2(errors, 2)
    os.execvp(command[0], command)


def interpreter(search_path: Sequence[str], call: str) -> list[str]:
    """The command for a new interpreter that makes a call in this module."""
    code = f"import sys; sys.path[:] = {search_path!a}; from {__name__} import *; {call}"
    return [sys.executable, "-P", "-c", code]


def main() -> NoReturn:
    """A new interpreter's life as a spare. Its standard input is the socket to its parent."""
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a job's file would become an output
        os.set_inheritable(null, True)
    link = socket.socket(fileno=os.dup(0))
    os.dup2(null, 0)
    os.close(null)
    raise_file_limit()
    keep(link)


def keep(link: socket.socket) -> NoReturn:
    """The whole life of a spare. It never returns into the code that it was forked from."""
    try:
        _, files, _, _ = socket.recv_fds(link, 1, _MOST_FILES)
        with link.makefile("rb") as lines:
            line = lines.readline()
        if line.endswith(b"\n"):  # else the parent has no job for it
            _Keeper(link, Job(**json.loads(line))._replace(files=files)).run()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)


class _Keeper:
    def __init__(self, link: socket.socket, job: Job) -> None:
        self._link, self._job, self._telling = link, job, threading.Lock()

    def run(self) -> None:
        job = self._job
        _show_as(TITLE)
        if job.own_group:
            os.setpgid(0, 0)
        if job.ends_orphans:
            own_process.adopt_orphans()
        if hasattr(fcntl, "F_SETSIG"):  # Linux continues a stopped keeper when the parent hangs up
            fcntl.fcntl(self._link, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self._link, fcntl.F_SETSIG, signal.SIGCONT)
            fcntl.fcntl(self._link, fcntl.F_SETFL, os.O_ASYNC)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        pipes = {stream: os.pipe() for stream in STREAMS if job.lines_per_second}
        if not (pid := os.fork()):
            self._link.close()
            _become_child(job, pipes.values())

        for number in _IGNORED:  # a scheduler may signal every process of a job
            signal.signal(number, signal.SIG_IGN)
        for file in (*job.files, *(end for _, end in pipes.values())):
            os.close(file)
        with contextlib.suppress(OSError):  # the child does this too, and may have been first
            os.setpgid(pid, pid if job.own_group else os.getpgid(0))
        self._tell("pid", pid)
        relays = [in_background(self._relay, pipe, name) for name, (pipe, _) in pipes.items()]
        in_background(self._watch_parent, pid)
        status = self._wait_for(pid)
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):  # none is left
            _reap()
            own_process.end_descendants()
            _reap()
        for relay in relays:
            relay.join(1)
        self._tell("returncode", status)

    def _wait_for(self, child: int) -> int:
        """Reports the child's stops, and returns its status. It reaps any orphan meanwhile."""
        while True:
            pid, status = os.waitpid(-1, os.WUNTRACED | os.WCONTINUED)
            if pid == child and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                return os.waitstatus_to_exitcode(status)
            if pid == child:
                self._tell("stopped", os.WIFSTOPPED(status))

    def _watch_parent(self, child: int) -> None:
        select.select([self._link], [], [])  # a wait in `recv` would suppress that SIGCONT
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, self._job.last_signal)
            os.kill(child, signal.SIGCONT)

    def _relay(self, pipe: int, stream: str) -> None:
        """Logs all output. The parent gets what the job's rate allows, and is never waited for."""
        rate, log = self._job.lines_per_second, self._job.log
        allowed = most = 1 + rate * _BURST_SECONDS
        notice = [f"prints too much to show it all{f'. See {log}' if log else ''}"]
        rest, read_at = b"", time.monotonic()
        while (chunk := os.read(pipe, _CHUNK_BYTES)) or rest:
            with contextlib.suppress(OSError):  # a full disk must not end the run
                if log:
                    append_to_log(Path(log), chunk)
            text, now = rest[:_LINE_BYTES] + (chunk or b"\n"), time.monotonic()
            *lines, rest = text.replace(b"\r", b"\n").split(b"\n")
            allowed, read_at = min(most, allowed + rate * (now - read_at)), now
            lines = list(filter(None, lines))
            shown = [line[:_LINE_BYTES].decode(errors="replace") for line in lines[: int(allowed)]]
            allowed -= len(shown)
            if len(shown) < len(lines):
                shown, notice = shown + notice, []
            if shown and select.select([], [self._link], [], 0)[1]:
                self._tell(stream, shown)
            if 0 < len(chunk) < _CHUNK_BYTES:
                time.sleep(0.005)  # or each `print` would cost a switch of processes

    def _tell(self, kind: str, value: object) -> None:
        with self._telling, contextlib.suppress(OSError):  # the parent has gone
            self._link.sendall(json.dumps([kind, value]).encode() + b"\n")


def _reap() -> None:
    while os.waitpid(-1, os.WNOHANG)[0]:
        pass


def _show_as(title: str) -> None:
    if CAN_FORK:
        from setproctitle import setproctitle

        os.environ["SPT_NOENV"] = "1"  # so that /proc still shows the variables
        setproctitle(title)


def _become_child(job: Job, pipes: Iterable[tuple[int, int]]) -> NoReturn:
    """Takes on the job's surroundings, so that a fork finds what it would after `exec`."""
    if job.own_group:
        os.setpgid(0, 0)
    own_process.signal_at_parents_death(job.last_signal)
    _show_as(f"qtroupe {job.name}")
    for number, (keepers_end, own_end) in enumerate(pipes, 1):
        os.dup2(own_end, number)
        os.close(own_end)
        os.close(keepers_end)
    os.chdir(job.directory)
    os.environ.clear()
    os.environ.update(job.variables)
    if CAN_FORK:
        sys.path[:] = job.search_path
        importlib.invalidate_caches()
        do_job(job.function, job.files, job.arguments)
    for file in job.files:
        os.set_inheritable(file, True)
    call = f"do_job({job.function!a}, {job.files}, {job.arguments!a})"
    os.execv(sys.executable, interpreter(job.search_path, call))


def do_job(function: str, files: Sequence[int], arguments: Sequence[Any]) -> NoReturn:
    """Calls a job's function, and exits. The first of `files` is for the process's `Record`."""
    for file in files:
        os.set_inheritable(file, False)  # or a simulator's own process would hide this one's death
    keep_record(files[0])
    sys.argv = ["qtroupe"]
    # By whole lines, since several processes may share them.
    sys.stdout, sys.stderr = (
        open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    if numpy := sys.modules.get("numpy.random"):  # `random` sees to that by itself
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    own_process.run_and_exit(lambda: pkgutil.resolve_name(function)(*files[1:], *arguments))
