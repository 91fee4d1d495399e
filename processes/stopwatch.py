"""Where a role's time goes."""

import time

PREFIX = "seconds/"
WAITING = "waiting"


class Stopwatch:
    """Adds up the seconds that a role spends in each part of its loop.

    It is cheap enough to be always on.
    """

    def __init__(self, *parts: str) -> None:
        # All parts exist from the start, since the heartbeat's thread reads them.
        self.seconds = dict.fromkeys((*parts, WAITING), 0.0)
        self._mark: float | None = None

    def lap(self, part: str) -> None:
        """Charges the time since the previous lap to `part`."""
        now = time.perf_counter()
        self.seconds[part] += now - (self._mark or now)
        self._mark = now

    def counters(self) -> dict[str, float]:
        return {PREFIX + part: seconds for part, seconds in self.seconds.items()}
