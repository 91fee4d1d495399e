"""The table and the summary of `scripts/bench defaults`, from the results of its runs."""

import csv
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from defaults_tasks import TASKS

from qtroupe.core.readable import readable
from qtroupe.storage.files import write_json
from qtroupe.tools.report.benchmark import Outcome, Scale, compare

# Shares of a task's range, from its random to its reference score.
WORSE, LEVEL, STEADY = 0.1, 0.05, 0.05
BETTER_PEER = "the better peer on each task"
PARTS = ("aside", "tuning", "extra")

Row = dict[str, Any]  # a run's result, with its `side`, `task`, `seed` and `version`
Cells = dict[str, dict[str, dict[str, Any]]]  # by side and task


def outcomes(rows: Iterable[Row], weights: str = "final") -> list[Outcome]:
    return [
        Outcome(row["task"], row["side"], row["seed"], row.get(weights), "error" in row)
        for row in rows
    ]


def scales(tasks: Iterable[str]) -> dict[str, Scale]:
    return {name: Scale(TASKS[name].random, TASKS[name].reference) for name in tasks}


def write_for_report(rows: list[Row], folder: Path) -> None:
    """`scores.csv` and `references.yaml`, which `qtroupe report` takes."""
    with (folder / "scores.csv").open("w", newline="") as file:
        lines = [
            [one["task"], one["side"], one["seed"], one.get("final", "failed")] for one in rows
        ]
        csv.writer(file).writerows([["task", "variant", "seed", "score"], *lines])
    ends = {name: {"random": one.random, "reference": one.reference} for name, one in TASKS.items()}
    write_json(folder / "references.yaml", ends)


def summarise(rows: list[Row], ours: list[str], peers: list[str]) -> dict[str, Any]:
    """Each of `ours` is set against each other side, on the tasks that both have."""
    by_side: dict[str, list[Row]] = {}
    for row in rows:
        by_side.setdefault(row["side"], []).append(row)
    cells = {side: _cells(own) for side, own in by_side.items()}
    if len(peers) > 1 and {*peers} <= {*cells}:
        shared = [task for task in TASKS if all(task in cells[peer] for peer in peers)]
        better = {task: max(peers, key=lambda one: cells[one][task]["score"]) for task in shared}
        chosen = [row for row in rows if better.get(row["task"]) == row["side"]]
        by_side[BETTER_PEER] = [row | {"side": BETTER_PEER} for row in chosen]
    aggregates = {
        side: {part: found for part in PARTS if (found := _aggregate(own, _tasks_of(part, own)))}
        for side, own in by_side.items()
    }
    ratios, worse = {}, {}
    for side, other in itertools.permutations(by_side, 2):
        if side not in ours:
            continue
        for part in PARTS:
            if shared := _tasks_of(part, by_side[side]) & _tasks_of(part, by_side[other]):
                mine, theirs = (
                    _aggregate(by_side[one], shared)["shortfall"] for one in (side, other)
                )
                ratios[f"{side} ÷ {other}, {part}"] = mine / theirs if theirs else None
        if other in cells:
            worse[f"{side} trails {other}"] = _differences(cells[side], cells[other])
    return {"cells": cells, "aggregates": aggregates, "ratios": ratios, "worse": worse}


def _tasks_of(part: str, rows: list[Row]) -> set[str]:
    return {row["task"] for row in rows if TASKS[row["task"]].part == part}


def _cells(rows: list[Row]) -> dict[str, dict[str, Any]]:
    """One side's means over its seeds. `best` is normalised, and None where no run has one."""
    tasks, side = scales(row["task"] for row in rows), rows[0]["side"]
    final, best = (compare(outcomes(rows, weights), tasks).cells for weights in ("final", "best"))
    with_best = {row["task"] for row in rows if "best" in row}
    return {
        task: {
            key: getattr(final[task][side], key)
            for key in ("score", "normalised", "runs", "failed")
        }
        | {"best": best[task][side].normalised if task in with_best else None}
        for task in tasks
    }


def _aggregate(rows: list[Row], tasks: set[str]) -> dict[str, Any]:
    if not tasks:
        return {}
    (found,) = compare(outcomes(rows), scales(sorted(tasks))).aggregates.values()
    iqm = dataclasses.asdict(found.iqm)
    return {"tasks": len(tasks), "shortfall": found.optimality_gap.value, "iqm": iqm}


