import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest

BENCHMARKS = str(Path(__file__).parents[2] / "scripts/benchmarks")
with mock.patch.object(sys, "path", [BENCHMARKS, *sys.path]):
    races = importlib.import_module("on_policy_races")
    curves = importlib.import_module("on_policy_curves")


def runs(*seconds):
    """A negative time is that of a run which missed the mark."""
    return [{"seconds": abs(one), "reached": one > 0} for one in seconds]


@pytest.mark.parametrize(
    ("peer", "expected"),
    [
        ((20, 35, -40), (3.5, False, "met")),
        ((20, 25, -30), (2.5, False, "missed")),
        ((20, -30, -30), (3, True, "met")),
        ((-20, -20, -20), (2, True, "open")),
    ],
)
def test_a_stopped_peer_gives_a_lower_bound(peer, expected):
    found = races.verdict(runs(8, 10, -5), runs(*peer), 3)
    assert (found["ratio"], found["lower_bound"], found["aim_is"]) == expected


def test_there_is_no_ratio_unless_most_of_our_runs_reach_the_mark():
    assert races.verdict([*runs(8, -5), {"error": "status 1"}], runs(100), 3) == {}


def test_curves_are_binned_by_all_copies_steps_and_held_against_the_peers_interval():
    course = curves.Course("short", "none", 1600)
    curve = curves.binned([(1, 2), (10, 4), (11, 30), (101, -9)], course.steps)
    assert curve == [3, 30, *[None] * 7, -9]
    rows = curves.compare(course, [curve], [[one] * 10 for one in (1, 2, 3)])
    assert [row["lies"] for row in rows] == ["within", "above", "below"]
    assert rows[0]["high"] == pytest.approx(2 + 4.303 / 3**0.5, abs=1e-3)
