"""Ctrl-C and SIGTERM as a flag that loops check, so that nothing stops half-way."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DUPLICATE_SECONDS = {signal.SIGINT: 0.1, signal.SIGTERM: 1.0}


class Interrupts:
    """A context manager that catches SIGINT and SIGTERM.

    The first signal sets `caught`. The second raises KeyboardInterrupt at once.
    """

    def __init__(self, on_first: Callable[[], None] = lambda: None) -> None:
        self.caught = False
        self._caught_at = 0.0
        self._on_first = on_first
        self._former: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            self._former = {number: signal.signal(number, self._catch) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._former.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _catch(self, number: int, _: object) -> None:
        if self.caught:
            # Schedulers signal a process both directly and through its parent or group.
            if time.monotonic() - self._caught_at > _DUPLICATE_SECONDS[signal.Signals(number)]:
                raise KeyboardInterrupt
            return
        self.caught, self._caught_at = True, time.monotonic()
        self._on_first()

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Makes even the first signal raise KeyboardInterrupt, within this block."""
        self.caught = True
        yield
        self.caught = False
