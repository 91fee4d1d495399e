"""Notices a call that does not return, and shows its stack.

A watchdog's thread looks at the watched thread's stack, and keeps one stamp: when the call that is
under way began. The watched thread does nothing for it, so a step of a microsecond pays nothing.
A call is stuck once its stamp has stood still for too long. A child's parent reads the stamp, and
so also notices native code that holds the GIL. Without a parent of ours, the thread itself does.
"""

import contextlib
import faulthandler
import itertools
import logging
import math
import os
import re
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import BinaryIO, Self

from ..core.errors import CrashError
from .logs import in_background

IMPORT_SECONDS = 60.0  # of importing, which do not count: torch is slow to load on a busy machine
_LOOKS_PER_LIMIT = 10
_LONGEST_WAIT, _LONGEST_GAP = 1.0, 2.0
_TRIES_UNTOLD = 10
_DEBUGGERS = ("bdb", "pydevd", "_pydevd")
_STORAGE = "qtroupe.storage.archive"  # a slow disk is no reason to lose what is being saved
_STACK_SIGNAL, _RAISE_SIGNAL = signal.SIGUSR1, signal.SIGUSR2
_STACK = re.compile(r"(?:Stack|Current thread \w+).* \(most recent call first\):\n((?:  .*\n)+)")
_STACK_SECONDS = 2.0
_SHOWN_FRAMES = 12
_STAMP = struct.Struct("d")
_own_record: int | None = None  # in a child
_log = logging.getLogger(__name__)


class StuckError(CrashError):
    """One call has outlasted `cluster.timeout`. The message holds its stack."""


def describe_stuck(limit: float) -> str:
    return f"stuck in one call for over {limit:g} s (cluster.timeout)"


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


class CallTimer:
    """Times a call by something that changes with each new one, such as a stamp."""

    def __init__(self) -> None:
        self._clock, self._call, self._since = AwakeClock(), object(), 0.0

    def age(self, call: object) -> float:
        """The seconds awake for which it has been given this same `call`."""
        now = self._clock()
        if call != self._call:
            self._call, self._since = call, now
        return now - self._since


class Record:
    """A file in which a child keeps its stamp, and then any stacks, as its parent reads it."""

    def __init__(self, file: BinaryIO) -> None:
        file.write(_STAMP.pack(0))
        self.fileno, self.close = file.fileno, file.close

    def call_began_at(self) -> float:
        """The child's stamp, or 0 while no watchdog keeps it."""
        return _STAMP.unpack(os.pread(self.fileno(), _STAMP.size, 0))[0]

    def stack(self, live_pid: int) -> str:
        """The child's last stack, worded to end a message. One that is alive is asked for it."""
        if live_pid:
            known, deadline = len(self._stacks()), time.monotonic() + _STACK_SECONDS
            with contextlib.suppress(ProcessLookupError):
                os.kill(live_pid, _STACK_SIGNAL)
            while len(self._stacks()) == known and time.monotonic() < deadline:
                time.sleep(0.02)
            time.sleep(0.05)  # it writes line by line
        if not (stacks := self._stacks()):
            return ""
        return ", at:\n" + "\n".join(reversed(stacks[-1].splitlines()[:_SHOWN_FRAMES]))

    def _stacks(self) -> list[str]:
        return _STACK.findall(os.pread(self.fileno(), 2**20, _STAMP.size).decode(errors="replace"))


def keep_record(descriptor: int) -> None:
    """In a child, takes on its `Record`. It writes its stack there at a crash, or when asked."""
    global _own_record
    faulthandler.enable(descriptor)
    faulthandler.register(_STACK_SIGNAL, descriptor, all_threads=False)
    if _own_record:  # of the process that this one is a fork of
        os.close(_own_record)
    _own_record = descriptor


class Watchdog:
    """A context manager that watches the functions which its block calls, for calls out of qtroupe.

    Each call has `limit` seconds of its own, so many slow ones in a row are no fault. `on_stuck`
    and `on_look` run in the watchdog's thread. With no `on_stuck`, the parent gets the stamp.
    """

    def __init__(
        self,
        limit: float,
        on_stuck: Callable[[StuckError], None] | None = None,
        on_look: Callable[[], None] = lambda: None,
    ) -> None:
        self.under_way: tuple[float, str] | None = None
        """While the block's function takes long: the age of its call out, and the line reached."""
        self._limit, self._on_stuck, self._on_look = limit, on_stuck, on_look
        self._interval = min(_LONGEST_WAIT, limit / _LOOKS_PER_LIMIT)
        self._closed, self._import_seconds = threading.Event(), 0.0

    def __enter__(self) -> Self:
        self._watched = threading.get_ident()
        self._outside = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        self._publish(time.monotonic())
        self._thread = in_background(self._watch)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        self._publish(0)
        self.under_way, self._outside = None, set()

    def _watch(self) -> None:
        # The timers hold frames, which keeps a later call from getting the same identity.
        function_timer, call_timer, stamp_timer, stamp = CallTimer(), CallTimer(), CallTimer(), 0.0
        while not self._closed.wait(self._interval):
            self._on_look()
            frames = traceback.walk_stack(sys._current_frames()[self._watched])
            stack = [frame for frame, _ in frames if frame not in self._outside]
            modules = set(map(_module, stack))
            if any(module.startswith(_DEBUGGERS) for module in modules):
                stack = []
            age = call_timer.age(_outermost_call(stack) or object())
            is_long = function_timer.age(stack[-1] if stack else object()) > 0
            self.under_way = (age, _place(stack[0])) if is_long else None
            if not age or self._excuses(modules):
                self._publish(stamp := time.monotonic())
            if stamp_timer.age(stamp) > self._limit and self._on_stuck:
                lines = "".join(traceback.format_stack(stack[0], min(len(stack), _SHOWN_FRAMES)))
                self._on_stuck(StuckError(f"{describe_stuck(self._limit)}, at:\n{lines.rstrip()}"))

    def _excuses(self, modules: set[str]) -> bool:
        if "importlib._bootstrap" in modules:
            self._import_seconds += self._interval
            if self._import_seconds < IMPORT_SECONDS:
                return True
        return _STORAGE in modules or self._limit == math.inf

    def _publish(self, stamp: float) -> None:
        if _own_record and not self._on_stuck:
            os.pwrite(_own_record, _STAMP.pack(stamp), 0)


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
        signal.pthread_kill(watched, _RAISE_SIGNAL)

    def receive(*_: object) -> None:
        if errors:
            raise errors.pop()

    watched, former = threading.get_ident(), signal.signal(_RAISE_SIGNAL, receive)
    try:
        with Watchdog(limit, send, on_look):
            yield
    finally:
        signal.signal(_RAISE_SIGNAL, former or signal.SIG_DFL)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})"


def _outermost_call(stack: list[FrameType]) -> object:
    """The oldest call out of qtroupe, if any, in a stack whose innermost frame is first.

    That is the frame that it has made, or for native code the caller and its instruction.
    """
    ours = [_module(frame).startswith("qtroupe.") for frame in stack]
    for i in reversed(range(len(stack) - 1)):
        if ours[i + 1] and not ours[i]:
            return stack[i]
    return (stack[0], stack[0].f_lasti) if ours and ours[0] else None
