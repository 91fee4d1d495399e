"""Runs as they are read back: their curves, and their labelled groups over seeds."""

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from ...configs.changes import overlaps
from ...configs.goals import GOALS
from ...configs.schema import AGENT_PARTS, Config
from ...configs.settings import dotted_values
from ...configs.yaml_text import flow_yaml
from ...core.errors import ConfigError
from ...tracking.run_folder import RunFolder, short_names
from ...tracking.stored_run import StoredRun
from ...tracking.sweep_names import grid_keys

Row = dict[str, Any]
_RESAMPLES = 2000
_POINTS = 200
_IGNORED_KEYS = ("seed", "cluster.", "checkpoint.")
_CAUSES = ("algorithm", "env.id")  # from which the defaults of many other keys follow
_FEW_KEYS = 2
_LONGEST_TEXT = 48
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What a report reads from one run folder. `rows` are the lines of `metrics.jsonl`."""

    name: str
    config: Config
    rows: list[Row]
    summary: Row
    stored: StoredRun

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
        x, y = (np.array([row[name] for row in rows], float) for name in (axis, metric))
        return np.maximum.accumulate(x), y

    @property
    def stop_reason(self) -> str:
        return self.summary.get("stop_reason", "not ended")

    def best(self, field: str = "eval_return") -> float | None:
        """The best policy's score on episodes that did not choose it, if the summary has one."""
        return self.summary.get(field) if self.summary.get("held_out") else None

    def last(self, metric: str = "eval_return") -> float | None:
        """A figure of the last evaluation that has it."""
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
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def counted(self) -> list[Run]:
        """The runs that enter the statistics.

        Those that failed or have no score yet are left out, unless that is all of them.
        """
        scored = [run for run in self.runs if run.last() is not None]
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
        ends = [x[-1] for _, x, _ in curves]
        cuts = [x[-1] for run, x, _ in curves if not (is_score and run.stop_reason in GOALS)]
        start, end = max(x[0] for _, x, _ in curves), min(cuts, default=max(ends))
        grid = np.unique(np.linspace(min(start, end), end, _POINTS))
        return grid, estimate(np.stack([np.interp(grid, x, y) for _, x, y in curves]))


def estimate(values: np.ndarray) -> Estimate:
    """The interquartile mean of `[run, ...]` values, and its 95% percentile bootstrap interval.

    That mean leaves out the lowest and the highest quarter (Agarwal et al. 2021).
    """
    ranked, quarter = np.sort(values, 0), len(values) // 4
    middle = ranked[quarter : len(values) - quarter]
    resampled = _resampled_ranks(len(values)) @ ranked / len(middle)
    return Estimate(middle.mean(0), *np.percentile(resampled, [2.5, 97.5], axis=0))


@functools.cache
def _resampled_ranks(runs: int) -> np.ndarray:
    """`[resample, rank]`: how often each rank lies within a resample's middle half."""
    draws = np.sort(np.random.default_rng(0).integers(runs, size=(_RESAMPLES, runs)))
    return np.apply_along_axis(np.bincount, 1, draws[:, runs // 4 : runs - runs // 4], None, runs)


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


def _read(name: str, stored: StoredRun) -> Run:
    config, rows = stored.config.trained, stored.read_metrics()
    stored.survey(archives=False)
    return Run(name, config, rows, stored.ending.as_stored() if stored.ending else {}, stored)


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """The config keys that differ, apart from seed, cluster and checkpoints."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if not key.startswith(_IGNORED_KEYS) and len(_by(runs, [key])) > 1]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Groups runs with the same settings, and labels each group by what sets it apart."""
    differing = differing_keys(runs)
    groups = _by(runs, differing)
    labels = [_label(group, groups, differing) for group in groups]
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        alike = {place: groups[place][0] for place, one in enumerate(labels) if one == label}
        keys = [key for key in _telling_keys([*alike.values()]) if f" {key}=" not in f" {label}"]
        for place in alike if keys else ():
            labels[place] = f"{label}, {_pairs(alike[place], keys)}"
    counts = Counter(labels)  # values may differ only where they were cut
    labels = [one + f" ({place})" * (counts[one] > 1) for place, one in enumerate(labels, 1)]
    return list(map(Group, labels, groups))


def _by(runs: Sequence[Run], keys: Sequence[str]) -> list[list[Run]]:
    """The runs in groups that agree in these settings."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(repr([run.settings.get(key) for key in keys]), []).append(run)
    return list(groups.values())


def _label(group: list[Run], groups: list[list[Run]], differing: list[str]) -> str:
    """A group's point of a sweep's grid, or else its few own settings, or else its name."""
    first, paths = group[0], [PurePath(run.name) for run in group]
    folder = str(paths[0].parent) if len({path.parent for path in paths}) == 1 else "."
    grids = [grid_keys(path.name) for path in paths]
    if keys := _leaves(next(filter(None, grids), []), first, differing):
        return f"{_cut(folder)}: " * (folder != ".") + _pairs(first, keys)
    if 0 < len(differing) <= _FEW_KEYS:
        return _pairs(first, differing)
    if len(paths) == 1 and grids[0] is None:
        return _cut(first.name)
    others = {PurePath(run.name).parent for one in groups if one is not group for run in one}
    if folder != "." and paths[0].parent not in others:
        return _cut(folder)
    if differing:
        return _pairs(first, _telling_keys([one[0] for one in groups])) + ", …"
    return f"{first.config.algorithm.id} on {first.config.env.id}"


def _leaves(grid: list[str], run: Run, differing: list[str]) -> list[str]:
    """The settings that show a grid's keys, of which one may be a section or part of a value."""
    leaves = []
    for key in grid:
        key = key if key in run.settings else key.removesuffix(".id")
        known = key in run.settings or key in differing
        leaves += [key] if known else [one for one in differing if overlaps(one, [key])]
    return list(dict.fromkeys(leaves))


def _telling_keys(runs: Sequence[Run]) -> list[str]:
    """Few keys whose values tell all these runs apart. No two may have the same settings."""
    differing = differing_keys(runs)
    keys = [key for key in _CAUSES if key in differing]
    while len(_by(runs, keys)) < len(runs):
        keys.append(max(differing, key=lambda key: len(_by(runs, [*keys, key]))))
    return keys


def _pairs(run: Run, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={_cut(flow_yaml(run.settings.get(key)))}" for key in keys)


def _cut(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}…{text[-half:]}"
