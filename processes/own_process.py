"""How a process that is all ours, a command or a child, starts up and exits.

Its exit ends the processes that user code has left behind. In somebody else's program, such as a
script that calls `train`, no process is ours but the children that we have started ourselves.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

import psutil

from .logs import in_background

EXIT_SECONDS = 7.0  # for user code to return, once its process has nothing left to save
_KILL_SECONDS = 2.0
_MOST_ZOMBIES = 256
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_owned = _is_child = False
_not_ours: list[psutil.Process] = []


def own_process() -> None:
    """Says that all of this process is ours, so that its exit ends whatever it has started.

    Children that it has already are a shell's, such as the `tee` of `> >(tee log)`.
    """
    global _owned
    _owned = True
    _not_ours[:] = psutil.Process().children()
    adopt_orphans()


def is_owned() -> bool:
    return _owned


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector within this block, and exempts what exists at its end.

    What is imported lives for ever, so collecting it, now or at exit, only costs time.
    """
    gc.disable()
    try:
        yield
    finally:
        if not _is_child:  # its imports are exempt already, and its exit looks for open files
            gc.freeze()
        gc.enable()


def adopt_orphans() -> None:
    """On Linux, keeps even daemons among this process's descendants, as a subreaper."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def signal_at_parents_death(number: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def descendants() -> list[psutil.Process]:
    """The live processes that this one has started, and theirs."""
    found, others = psutil.Process().children(recursive=True), set(_not_ours)
    for child in _not_ours:
        with contextlib.suppress(psutil.Error):
            others.update(child.children(recursive=True))
    dead = set(filter(_is_dead, found))
    # A few may still be waited for by user code. So many are orphans that we have adopted.
    for process in dead if _owned and len(dead) > _MOST_ZOMBIES else ():
        with contextlib.suppress(ChildProcessError):
            os.waitpid(process.pid, os.WNOHANG)
    others |= dead
    return [process for process in found if process not in others]


def _is_dead(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


def lower_priority(niceness: int) -> None:
    """Adds to the niceness of this process and of those that it has started."""
    level = os.getpriority(os.PRIO_PROCESS, 0) + niceness
    for process in [psutil.Process(), *descendants()]:
        with contextlib.suppress(psutil.Error):
            # On Linux, each thread has a priority of its own.
            threads = [one.id for one in process.threads()] if sys.platform == "linux" else []
            for one in threads or [process.pid]:
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, one, level)


def end_descendants() -> None:
    """Kills them, and any that they start meanwhile."""
    deadline = time.monotonic() + _KILL_SECONDS
    while sum(map(_kill, descendants())) and time.monotonic() < deadline:
        time.sleep(0.005)


def _kill(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        # That one ends by itself, once it has removed the shared memory of the others.
        if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
            process.kill()
            return True
    return False


def exit_now(status: int) -> NoReturn:
    """Ends this process and what it has started, from any thread."""
    end_descendants()
    os._exit(status)


def exit_soon(status: int, called_off: threading.Event | None = None) -> None:
    """Ends this process after `EXIT_SECONDS`, unless it has ended by then or that is called off."""

    def enforce() -> None:
        if not (called_off or threading.Event()).wait(EXIT_SECONDS):
            exit_now(status)

    in_background(enforce)


def exit_despite_threads(status: int) -> None:
    """Limits Python's wait at its exit for the threads and processes that user code has left."""
    joined = threading.Event()

    def end_workers() -> None:
        joined.wait()
        time.sleep(EXIT_SECONDS)
        if multiprocessing := sys.modules.get("multiprocessing"):  # which waits for its children
            for child in multiprocessing.active_children():
                if not child.daemon:
                    child.kill()

    _flush_outputs()
    exit_soon(status, joined)
    in_background(end_workers)
    atexit.register(joined.set)  # the exit handlers of user code take the time that they need


def run_and_exit(function: Callable[[], object]) -> NoReturn:
    """A child's life. It exits as Python does, but for taking the modules apart.

    In a fork, that would copy every page that it shares.
    """
    global _owned, _is_child
    _owned = _is_child = True
    _not_ours.clear()
    status = 1
    try:
        function()
        status = 0
    except SystemExit as end:
        if isinstance(end.code or 0, int):
            status = int(end.code or 0)
        else:
            print(end.code, file=sys.stderr)
    except KeyboardInterrupt:
        status = 130
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            threading._shutdown()  # pyright: ignore
            atexit._run_exitfuncs()
            _close_files()
        finally:
            os._exit(status)


def _close_files() -> None:
    gc.collect()
    files = [one for one in gc.get_objects() if issubclass(type(one), io.IOBase)]
    # From the outside in, so that a compressed file writes its end before the one below it closes.
    for file in sorted(files, key=_depth):
        with contextlib.suppress(Exception):  # it may be closed
            file.flush()
            if file.fileno() > 2:
                file.close()
    _flush_outputs()
    ctypes.CDLL(None).fflush(None)  # native code's files


def _flush_outputs() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _depth(file: io.IOBase) -> int:
    """0 for text, 1 for a compressor, 2 for a buffer and 3 for the file itself."""
    if isinstance(file, io.BufferedWriter | io.BufferedRandom):
        return 2
    return 0 if isinstance(file, io.TextIOBase) else 3 if isinstance(file, io.RawIOBase) else 1


# Registered first, so that it runs last: `multiprocessing` hangs on a pool whose workers are dead.
# A child leaves this to its keeper.
atexit.register(lambda: _owned and not _is_child and end_descendants())
