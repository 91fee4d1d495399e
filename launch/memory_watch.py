"""Warns when a process takes far more memory than was expected, as with a leaking environment."""

import contextlib
import contextvars
import logging
import threading
import time
from typing import Self

import psutil

from ..processes import keeper
from ..processes.own_process import descendants
from .preflight.memory import format_bytes

_TOLERANCE = 3
_SHARE_OF_TIME = 0.002  # finding the children reads every process of the machine
_LEAST_SECONDS = 1.0
_log = logging.getLogger(__name__)


class MemoryWatch:
    """Warns when this process with its children passes 3 times `expected`, and at each doubling.

    A context manager. It looks from a thread of its own, since beside a busy one a look is slow.
    """

    def __init__(self, expected: float, subject: str = "it") -> None:
        self._expected, self._subject = expected, subject
        self._limit, self._closed = _TOLERANCE * expected, threading.Event()

    def __enter__(self) -> Self:
        context = contextvars.copy_context()  # which says whose log it writes to
        threading.Thread(target=context.run, args=[self._watch], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def accept_present_use(self) -> None:
        """Expects at least what is in use now. A GPU's libraries are not part of the estimate."""
        self._expected = max(self._expected, _bytes_in_use())
        self._limit = _TOLERANCE * self._expected

    def _watch(self) -> None:
        cost = 0.0
        while not self._closed.wait(max(_LEAST_SECONDS, cost / _SHARE_OF_TIME)):
            started = time.thread_time()
            self._look()
            cost = time.thread_time() - started

    def _look(self) -> None:
        used = _bytes_in_use()
        if used > self._limit:
            self._limit = 2 * used
            _log.warning(
                "%s uses %s of memory, where %s were expected. Something in it may leak.",
                self._subject,
                format_bytes(used),
                format_bytes(self._expected),
            )


def _bytes_in_use() -> int:
    total = 0
    for process in [psutil.Process(), *descendants()]:
        with contextlib.suppress(psutil.Error):
            if process.name() != keeper.TITLE:  # whose memory is all shared
                total += process.memory_info().rss
    return total
