"""Runs as they are read back: their curves, their groups over seeds, and the table of those."""

import functools
import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...configs.changes import overlaps
from ...configs.goals import GOALS
from ...configs.schema import AGENT_PARTS, Config
from ...configs.settings import dotted_values
from ...configs.yaml_text import flow_yaml
from ...core.errors import ConfigError
from ...core.readable import aligned, readable
from ...tracking.metrics import INFO_PREFIX
from ...tracking.run_folder import RunFolder, grid_keys, short_names
from ...tracking.stored_run import StoredRun

Row = dict[str, Any]
_RESAMPLES = 2000
_POINTS = 200
_IGNORED_KEYS = ("seed", "cluster.", "checkpoint.")
_CAUSES = ("algorithm", "env.id")  # from which the defaults of many other keys follow
_FEW_KEYS = 2
_LONGEST_TEXT = 48
METHOD = (
    "Runs that differ only in their seed are a group. Figures are interquartile means, "
    "and brackets their 95% bootstrap intervals, which are too narrow with few seeds. "
    "The best return is the best policy's, on episodes that did not choose it. "
    "Where a run has no such score, `qtroupe eval` gives one."
)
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

    def reached(self, counter: str) -> float | None:
        return max((row[counter] for row in self.rows), default=None)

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
        if not (found := [given] if given.holds_run() else given.runs_inside()):
            raise ConfigError(f"{given.path} is no run folder, and holds none")
        for folder in found:
            folders.setdefault(folder.path.resolve(), folder)
    names, runs, faults = short_names([folder.path for folder in folders.values()]), [], []
    for name, folder in zip(names, folders.values(), strict=True):
        try:
            stored = StoredRun(folder)
            config, rows = stored.config.trained, stored.read_metrics()
            stored.survey(archives=False)
            summary = stored.ending.as_stored() if stored.ending else {}
            runs.append(Run(name, config, rows, summary, stored))
        except ConfigError as error:
            faults.append(str(error))
    if not runs:
        raise ConfigError("\n".join(faults))
    for fault in faults:
        _log.warning("leaving out a run: %s", fault)
    return runs


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """The config keys that differ, apart from seed, cluster and checkpoints."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if not key.startswith(_IGNORED_KEYS) and len(_by(runs, [key])) > 1]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Groups runs with the same settings, and labels each group by what sets it apart.

    That is a sweep's grid, and as few other keys as tell all groups apart. Outside a grid, a group
    that differs in many keys goes by its folder, if it has one to itself.
    """
    differing = differing_keys(runs)
    groups, few = _by(runs, differing), 0 < len(differing) <= _FEW_KEYS
    grids = {run.name: grid_keys(Path(run.name).name) for run in runs}
    grid = dict.fromkeys(key for keys in grids.values() for key in keys or ())
    keys = list(dict.fromkeys(leaf for key in grid for leaf in _leaves(key, runs[0], differing)))
    keys = keys or [key for key in differing if few or key in _CAUSES]
    while len(_by(runs, keys)) < len(groups):
        keys.append(max(differing, key=lambda key: len(_by(runs, [*keys, key]))))

    def label(group: list[Run]) -> str:
        first, path = group[0], Path(group[0].name)
        pairs = ", ".join(f"{key}={_cut(flow_yaml(first.settings.get(key)))}" for key in keys)
        if pairs and (few or grids[first.name]):
            return pairs
        home = path if len(group) == 1 and grids[first.name] is None else path.parent
        if home.name and group == [run for run in runs if Path(run.name).is_relative_to(home)]:
            return _cut(str(home))
        return f"{pairs}, …" if pairs else f"{first.config.algorithm.id} on {first.config.env.id}"

    labels = list(map(label, groups))  # values may differ only where they were cut
    return [
        Group(one + f" ({place})" * (labels.count(one) > 1), group)
        for place, (one, group) in enumerate(zip(labels, groups, strict=True), 1)
    ]


