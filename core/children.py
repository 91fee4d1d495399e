"""Ends the processes that environments and other user code start and leave behind."""

import atexit
import contextlib
import os
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from typing import NoReturn

import psutil

EXIT_SECONDS = 7.0  # for user code to return, once its process has nothing left to save
TAGS = "QTROUPE_PROCESS_TAGS"
_owned = False
_not_ours: list[psutil.Process] = []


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
    atexit.register(lambda: kill(descendants()))  # after the handlers that user code adds later


def exit_now(status: int) -> NoReturn:
    """Ends this process and what it has started, from any thread."""
    kill(descendants())
    os._exit(status)


def exit_despite_threads(status: int) -> None:
    """Limits Python's wait, once the main thread has ended, for those that user code has left."""
    joined = threading.Event()

    def enforce() -> None:
        threading.main_thread().join()
        if not joined.wait(EXIT_SECONDS):
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            exit_now(status)

    threading.Thread(target=enforce, daemon=True).start()
    atexit.register(joined.set)


@contextlib.contextmanager
def ending_new_children() -> Iterator[None]:
    """Kills the processes that this block leaves behind.

    In somebody else's program that waits for its exit, since it may go on to use them.
    """
    before, former, tag = set(descendants()), os.environ.get(TAGS, ""), Tag()
    if _owned:
        os.environ.update(tag.variables)
    try:
        yield
    finally:
        left = set(descendants()) - before
        if _owned:
            os.environ[TAGS] = former
            kill([*left, *tag.bearers()])
        elif left:
            atexit.register(kill, left)


@contextlib.contextmanager
def leaving_alone(pid: int) -> Iterator[None]:
    """Takes a child and all that it starts out of `descendants`, as another will end them."""
    _not_ours.append(process := psutil.Process(pid))
    try:
        yield
    finally:
        _not_ours.remove(process)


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