def _differences(ours: dict[str, Row], theirs: dict[str, Row]) -> dict[str, Any]:
    """How many tasks both have, the lags above `WORSE`, and the tasks where we are not level."""
    lags = {
        one: theirs[one]["normalised"] - ours[one]["normalised"] for one in ours if one in theirs
    }
    return {
        "tasks": len(lags),
        "lags": {task: lag for task, lag in lags.items() if lag > WORSE},
        "behind": [task for task, lag in lags.items() if lag > LEVEL or ours[task]["failed"]],
    }


def describe(report: dict[str, Any]) -> str:
    """The report as Markdown."""
    if not report["runs"]:
        return "There are no results yet."
    parts = _task_table(report["cells"]), _summary_table(report["aggregates"]), _findings(report)
    return "\n\n".join("\n".join(lines) for lines in parts)


def _markdown(heads: list[str], rows: Iterable[list[str]]) -> list[str]:
    head, *lines = (f"| {' | '.join(row)} |" for row in (heads, *rows))
    return [head, "|---" * len(heads) + "|", *lines]


def _task_table(cells: Cells) -> list[str]:
    def text(cell: Row | None) -> str:
        if not cell or cell["failed"] == cell["runs"]:
            return "failed" if cell else ""
        best = "" if cell["best"] is None else f", best {cell['best']:.2f}"
        failed = f", {cell['failed']} of {cell['runs']} failed" if cell["failed"] else ""
        return f"{readable(cell['score'])} ({cell['normalised']:.2f}{best}){failed}"

    rows = [
        [name, part, readable(task.random), readable(task.reference)]
        + [text(own.get(name)) for own in cells.values()]
        for part in PARTS
        for name, task in TASKS.items()
        if task.part == part and any(name in own for own in cells.values())
    ]
    return _markdown(["task", "part", "random", "reference", *cells], rows)


def _summary_table(aggregates: dict[str, dict[str, Any]]) -> list[str]:
    def iqm(value: float, low: float | None, high: float | None) -> str:
        return f"{value:.3f}" + ("" if low is None else f" [{low:.3f}, {high:.3f}]")

    rows = [
        [part, side, str(one["tasks"]), f"{one['shortfall']:.3f}", iqm(**one["iqm"])]
        for part in PARTS
        for side, own in aggregates.items()
        if (one := own.get(part))
    ]
    return _markdown(["part", "side", "tasks", "mean shortfall", "interquartile mean"], rows)


def _findings(report: dict[str, Any]) -> Iterator[str]:
    def listed(lags: dict[str, float]) -> str:
        return ", ".join(f"{task} by {lag:.2f}" for task, lag in lags.items()) or "none"

    for name, ratio in report["ratios"].items():
        yield f"- Shortfall of {name}: {'the other has none' if ratio is None else f'{ratio:.2f}'}."
    for name, one in report["worse"].items():
        share = f"{len(one['lags'])} of {one['tasks']} tasks"
        yield f"- {name} by over {WORSE:.0%} of the range on {share}: {listed(one['lags'])}."
        yield (
            f"  It is ahead, or within {LEVEL:.0%}, on {one['tasks'] - len(one['behind'])} of "
            f"{one['tasks']} tasks. Behind or failed: {', '.join(one['behind']) or 'none'}."
        )
    for side, own in report["cells"].items():
        if lags := {
            k: one["best"] - one["normalised"] for k, one in own.items() if one["best"] is not None
        }:
            behind = {task: lag for task, lag in lags.items() if lag > STEADY}
            yield (
                f"- {side}: the final weights are within {STEADY:.0%} of the range of the best on "
                f"{len(lags) - len(behind)} of {len(own)} tasks. Behind: {listed(behind)}."
            )
        versions = {row["version"] for row in report["runs"] if row["side"] == side}
        yield f"- {side} was run at {' and '.join(sorted(versions))}."
    for row in report["runs"]:
        if "error" in row:
            cause = row["error"].splitlines()[-1]
            yield f"- {row['side']} failed on {row['task']} with seed {row['seed']}: {cause}"
