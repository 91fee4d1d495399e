"""Spare processes: started first, as a fork or a new interpreter, and given their job afterwards.

A job is a function with a command line, variables, a directory and open files, so that it finds
what it would have found after `exec`. Nothing imports the parent's `__main__`.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import json
import os
import pkgutil
import socket
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from .handles import Process
from .machine import ONE_THREAD, open_files, raise_file_limit
from .own_process import TAGS
from .private_files import private

# Apple's libraries do not work in a fork.
CAN_FORK = sys.platform == "linux"
_LINK = 3  # a new interpreter's descriptor
_ROOM = " " * 256  # in its command line and its tags, for those of its forks
_MOST_FILES = 16
_ready: list["Spare"] = []
_has_job = False


class Spare:
    """A process that waits for its job on `link`, and ends if that closes first."""

    def __init__(self, process: Process, link: socket.socket) -> None:
        self.process, self.link = process, link

    def run(
        self,
        function: str,
        arguments: Sequence[str | int],
        variables: Mapping[str, str] | None = None,
        output: int | None = None,
        directory: Path | None = None,
    ) -> Process:
        """Has it call `module:function`, with `arguments` in `sys.argv`.

        Each int among them is a file descriptor, for which it gets its own. `variables` are laid
        over this process's, `output` replaces its standard output and error, and `directory` its
        working directory.
        """
        directory = directory or working_directory()
        job = {
            "function": function,
            "arguments": arguments,
            "variables": _variables(directory) | dict(variables or {}),
            "directory": str(directory),
            "search_path": _search_path(directory),
        }
        files = [one for one in (*arguments, output) if isinstance(one, int)]
        with self.link, contextlib.suppress(ConnectionError):  # its status tells that it died
            socket.send_fds(self.link, [b" "], files)
            self.link.sendall(json.dumps(job).encode() + b"\n")
        return self.process


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Our end, which no fork inherits, and a child's. They block, whatever user code has set."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return private(pair[0]), pair[1]


def working_directory() -> Path:
    """This process's, or the root if that has been deleted."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return Path("/")


def new_interpreter(own_group: bool) -> Spare:
    """A spare that has nothing of this process: no module, and no lock of another thread."""
    ours, theirs = socket_pair()
    variables, path = _variables(here := working_directory()), _search_path(here)
    code = f"import sys; sys.path[:] = {path!a}; from {__name__} import main; main()"
    with theirs:
        pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-c", code, _ROOM],
            variables | {TAGS: variables.get(TAGS, "") + _ROOM},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), _LINK),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                *((os.POSIX_SPAWN_OPEN, n, os.devnull, os.O_WRONLY, 0) for n in _closed_outputs()),
            ],
            **({"setpgroup": 0} if own_group else {}),  # pyright: ignore
        )
    return Spare(Process(pid), ours)


def fork_spares(count: int) -> None:
    """Forks spares for `take_spare`. Call it while this process has no thread and no user code."""
    for _ in range(count * CAN_FORK):
        ours, theirs = socket_pair()
        if not (pid := os.fork()):
            _ready.clear()
            do_job(theirs)
        theirs.close()
        _ready.append(Spare(Process(pid), ours))


def dismiss_spares() -> None:
    """Ends those that nobody has taken."""
    while _ready:
        spare = _ready.pop()
        spare.link.close()
        spare.process.kill()
        spare.process.wait()


def take_spare() -> Spare:
    """A child in this process's group: one that was forked ahead, or else a new interpreter."""
    return _ready.pop() if _ready else new_interpreter(own_group=False)


def has_job() -> bool:
    """Whether this process was a spare."""
    return _has_job


def main() -> NoReturn:
    for inherited in open_files():
        if inherited > _LINK:
            with contextlib.suppress(OSError):
                os.close(inherited)
    raise_file_limit()  # a fork server has a file for each of its forks
    do_job(socket.socket(fileno=_LINK))


