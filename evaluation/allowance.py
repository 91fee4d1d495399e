"""How much CPU time a run's evaluations may take."""

import math
import time
from collections.abc import Callable

_SAVED_SECONDS = 10.0  # of allowance that it starts with, and can save up
_NEAR = 0.7  # of the way from the worst score to the goal
_NEAR_FACTOR = 4


class Allowance:
    """CPU seconds that accrue at `cpus` a second, and faster while the goal is near.

    An evaluation may begin when there is no debt, and is never cut short. `first` has the
    shortfalls of a score of 0, which stands in for a bad one where even the first was good.
    """

    def __init__(
        self, cpus: float, first: dict[str, float], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cpus = self._rate = cpus
        self._clock, self._at = clock, clock()
        self._seconds = _SAVED_SECONDS * cpus
        self._worst = {goal: abs(shortfall) for goal, shortfall in first.items()}

    @property
    def allows(self) -> bool:
        self.spend(0)
        return self._seconds >= 0

    def spend(self, seconds: float) -> None:
        now = self._clock()
        earned, self._at = (now - self._at) * self._rate, now
        self._seconds = min(self._seconds + earned - seconds, _SAVED_SECONDS * self._cpus)

    def note(self, shortfalls: dict[str, float]) -> None:
        """Takes by how much the newest score falls short of each of the run's goals."""
        self.spend(0)
        near = False
        for goal, shortfall in shortfalls.items():
            worst = self._worst[goal] = max(shortfall, self._worst.get(goal, -math.inf))
            near |= shortfall <= (1 - _NEAR) * worst
        self._rate = self._cpus * (_NEAR_FACTOR if near else 1)