def _by(runs: Sequence[Run], keys: Sequence[str]) -> list[list[Run]]:
    """The runs in groups that agree in these settings."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(repr([run.settings.get(key) for key in keys]), []).append(run)
    return list(groups.values())


def _leaves(key: str, run: Run, differing: list[str]) -> list[str]:
    """The settings that show a grid's key, which may be a section or a part of a value."""
    key = key if key in run.settings else key.removesuffix(".id")
    return [key] if key in run.settings else [one for one in differing if overlaps(one, [key])]


def _cut(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}…{text[-half:]}"


class Rival(NamedTuple):
    """A baseline, with its mean scores on the evaluation episodes of some groups' runs."""

    label: str
    env: str  # the id on which those trained
    metrics: dict[str, float]  # by the names of an evaluation's line


def score_baselines(groups: Sequence[Group], names: Sequence[str]) -> list[Rival]:
    """One for each function, and for each environment on which the groups were scored."""
    from ..baseline import Baseline

    by_env, baselines = defaultdict(list), []
    for group in groups:
        config = group.config
        by_env[repr((config.evaluation_env, config.evaluation.time_limit))].append(group)
    for function in [Baseline(name) for name in dict.fromkeys(names)]:
        for alike in by_env.values():
            configs = [run.config for group in alike for run in group.counted]
            scores = defaultdict(list)
            for config in {(one.seed, one.evaluation.episodes): one for one in configs}.values():
                played = function.score_as_in_run(config)
                scores["eval_return"].append(played.mean_return)
                for name, mean in played.mean_info.items():
                    scores[INFO_PREFIX + name].append(mean)
            means = {name: statistics.fmean(values) for name, values in scores.items()}
            label = function.path.id + f", as for {alike[0].label}" * (len(by_env) > 1)
            baselines.append(Rival(label, alike[0].config.env.id, means))
    return baselines


def group_table(groups: Sequence[Group], baselines: Sequence[Rival] = ()) -> list[list[str]]:
    """The heads, and then a row for each. A figure that chooses the best policy gets columns."""
    chosen = dict.fromkeys(filter(None, (group.config.evaluation.metric for group in groups)))
    heads = [f"{policy} {name}" for name in ("return", *chosen) for policy in ("last", "best")]
    table = [["group", "runs", *heads, "steps", "seconds"]]
    for group in groups:
        runs, own = group.counted, group.config.evaluation.metric
        left_out = len(group.runs) - len(runs)
        scores = [[run.last() for run in runs], [run.best() for run in runs]]
        for name in chosen:
            scores.append([run.last(INFO_PREFIX + name) for run in runs])
            scores.append([run.best("eval_metric") if name == own else None for run in runs])
        count = str(len(runs)) + f" (and {left_out} failed or unscored)" * bool(left_out)
        ends = [[run.reached(counter) for run in runs] for counter in ("env_steps", "seconds")]
        reached = [_over_seeds(values, "{:,.0f}".format) for values in ends]
        table.append([group.label, count, *map(_over_seeds, scores), *reached])
    for baseline in baselines:
        names = ["eval_return", *(INFO_PREFIX + name for name in chosen)]
        cells = [score_text(baseline.metrics.get(name)) for name in names for _ in range(2)]
        table.append([baseline.label, "baseline", *cells, "-", "-"])
    return table


def format_groups(paths: Sequence[Path]) -> str:
    """The table that ends a sweep of these runs."""
    return "\n".join(["", *aligned(group_table(group_runs(read_runs(paths)))), METHOD])


def score_text(score: float | None) -> str:
    return "-" if score is None else readable(score)


def _over_seeds(values: Sequence[float | None], text: Callable[[float], str] = readable) -> str:
    """The estimate over the runs that have a value, with their number if that is not all."""
    if not (known := [value for value in values if value is not None]):
        return "-"
    middle, low, high = (text(float(one)) for one in estimate(np.array(known)))
    some = f" (of {len(known)})" * (len(known) < len(values))
    return (f"{middle} [{low}, {high}]" if low != high else middle) + some
