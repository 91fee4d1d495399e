"""Gives the learner the cores that the other roles leave idle, and hands them back."""

import time
from collections.abc import Callable

_WINDOW_SECONDS = 2.0
_WINDOW_UPDATES = 8
_GAIN = 1.05  # that more threads must bring, to be worth their cores
_MAX_REST = 32  # windows between trials


class ThreadTuner:
    """Tries another thread count now and then, and keeps it if the run goes faster.

    Under a replay ratio, updates per second are the whole run's speed. So a thread that only takes
    a core from the actors shows as a loss.
    """

    def __init__(
        self,
        least: int,
        most: int,
        apply: Callable[[int], None],
        clock: Callable[[], float] = time.monotonic,
        first: int | None = None,
    ) -> None:
        self.threads = self.kept = first or least
        self._least, self._most, self._apply, self._clock = least, most, apply, clock
        self._opened: float | None = None
        self._updates = 0
        self._rate = 0.0
        self._rest = self._rest_left = 2
        self._upward = True

    def count_update(self) -> None:
        now = self._clock()
        if self._opened is None:  # the first update with new threads also builds its kernels
            self._opened, self._updates = now, 0
            return
        self._updates += 1
        if now - self._opened >= _WINDOW_SECONDS and self._updates >= _WINDOW_UPDATES:
            self._judge(self._updates / (now - self._opened))
            self._opened = None

    def _judge(self, rate: float) -> None:
        if self.threads == self.kept:
            self._rate, self._rest_left = rate, self._rest_left - 1
            if self._rest_left <= 0:
                self._upward = self.kept == self._least or (self._upward and self.kept < self._most)
                other = 2 * self.kept if self._upward else self.kept // 2
                self._set(min(max(other, self._least), self._most))
            return
        if rate > self._rate * (_GAIN if self.threads > self.kept else 1 / _GAIN):
            self.kept, self._rest = self.threads, 2
        else:
            self._upward, self._rest = not self._upward, min(4 * self._rest, _MAX_REST)
            self._set(self.kept)
        self._rest_left = self._rest

    def _set(self, threads: int) -> None:
        self.threads = threads
        self._apply(threads)
