"""A report's data for other programs: a row for each run, or for each line of its metrics."""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ...configs.yaml_text import flow_yaml
from ...tracking.metrics import INFO_PREFIX
from .groups import Group
from .runs import Row, Run

_FORMULA = ("=", "+", "-", "@", "\t", "\r")  # the starts of what a spreadsheet would evaluate


def run_rows(groups: Sequence[Group]) -> list[Row]:
    """Each run's names and results, and then all of its settings by dotted key."""
    runs = [(group, run) for group in groups for run in group.runs]
    names = {name for _, run in runs for name in run.metrics.names}
    info = sorted(name for name in names if name.startswith(INFO_PREFIX))
    return [
        {"run": run.name, "group": group.label, "task": group.task, "variant": group.variant}
        | {"seed": run.config.seed, "stop_reason": run.stop_reason}
        | {counter: run.reached(counter) for counter in ("env_steps", "updates", "seconds")}
        | {"last_return": run.last(), "best_return": run.best()}
        | {name: run.last(name) for name in info}
        | {key: _plain(value) for key, value in run.settings.items()}
        for group, run in runs
    ]


def write_runs(groups: Sequence[Group], path: Path) -> None:
    rows = [
        {key: _cell(one) for key, one in row.items()} | {"run": _folder(row["run"])}
        for row in run_rows(groups)
    ]
    _write(path, [key for row in rows for key in row], rows)


def write_metrics(groups: Sequence[Group], path: Path) -> None:
    """Reads the lines again, one at a time, since they may not fit in memory."""

    def lines(group: Group, run: Run) -> Iterable[Row]:
        place = {"run": _folder(run.name), "group": _cell(group.label), "seed": run.config.seed}
        return (place | row for row in run.stored.stream_metrics())

    runs = [(group, run) for group in groups for run in group.runs]
    names = [name for _, run in runs for name in run.metrics.names]
    _write(path, ["run", "group", "seed", "kind", *names], (r for one in runs for r in lines(*one)))


def _write(path: Path, columns: list[str], rows: Iterable[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        # A live run may have gained a metric since it was read.
        writer = csv.DictWriter(file, list(dict.fromkeys(columns)), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def _plain(value: Any) -> Any:
    """A setting as one value that JSON can hold. A list or a mapping becomes an override's text."""
    is_plain = isinstance(value, str | int | None) or (
        type(value) is float and math.isfinite(value)
    )
    return value if is_plain else flow_yaml(value)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA) else value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _folder(name: str) -> str:
    return f"./{name}" if name.startswith(_FORMULA) else name
