"""What counts as one call that does not return."""

import time

import pytest

from qtroupe.core.watchdog import StuckError, raising_if_stuck

# A loop that the watchdog takes for one of qtroupe's own.
OURS = {"__name__": "qtroupe.stand_in"}
exec("def each(calls):\n    for call in calls:\n        call()", OURS)


def test_slow_calls_in_a_row_are_no_fault_however_long_they_take_together():
    finished = []
    with raising_if_stuck(0.5):
        OURS["each"]([lambda: finished.append(time.sleep(0.05))] * 25)
    assert len(finished) == 25


def poll_for_ever():
    while True:
        try:
            time.sleep(0.01)
        except OSError:
            continue


def test_a_call_that_keeps_busy_is_stuck_too():
    with pytest.raises(StuckError, match="in poll_for_ever"), raising_if_stuck(0.2):
        OURS["each"]([poll_for_ever])
