"""A counter in shared memory, by which a child process shows that its Python threads get to run.

A heartbeat lets go of the GIL several times. Beside slow native calls that hold it, it therefore
takes as long as several of them. A beat of this counter needs one turn.
"""

import mmap
import os
from collections.abc import Callable

from .private_files import scratch_file
from .watchdog import AwakeClock

_BYTES = 8


class Pulse:
    """The parent's side. Pass `child_end` to the child, which calls `beater` with it."""

    def __init__(self) -> None:
        self._file, self._clock = scratch_file(), AwakeClock()
        self._file.write(bytes(_BYTES))
        self.child_end = self._file.fileno()
        self._seen, self._seen_at = b"", 0.0

    def silence(self) -> float:
        """Seconds since the last beat, for a caller that asks often."""
        now, count = self._clock(), os.pread(self.child_end, _BYTES, 0)
        if count != self._seen:
            self._seen, self._seen_at = count, now
        return now - self._seen_at

    def close(self) -> None:
        self._file.close()


def beater(child_end: int) -> Callable[[], None]:
    """Returns the function with which a child makes a beat."""
    count = memoryview(mmap.mmap(child_end, _BYTES)).cast("Q")

    def beat() -> None:
        count[0] += 1

    return beat
