"""Keeps the state of a process apart from user code: its arguments and its working directory.

An environment or a module may call `os.chdir`. It is then in that directory whenever it runs, and
all other code stays where the command started.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

Built = TypeVar("Built")


class _Visits(threading.local):
    def __init__(self) -> None:
        self.came_from: list[str | None] = []  # the directory before each open `OwnDirectory`
        self.is_main = threading.current_thread() is threading.main_thread()


_visits = _Visits()
_moved_to: dict[str, str | None] = {}  # by module or environment id


def take_arguments() -> list[str]:
    """Removes this process's arguments from `sys.argv`, where user code would parse them."""
    arguments = sys.argv[1:]
    del sys.argv[1:]
    return arguments


class OwnDirectory:
    """A block that runs where `owner` last moved to, and then goes back.

    Only the main thread is moved, since all threads share one directory.
    """

    def __init__(self, owner: str) -> None:
        self._owner, self._entered = owner, None

    def __enter__(self) -> None:
        if _visits.is_main:
            _visits.came_from.append(here := working_directory())
            own = _moved_to.get(self._owner)
            self._entered = own if own and _move(own) else here

    def __exit__(self, *_: object) -> None:
        if _visits.came_from:
            before, now = _visits.came_from.pop(), working_directory()
            if now != self._entered:
                _moved_to[self._owner] = now
            if now != before:
                _move(before)


def build_afresh(build: Callable[[], Built], modules: Iterable[str] = ()) -> Built:
    """Within an `OwnDirectory`, builds something as a new process would.

    That is from where the command started, or from where importing `modules` led. So each copy of
    an environment finds the same files under the same relative paths.
    """
    if not _visits.came_from:
        return build()
    before, home = working_directory(), _visits.came_from[0]
    start = [home, *filter(None, map(_moved_to.get, modules))][-1]
    _move(start)
    try:
        return build()
    except FileNotFoundError:
        if before == start:
            raise
        _move(before)  # it moves only once in a process, and counts on being there still
        return build()
    finally:
        if working_directory() == home:
            _move(before)


def working_directory() -> str | None:
    try:
        return os.getcwd()  # noqa: PTH109
    except FileNotFoundError:  # it has been deleted
        return None


def _move(directory: str | None) -> bool:
    with contextlib.suppress(OSError):
        if directory:
            os.chdir(directory)
            return True
    return False
