"""Runs as a report reads them back."""

import array
import functools
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...configs.schema import AGENT_PARTS, Config
from ...configs.settings import dotted_values
from ...core.errors import ConfigError
from ...tracking.labels import Labels, read_labels
from ...tracking.run_folder import RunFolder, short_names
from ...tracking.stored_run import StoredRun
from ...tracking.summary import yardstick

Row = dict[str, Any]
_log = logging.getLogger(__name__)


class Metrics:
    """The lines of `metrics.jsonl` as numbers alone, in a table for each kind and set of names."""

    def __init__(self, rows: Iterable[Row]) -> None:
        tables: dict[tuple[str, ...], array.array] = defaultdict(lambda: array.array("d"))
        for number, row in enumerate(rows):
            row = dict(row)
            tables[row.pop("kind"), *row].fromlist([number, *row.values()])
        self._tables = {
            key: np.frombuffer(one).reshape(-1, len(key)) for key, one in tables.items()
        }
        self.names = list(dict.fromkeys(name for key in tables for name in key[1:]))

    def columns(self, names: Sequence[str], kind: str | None = None) -> np.ndarray:
        """`[name, line]` for the lines that have all these names, in the file's order."""
        parts = [
            table[:, [0, *(key.index(name, 1) for name in names)]]
            for key, table in self._tables.items()
            if kind in (None, key[0]) and all(name in key[1:] for name in names)
        ]
        lines = np.concatenate(parts) if parts else np.empty((0, 1 + len(names)))
        return lines[np.argsort(lines[:, 0], kind="stable"), 1:].T


@dataclass(frozen=True)
class Run:
    """What a report reads from one run folder."""

    name: str
    config: Config
    metrics: Metrics
    summary: Row
    stored: StoredRun
    labels: Labels = Labels()  # noqa: RUF009
    scored_by: Row = field(default_factory=dict)  # its `yardstick`

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Its config by dotted key, down to each argument of its environments and parts."""
        settings: dict[str, Any] = {}
        for key, value in dotted_values(self.config).items():
            if key in AGENT_PARTS and isinstance(value, dict):
                settings[key], key, value = value["id"], f"{key}.kwargs", value["kwargs"]
            if key.endswith(".kwargs"):
                settings |= {f"{key}.{name}": one for name, one in value.items()}
            else:
                settings[key] = value
        return settings

    def curve(
        self, metric: str, axis: str, kind: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """A metric's `(x, y)` points against an `axis` such as `env_steps`. x never decreases.

        `kind` chooses the lines, for a metric that both kinds have.
        """
        x, y = self.metrics.columns([axis, metric], kind)
        return np.maximum.accumulate(x), y

    @property
    def stop_reason(self) -> str:
        return self.summary.get("stop_reason", "not ended")

    @property
    def failed(self) -> bool:
        return bool(self.summary.get("error"))

    @property
    def task(self) -> str:
        return self.labels.task or self.config.env.id

    @property
    def opponents(self) -> list[str]:
        """Those against whom its returns are earned, if its game has opposed sides."""
        return self.scored_by.get("opponents", [])

    @property
    def leading(self) -> str | None:
        """The figure that says more than its return does, if its game has opposed sides."""
        return self.scored_by.get("metric")

    def reached(self, counter: str) -> float | None:
        (values,) = self.metrics.columns([counter])
        return float(values.max()) if len(values) else None

    def best(self, field: str = "eval_return") -> float | None:
        """The best policy's score on episodes that did not choose it, if the summary has one."""
        return self.summary.get(field) if self.summary.get("held_out") else None

    def last(self, metric: str = "eval_return") -> float | None:
        """A figure of the last evaluation that has it."""
        values = self.curve(metric, "env_steps", "evaluation")[1]
        return float(values[-1]) if len(values) else None


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Reads run folders, each once. A folder of runs, such as a sweep's, stands for all in it."""
    folders: dict[Path, RunFolder] = {}
    for given in map(RunFolder, paths):
        if not (found := [given] if given.holds_run() else given.runs_inside()):
            raise ConfigError(f"{given.path} is no run folder, and holds none")
        for folder in found:
            folders.setdefault(folder.path.resolve(), folder)
    names, runs, faults = short_names([folder.path for folder in folders.values()]), [], []
    for name, folder in zip(names, folders.values(), strict=True):
        try:
            stored = StoredRun(folder)
            config, metrics = stored.config.trained, Metrics(stored.stream_metrics())
            stored.survey(archives=False)
            summary = stored.ending.as_stored() if stored.ending else {}
            labels, scored_by = read_labels(folder), yardstick(config, stored.spec)
            runs.append(Run(name, config, metrics, summary, stored, labels, scored_by))
        except ConfigError as error:
            faults.append(str(error))
    if not runs:
        raise ConfigError("\n".join(faults))
    for fault in faults:
        _log.warning("leaving out a run: %s", fault)
    return runs
