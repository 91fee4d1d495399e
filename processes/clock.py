"""A clock for time limits, which a paused process must not use up."""

import time

_LONGEST_GAP = 2.0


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
