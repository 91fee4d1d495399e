"""What counts as one call that does not return."""

import contextlib
import time

import pytest

from qtroupe.processes.watchdog import StuckError, raising_if_stuck
from qtroupe.storage.archive import Archive, ArchiveSeries
from qtroupe.storage.upgrade import CHECKPOINT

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


def test_a_call_that_catches_the_error_is_still_shown(caplog):
    def retry_whatever_happens():
        deadline = time.monotonic() + 60
        while "in retry_whatever_happens" not in caplog.text and time.monotonic() < deadline:
            with contextlib.suppress(Exception):
                time.sleep(5)

    with contextlib.suppress(StuckError), raising_if_stuck(0.5):
        OURS["each"]([retry_whatever_happens])
    assert "cannot be cut short" in caplog.text


def test_a_slow_disk_is_no_stuck_call(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: time.sleep(0.4))
    series = ArchiveSeries(tmp_path, CHECKPOINT, "id", 1)
    with contextlib.closing(series), raising_if_stuck(0.2):
        series.add(Archive({}, {}))
    assert len(series.paths()) == 1
