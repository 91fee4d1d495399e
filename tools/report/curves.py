"""Runs as they are read back: their curves, their groups over seeds, and statistics of those."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...configs.goals import GOALS
from ...configs.loading import dotted_values
from ...configs.schema import AGENT_PARTS, Config
from ...core.errors import ConfigError
from ...tracking.run_folder import RunFolder, short_names
from ...tracking.stored_run import StoredRun
from .labels import Unlabelled, differing_keys, label_groups

Row = dict[str, Any]
_RESAMPLES = 2000
_POINTS = 200
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What a report reads from one run folder.

    `rows` are the lines of `metrics.jsonl`, and `starts` those of `provenance.jsonl`.
    """

    name: str
    config: Config
    rows: list[Row]
    summary: Row
    starts: list[Row]
    stored: StoredRun | None = None

    @property
    def notices(self) -> Sequence[str]:
        """They name the files that were not whole."""
        return self.stored.notices if self.stored else ()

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
        rows = [row for row in self.rows if metric in row and kind in (None, row["kind"])]
        points = np.array([(row[axis], row[metric]) for row in rows], float)
        points = points.reshape(-1, 2)
        return np.maximum.accumulate(points[:, 0]), points[:, 1]

    @property
    def last_return(self) -> float | None:
        """The score of the last evaluation, or None if there was none."""
        return self.last("eval_return")

    def best(self, field: str = "eval_return") -> float | None:
        """The best policy's score on episodes that did not choose it, if the summary has one."""
        return self.summary.get(field) if self.summary.get("held_out") else None

    def last(self, metric: str) -> float | None:
        values = self.curve(metric, "env_steps", "evaluation")[1]
        return float(values[-1]) if len(values) else None


class Estimate(NamedTuple):
    """An interquartile mean over runs, with the ends of its 95% confidence interval."""

    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    label: str
    runs: list[Run]

    @property
    def counted(self) -> list[Run]:
        """The runs that enter the statistics.

        Those that failed or have no score yet are left out, unless that is all of them.
        """
        scored = [run for run in self.runs if run.last_return is not None]
        return [run for run in scored if not run.summary.get("error")] or self.runs

    def curve(
        self, metric: str, axis: str, kind: str | None = None
    ) -> tuple[np.ndarray, Estimate] | None:
        """A grid along `axis`, and the metric's estimate at each point. None if no run has it.

        The grid spans the stretch that all runs cover. One that met its goal keeps its last score.
        """
        curves = [(run, *run.curve(metric, axis, kind)) for run in self.counted]
        curves = [one for one in curves if len(one[1])]
        if not curves:
            return None
        is_score = metric == "eval_return" or kind == "evaluation"
        cut = [
            x[-1]
            for run, x, _ in curves
            if not (is_score and run.summary.get("stop_reason") in GOALS)
        ]
        start, end = (
            max(x[0] for _, x, _ in curves),
            min(cut, default=max(x[-1] for _, x, _ in curves)),
        )
        grid = np.unique(np.linspace(min(start, end), end, _POINTS))
        return grid, estimate(np.stack([np.interp(grid, x, y) for _, x, y in curves]))


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean over axis 0, without its lowest and highest quarter (Agarwal et al. 2021)."""
    quarter = len(values) // 4
    return np.sort(values, 0)[quarter : len(values) - quarter].mean(0)


def estimate(values: np.ndarray) -> Estimate:
    """The interquartile mean of `[run, ...]` values, and its 95% percentile bootstrap interval."""
    draws = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    means = [interquartile_mean(values[draw]) for draw in draws[: 1 if len(values) == 1 else None]]
    return Estimate(interquartile_mean(values), *np.percentile(means, [2.5, 97.5], axis=0))


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Reads run folders, each once. A folder of runs, such as a sweep's, stands for all in it."""
    folders: dict[Path, RunFolder] = {}
    for given in map(RunFolder, paths):
        candidates = [given] if given.holds_run() else map(RunFolder, sorted(given.path.glob("*/")))
        if not (found := [folder for folder in candidates if folder.holds_run()]):
            raise ConfigError(f"{given.path} is no run folder, and holds none")
        for folder in found:
            folders.setdefault(folder.path.resolve(), folder)
    names, runs, faults = short_names([folder.path for folder in folders.values()]), [], []
    for name, folder in zip(names, folders.values(), strict=True):
        try:
            runs.append(_read(name, StoredRun(folder)))
        except ConfigError as error:
            faults.append(str(error))
    if not runs:
        raise ConfigError("\n".join(faults))
    for fault in faults:
        _log.warning("leaving out a run: %s", fault)
    return runs


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Groups runs with the same settings, and labels each group by what sets it apart."""
    keys, groups = differing_keys([run.settings for run in runs]), {}
    for run in runs:
        groups.setdefault(repr([run.settings.get(key) for key in keys]), []).append(run)
    labels = label_groups(
        [Unlabelled(alike[0].settings, [run.name for run in alike]) for alike in groups.values()]
    )
    return list(map(Group, labels, groups.values()))


def _read(name: str, stored: StoredRun) -> Run:
    config, rows = stored.config.trained, stored.read_metrics()
    stored.survey(archives=False)
    summary = stored.ending.as_stored() if stored.ending else {}
    return Run(name, config, rows, summary, stored.starts, stored)
