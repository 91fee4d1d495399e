"""Finds a call that does not return, by looking at a thread's stack from another thread.

The watched thread does nothing for it, so a step that takes a microsecond pays nothing.
"""

import contextlib
import contextvars
import itertools
import logging
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Self

from ..core.errors import CrashError
from .stacks import SHOWN_FRAMES, STACK_SIGNAL

IMPORT_SECONDS = 60.0  # of importing, which do not count: torch is slow to load on a busy machine
_LOOKS_PER_LIMIT = 10
_LONGEST_WAIT = 1.0
_LONGEST_GAP = 2.0
_TRIES_UNTOLD = 10
_DEBUGGERS = ("bdb", "pydevd", "_pydevd")
_STORAGE = "qtroupe.storage.archive"  # a slow disk is no reason to lose what is being saved
_log = logging.getLogger(__name__)

# A call out of qtroupe: the frame that it made, or for native code the caller and its instruction.
Call = tuple[FrameType, int | None]


class StuckError(CrashError):
    """One call has outlasted `cluster.timeout`. The message holds its stack."""


class AwakeClock:
    """Seconds for which this process has run, for a caller that looks at least every two.

    A longer gap counts as two: the process was stopped, by Ctrl-Z for instance, or held up.
    """

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        gap, self._read_at = now - self._read_at, now
        self._seconds += min(gap, _LONGEST_GAP)
        return self._seconds


class Watchdog:
    """A context manager that watches the functions which its block calls, for calls out of qtroupe.

    Each call has `limit` seconds of its own, so many slow ones in a row are no fault. `on_stuck`
    and `on_look` run in the watchdog's thread. It cannot look while native code holds the GIL.
    """

    def __init__(
        self,
        limit: float,
        on_stuck: Callable[[StuckError], None],
        on_look: Callable[[], None] = lambda: None,
    ) -> None:
        self.under_way: tuple[float, str] | None = None
        """While the block's function takes long: the age of its call out, and the line reached."""
        self._limit, self._on_stuck, self._on_look = limit, on_stuck, on_look
        self._closed, self._clock = threading.Event(), AwakeClock()
        self._since: dict[Call, float] = {}
        self._looked_at = self._import_seconds = 0.0

    def __enter__(self) -> Self:
        self._watched = threading.get_ident()
        self._outside = set(_stack(sys._getframe()))
        context = contextvars.copy_context()  # which says whose log it writes to
        self._thread = threading.Thread(target=context.run, args=[self._watch], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        self.under_way = None
        self._since, self._outside = {}, set()

    def _watch(self) -> None:
        while not self._closed.wait(min(_LONGEST_WAIT, self._limit / _LOOKS_PER_LIMIT)):
            self._on_look()
            if error := self._look():
                self._on_stuck(error)

    def _look(self) -> StuckError | None:
        stack = _stack(sys._current_frames()[self._watched])
        stack = [frame for frame in stack if frame not in self._outside]
        modules = {_module(frame) for frame in stack}
        now = self._time(importing="importlib._bootstrap" in modules)
        if not stack or any(module.startswith(_DEBUGGERS) for module in modules):
            self._since, self.under_way = {}, None
            return None
        # Holding the frames keeps a later call from getting the same identity.
        calls, whole = _calls(stack), (stack[-1], -1)
        is_long = whole in self._since
        self._since = {call: self._since.get(call, now) for call in [*calls, whole]}
        code = stack[0].f_code
        place = f"{code.co_name} ({code.co_filename}:{stack[0].f_lineno})"
        age = max((now - self._since[call] for call in calls), default=0.0)
        self.under_way = (age, place) if is_long else None
        if age <= self._limit or _STORAGE in modules:
            return None
        lines = "".join(traceback.format_stack(stack[0], min(len(stack), SHOWN_FRAMES)))
        return StuckError(
            f"stuck in one call for over {self._limit:g} s (cluster.timeout), at:\n{lines.rstrip()}"
        )

    def _time(self, importing: bool) -> float:
        now = self._clock()
        if importing:
            self._import_seconds = min(IMPORT_SECONDS, self._import_seconds + now - self._looked_at)
        self._looked_at = now
        return now - self._import_seconds


@contextlib.contextmanager
def raising_if_stuck(limit: float, on_look: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Raises StuckError inside a stuck call of this block, where nobody would replace the process.

    That takes a signal, so only the main thread is watched.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    errors: list[StuckError] = []
    tries = itertools.count(1)

    def send(error: StuckError) -> None:
        if next(tries) == _TRIES_UNTOLD:  # it catches the error, or is deep in native code
            _log.warning("%s\nThat call cannot be cut short, so end the process yourself.", error)
        errors[:] = [error]
        signal.pthread_kill(watched, STACK_SIGNAL)

    def receive(*_: object) -> None:
        if errors:
            raise errors.pop()

    watched, former = threading.get_ident(), signal.signal(STACK_SIGNAL, receive)
    try:
        with Watchdog(limit, send, on_look):
            yield
    finally:
        signal.signal(STACK_SIGNAL, former or signal.SIG_DFL)


def _stack(innermost: FrameType | None) -> list[FrameType]:
    frames = []
    while innermost:
        frames.append(innermost)
        innermost = innermost.f_back
    return frames


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _calls(stack: list[FrameType]) -> list[Call]:
    """The calls out of qtroupe that are under way, in a stack whose innermost frame is first."""
    ours = [_module(frame).startswith("qtroupe.") for frame in stack]
    calls: list[Call] = [
        (stack[i], None) for i in range(len(stack) - 1) if ours[i + 1] and not ours[i]
    ]
    return [*calls, (stack[0], stack[0].f_lasti)] if ours and ours[0] else calls
