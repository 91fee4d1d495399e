"""Groups of runs that differ only in their seed: their names and their curves."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...configs.changes import overlaps
from ...configs.goals import GOALS
from ...configs.schema import Config
from ...configs.yaml_text import flow_yaml
from ...tracking.labels import Labels
from ...tracking.run_folder import grid_keys
from .estimates import Estimate, estimate
from .runs import Run

_POINTS = 200
_IGNORED_KEYS = ("seed", "cluster.", "checkpoint.")
_CAUSES = ("algorithm", "env.id")  # from which the defaults of many other keys follow
_FEW_KEYS = 2
_LONGEST_TEXT = 48
_ONLY = "all runs"  # the variant where there is no other


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed. `variant` is `label` without the task."""

    label: str
    runs: list[Run]
    variant: str = _ONLY

    @property
    def task(self) -> str:
        return self.runs[0].task

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def counted(self) -> list[Run]:
        """The runs that enter the statistics.

        Those that failed or have no score yet are left out, unless that is all of them.
        """
        scored = [run for run in self.runs if run.last() is not None]
        return [run for run in scored if not run.failed] or self.runs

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
        grid, taken = (
            np.linspace(min(start, end), end, _POINTS),
            np.hstack([x for _, x, _ in curves]),
        )
        if is_score and len(taken) <= _POINTS:  # so that the line has each corner
            grid = np.append(grid, taken[(grid[0] <= taken) & (taken <= end)])
        grid = np.unique(grid)
        return grid, estimate(np.stack([np.interp(grid, x, y) for _, x, y in curves]))


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """The config keys that differ, apart from seed, cluster and checkpoints."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if not key.startswith(_IGNORED_KEYS) and len(_by(runs, [key])) > 1]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Groups the runs that have the same labels and settings, and names each group."""
    listed = {run.name: any(run.labels) or "env.id" in _grid(run) for run in runs}
    return [
        *_by_labels([run for run in runs if listed[run.name]]),
        *_by_settings([run for run in runs if not listed[run.name]]),
    ]


def _by_labels(runs: Sequence[Run]) -> list[Group]:
    """Names the groups of sweeps over tasks or variants by their labels and their grid.

    Defaults may follow from the task, so other settings name a group only where those do not do.
    """
    differing, several = differing_keys(runs), len({run.task for run in runs}) > 1
    names = {}
    for run in runs:
        keys = [one for one in _grid_leaves([run], differing) if one != "env.id" or run.labels.task]
        names[run.name] = [run.labels.variant, *_pairs(run, keys)]
    # The same seed twice is the same sweep made again, as after a change of the code.
    if len({(run.task, *names[run.name], run.config.seed) for run in runs}) < len(runs):
        for run in runs:
            names[run.name].insert(0, _cut(os.path.dirname(run.name)))  # noqa: PTH120
    alike: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in runs:
        alike[run.task, ", ".join(filter(None, names[run.name]))].append(run)
    groups = []
    for (_, name), own in alike.items():
        parts = _by(own, keys := differing_keys(own))
        further = [_pairs(part[0], keys[:_FEW_KEYS]) for part in parts]
        variants = _distinct([", ".join(filter(None, [name, *one])) for one in further])
        task = own[0].labels.task or _pairs(own[0], ["env.id"])[0] * (several or not name)
        for variant, part in zip(variants, parts, strict=True):
            groups.append(Group(", ".join(filter(None, [task, variant])), part, variant or _ONLY))
    return groups


def _by_settings(runs: Sequence[Run]) -> list[Group]:
    """Labels each group by the settings that set it apart.

    That is a sweep's grid, and as few other keys as tell all groups apart. Outside a grid, a group
    that differs in many keys goes by its folder, if it has one to itself.
    """
    differing = differing_keys(runs)
    groups, few = _by(runs, differing), 0 < len(differing) <= _FEW_KEYS
    grids = {run.name: grid_keys(Path(run.name).name) for run in runs}
    keys = _grid_leaves(runs, differing) or [key for key in differing if few or key in _CAUSES]
    while len(_by(runs, keys)) < len(groups):
        keys.append(max(differing, key=lambda key: len(_by(runs, [*keys, key]))))

    def label(group: list[Run]) -> str:
        first, path = group[0], Path(group[0].name)
        pairs = ", ".join(_pairs(first, keys))
        if pairs and (few or grids[first.name]):
            return pairs
        home = path if len(group) == 1 and grids[first.name] is None else path.parent
        if home.name and group == [run for run in runs if Path(run.name).is_relative_to(home)]:
            return _cut(str(home))
        return f"{pairs}, …" if pairs else f"{first.config.algorithm.id} on {first.config.env.id}"

    is_one_each = len(groups) == len({run.task for run in runs}) > 1
    labelled = []
    for one, group in zip(_distinct(list(map(label, groups))), groups, strict=True):
        task = _pairs(group[0], ["env.id"])[0]
        variant = ", ".join(part for part in one.split(", ") if part != task)
        labelled.append(Group(one, group, _ONLY if is_one_each else variant or _ONLY))
    return labelled


def _by(runs: Sequence[Run], keys: Sequence[str]) -> list[list[Run]]:
    """The runs in groups that agree in these settings."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(repr([run.settings.get(key) for key in keys]), []).append(run)
    return list(groups.values())


def _grid(run: Run) -> list[str]:
    return [key for key in grid_keys(Path(run.name).name) or () if key not in Labels._fields]


def _grid_leaves(runs: Sequence[Run], differing: list[str]) -> list[str]:
    grid = dict.fromkeys(key for run in runs for key in _grid(run))
    return list(dict.fromkeys(leaf for key in grid for leaf in _leaves(key, runs[0], differing)))


def _pairs(run: Run, keys: Sequence[str]) -> list[str]:
    return [f"{key}={_cut(flow_yaml(run.settings.get(key)))}" for key in keys]


def _distinct(labels: list[str]) -> list[str]:
    """Numbers those that are the same, as when their values differ only where they were cut."""
    return [one + f" ({place})" * (labels.count(one) > 1) for place, one in enumerate(labels, 1)]


def _leaves(key: str, run: Run, differing: list[str]) -> list[str]:
    """The settings that show a grid's key, which may be a section or a part of a value."""
    key = key if key in run.settings else key.removesuffix(".id")
    return [key] if key in run.settings else [one for one in differing if overlaps(one, [key])]


def _cut(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}…{text[-half:]}"
