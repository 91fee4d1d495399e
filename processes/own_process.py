"""Ends the processes that environments and other user code start and leave behind.

They end with the process of ours in which they were started. In somebody else's program, such as a
script that calls `train`, no process is ours but those that we have started ourselves.
"""

import atexit
import contextlib
import gc
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import NoReturn

import psutil

from .handles import Process

EXIT_SECONDS = 7.0  # for user code to return, once its process has nothing left to save
TAGS = "QTROUPE_PROCESS_TAGS"
_owned = False
_not_ours: list[psutil.Process] = []
_own_tags: list["Tag"] = []


class Tag:
    """A random mark that a new process gets in its `variables`, and its descendants inherit.

    Unlike a process group or the tree of parents, it survives `setsid` and a parent's death.
    """

    def __init__(self) -> None:
        self._mark = uuid.uuid4().hex
        self.variables = {TAGS: f"{os.environ.get(TAGS, '')} {self._mark}"}

    def bearers(self) -> Iterator[psutil.Process]:
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if self._mark in process.environ().get(TAGS, "").split():
                    yield process


def own_process() -> None:
    """Says that all of this process is ours, so that its exit ends whatever it has started.

    Children that it has already are a shell's, such as the `tee` of `> >(tee log)`.
    """
    global _owned
    _owned = True
    _not_ours[:] = psutil.Process().children()


def is_owned() -> bool:
    return _owned


def tag_descendants() -> None:
    """In a process of our own, makes its exit also end the daemons that it starts from now on."""
    if _owned:
        _own_tags.append(tag := Tag())
        os.environ.update(tag.variables)


def end_family(process: Process, tag: Tag) -> None:
    """Kills a child that leads a group, with that group and with those that have left it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    kill(tag.bearers())


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector within this block, and exempts what exists at its end.

    What is imported lives for ever, so collecting it, now or at exit, only costs time.
    """
    from .spares import has_job

    gc.disable()
    try:
        yield
    finally:
        if not has_job():  # its imports are exempt already, and its exit looks for open files
            gc.freeze()
        gc.enable()


def exit_now(status: int) -> NoReturn:
    """Ends this process and what it has started, from any thread."""
    _end_descendants()
    os._exit(status)


def exit_despite_threads(status: int) -> None:
    """Limits Python's wait at its exit for the threads and processes that user code has left."""
    joined = threading.Event()

    def enforce() -> None:
        threading.main_thread().join()
        if not joined.wait(EXIT_SECONDS):
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            exit_now(status)
        time.sleep(EXIT_SECONDS)
        if multiprocessing := sys.modules.get("multiprocessing"):  # which waits for its children
            for child in multiprocessing.active_children():
                if not child.daemon:
                    child.kill()

    threading.Thread(target=enforce, daemon=True).start()
    atexit.register(joined.set)


def descendants() -> list[psutil.Process]:
    """The processes that this one has started, and theirs."""
    found, others = psutil.Process().children(recursive=True), set(_not_ours)
    for child in _not_ours:
        with contextlib.suppress(psutil.Error):
            others.update(child.children(recursive=True))
    return [process for process in found if process not in others]


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            # That one ends by itself, once it has removed the shared memory of the others.
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                process.kill()


def _end_descendants() -> None:
    kill([*descendants(), *(process for tag in _own_tags for process in tag.bearers())])


# Registered first, so that it runs last: `multiprocessing` hangs on a pool whose workers are dead.
atexit.register(lambda: _owned and _end_descendants())
os.register_at_fork(after_in_child=_own_tags.clear)