def do_job(link: socket.socket) -> NoReturn:
    """The whole life of a spare. It never returns into the code that it was forked from."""
    status = 1
    try:
        if function := _receive(link):
            pkgutil.resolve_name(function)()
        status = 0
    except SystemExit as end:
        if not isinstance(status := end.code or 0, int):
            print(status, file=sys.stderr)
            status = 1
    except KeyboardInterrupt:
        status = 130
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            _tidy_up()
        finally:
            os._exit(status if isinstance(status, int) else 1)


def _closed_outputs() -> list[int]:
    """The standard streams that this program lacks. A job's files must not get their numbers."""
    return [n for n, stream in ((1, sys.__stdout__), (2, sys.__stderr__)) if stream is None]


def _search_path(directory: Path) -> list[str]:
    """With this, a process finds the same modules, such as a script's own."""
    paths = {str(entry): directory / entry for entry in sys.path}
    # An entry that is no file is an import hook's, such as that of an editable install.
    return [str(path) if os.path.exists(path) else entry for entry, path in paths.items()]  # noqa: PTH110


def _variables(directory: Path) -> dict[str, str]:
    """PYTHONPATH is for what user code starts. It cannot hold a folder with a colon in its name."""
    path = os.pathsep.join(entry for entry in _search_path(directory) if os.pathsep not in entry)
    return os.environ | ONE_THREAD | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}


def _receive(link: socket.socket) -> str | None:
    """Takes on a job's surroundings, and gives its function."""
    global _has_job
    with link, link.makefile("rb") as lines:
        _, files, _, _ = socket.recv_fds(link, 1, _MOST_FILES)
        if not (line := lines.readline()).endswith(b"\n"):
            return None
    job, _has_job = json.loads(line), True
    for file in files:
        os.set_inheritable(file, False)  # or a simulator's own process would hide this one's death
    sys.argv = ["qtroupe"]
    sys.argv += [one if isinstance(one, str) else str(files.pop(0)) for one in job["arguments"]]
    for output in files:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
    os.chdir(job["directory"])
    os.environ.clear()
    os.environ.update(job["variables"])
    sys.path[:] = job["search_path"]
    importlib.invalidate_caches()
    if numpy := sys.modules.get("numpy.random"):  # `random` sees to that by itself
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if CAN_FORK:
        _show_as(sys.argv, os.environ.get(TAGS, ""))
    return job["function"]


def _show_as(command: list[str], tags: str) -> None:
    """Rewrites what `ps` and `Tag` read of this process, which is still what `exec` left there."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start, middle, _, end = map(int, fields[45:49])  # of the arguments, and of the variables
    if not start:  # a sandbox keeps them to itself
        return
    _overwrite(start, middle - start - 1, "\0".join(command), b"\0")
    before, name, rest = ctypes.string_at(middle, end - middle).partition(f"{TAGS}=".encode())
    if name:
        _overwrite(middle + len(before + name), rest.index(0), tags, b" ")


def _overwrite(address: int, room: int, text: str, padding: bytes) -> None:
    ctypes.memmove(address, os.fsencode(text).ljust(room, padding), room)


def _tidy_up() -> None:
    """Python's exit, but for taking the modules apart, which would copy every shared page."""
    threading._shutdown()  # pyright: ignore
    atexit._run_exitfuncs()
    gc.collect()
    files = [one for one in gc.get_objects() if issubclass(type(one), io.IOBase)]
    # From the outside in, so that a compressed file writes its end before the one below it closes.
    for file in sorted(files, key=_depth):
        with contextlib.suppress(Exception):  # it may be closed
            file.flush()
            if file.fileno() > 2:
                file.close()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)  # native code's files


def _depth(file: io.IOBase) -> int:
    """0 for text, 1 for a compressor, 2 for a buffer and 3 for the file itself."""
    if isinstance(file, io.BufferedWriter | io.BufferedRandom):
        return 2
    return 0 if isinstance(file, io.TextIOBase) else 3 if isinstance(file, io.RawIOBase) else 1
