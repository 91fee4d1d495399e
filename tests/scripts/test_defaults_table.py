import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest

from qtroupe.tools.report.benchmark import compare, read_outcomes, read_scales

BENCHMARKS = str(Path(__file__).parents[2] / "scripts/benchmarks")
with mock.patch.object(sys, "path", [BENCHMARKS, *sys.path]):
    table = importlib.import_module("defaults_table")


def row(side, task, final=None, best=None):
    """From normalised scores. A run with none has failed."""
    low, high = table.TASKS[task].random, table.TASKS[task].reference
    given = {"final": final, "best": best}
    scores = {key: low + one * (high - low) for key, one in given.items() if one is not None}
    run = {"side": side, "task": task, "seed": 0, "version": "1"}
    return run | (scores or {"error": "status 1:\nout of memory"})


ROWS = [
    *(row("new", "pricing", 1.2, 1.2), row("new", "acrobot", 0.7, 0.8), row("new", "pong")),
    *(row("old", "pricing", 0.5, 0.5), row("old", "acrobot", 0.9, 0.9)),
    *(row("a", "pricing", 0.8), row("a", "acrobot")),
    *(row("b", "pricing", 0.1), row("b", "acrobot", 0.4)),
]


def test_the_summary_has_shortfalls_ratios_and_lags():
    summary = table.summarise(ROWS, ["new"], ["a", "b"])
    shortfalls = {side: own["aside"]["shortfall"] for side, own in summary["aggregates"].items()}
    expected = {"new": 0.15, "old": 0.3, "a": 0.6, "b": 0.75, table.BETTER_PEER: 0.4}
    assert shortfalls == pytest.approx(expected)
    assert summary["aggregates"]["new"]["tuning"]["shortfall"] == 1
    assert summary["ratios"]["new ÷ old, aside"] == pytest.approx(0.5)
    assert summary["worse"]["new trails old"]["lags"] == pytest.approx({"acrobot": 0.2})
    text = table.describe(summary | {"runs": ROWS})
    assert "of the best on 1 of 3 tasks. Behind: acrobot by 0.10." in text
    assert "| pong | tuning | -20.2 | 21 | failed |  |" in text
    assert "new failed on pong with seed 0: out of memory" in text


def test_report_reads_the_scores_that_are_written_for_it(tmp_path):
    table.write_for_report(ROWS, tmp_path)
    scales = read_scales(tmp_path / "references.yaml")
    found = compare(read_outcomes([tmp_path / "scores.csv"]), scales)
    assert found.aggregates["a"].optimality_gap.value == pytest.approx(0.6)


def test_a_task_is_level_within_a_twentieth_of_its_range_unless_its_run_failed():
    rows = [row("new", "pricing", 0.76), row("new", "acrobot", 0.74), row("new", "pong")]
    rows += [row("a", "pricing", 0.8), row("a", "acrobot", 0.8), row("a", "pong", 0)]
    text = table.describe(table.summarise(rows, ["new"], ["a"]) | {"runs": rows})
    assert "within 5%, on 1 of 3 tasks. Behind or failed: acrobot, pong." in text
