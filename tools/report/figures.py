"""A report's figures."""

from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from ...configs.yaml_text import flow_yaml
from ...core.figures import MAX_NAMES
from ...tracking.metrics import ALGORITHM_PREFIX, INFO_PREFIX
from .baselines import Baseline
from .curves import Group

STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
_AXES = {"env_steps": "environment steps", "seconds": "seconds"}
_COLUMNS = 3
_HEALTH = {
    "env_steps_per_second": "steps per second",
    "updates_per_second": "updates per second",
    "weight_lag": "actors' weights behind, in updates",
    "sample_age": "age of a sample, in steps",
    "first_q": "first Q (solid), discounted return (dashed)",
    "train_return": "return while exploring",
}


Painted = Sequence[tuple[Group, Any]]  # each with its colour


def draw(
    groups: Sequence[Group], baselines: Sequence[Baseline] = ()
) -> Iterator[tuple[str, Figure]]:
    """For each environment: the scores, the figures from `info`, the losses and the runs' health.

    Call it within `STYLE`.
    """
    painted, envs = _paint(groups), dict.fromkeys(map(_env, groups))
    for env in envs:
        own = [one for one in painted if _env(one[0]) == env]
        rivals = [one for one in baselines if _env(one.groups[0]) == env]
        where = f" on {env}" * (len(envs) > 1)
        yield f"Return on {env}", _returns(own, rivals, env)
        if names := _names(own, INFO_PREFIX):
            yield f"Figures from info on {env}", _info(own, rivals, names)
        yield f"Losses and the algorithm's metrics{where}", _losses(own)
        yield f"Health{where}", _health(own)


def _paint(groups: Sequence[Group]) -> Painted:
    """Each group with its colour, which the same settings have on every environment."""
    variants = [group.label.replace(f"env.id={flow_yaml(_env(group))}", "") for group in groups]
    distinct = list(dict.fromkeys(variants))
    palette = mpl.color_sequences["tab10" if len(distinct) <= 10 else "tab20"]
    if len(distinct) > len(palette):
        palette = list(map(tuple, mpl.colormaps["turbo"](np.linspace(0, 1, len(distinct)))))
    return [
        (one, palette[distinct.index(name)]) for one, name in zip(groups, variants, strict=True)
    ]


def _returns(painted: Painted, baselines: Sequence[Baseline], env: str) -> Figure:
    figure = _figure(painted, 3.2, baselines)
    for axes, axis in zip(figure.subplots(1, 2, sharey=True), _AXES, strict=True):
        _plot(axes, painted, "eval_return", axis)
        _plot_baselines(axes, baselines, "eval_return")
    figure.axes[0].set_ylabel("evaluation return")
    figure.suptitle(env)
    return figure


def _info(painted: Painted, baselines: Sequence[Baseline], names: list[str]) -> Figure:
    figure, panels = _panels(painted, names, baselines)
    for name, axes in panels.items():
        _plot(axes, painted, name, "env_steps", kind="evaluation")
        _plot(axes, painted, name, "env_steps", kind="progress", faint=True)
        _plot_baselines(axes, baselines, name)
    figure.suptitle("in evaluation, and faintly in training")
    return figure


def _losses(painted: Painted) -> Figure:
    figure, panels = _panels(painted, ["loss", *_names(painted, ALGORITHM_PREFIX)])
    for name, axes in panels.items():
        _plot(axes, painted, name, "env_steps")
    return figure


def _health(painted: Painted) -> Figure:
    figure = _figure(painted, 5.2)
    for axes, (metric, title) in zip(figure.subplots(2, 3).flat, _HEALTH.items(), strict=True):
        axes.set_title(title, fontsize=9)
        _plot(axes, painted, metric, "env_steps")
        if metric == "first_q":
            _plot(axes, painted, "discounted_return", "env_steps", "--")
        elif metric != "train_return":
            axes.set_ylim(bottom=0)
    return figure


def _env(group: Group) -> str:
    return group.runs[0].config.env.id


def _names(painted: Painted, prefix: str) -> list[str]:
    rows = [row for group, _ in painted for run in group.runs for row in run.rows]
    return sorted({name for row in rows for name in row if name.startswith(prefix)})[:MAX_NAMES]


def _figure(painted: Painted, height: float, baselines: Sequence[Baseline] = ()) -> Figure:
    lines = [Line2D([], [], color=colour) for _, colour in painted]
    lines += [Line2D([], [], **_baseline_style(index)) for index in range(len(baselines))]
    labels = [f" {group.label:.120} (n = {len(group.counted)})" for group, _ in painted]
    labels += [f" {baseline.label:.120}" for baseline in baselines]
    figure = Figure((10, height + 0.2 * len(lines)), layout="constrained")
    figure.legend(lines, labels, loc="outside lower center", frameon=False)
    return figure


def _panels(
    painted: Painted, names: Sequence[str], baselines: Sequence[Baseline] = ()
) -> tuple[Figure, dict[str, Any]]:
    """A figure with a panel for each metric."""
    rows, columns = -(-len(names) // _COLUMNS), min(len(names), _COLUMNS)
    figure = _figure(painted, 0.2 + 2.4 * rows, baselines)
    panels = {name: figure.add_subplot(rows, columns, at) for at, name in enumerate(names, 1)}
    for name, axes in panels.items():
        axes.set_title(name.partition("/")[2] or name, fontsize=9)
    return figure, panels


def _plot(
    axes: Any,
    painted: Painted,
    metric: str,
    axis: str,
    line: str = "-",
    kind: str | None = None,
    faint: bool = False,
) -> None:
    for group, colour in painted:
        if curve := group.curve(metric, axis, kind):
            x, (middle, low, high) = curve
            style = {"linewidth": 0.8, "alpha": 0.35} if faint else {"linewidth": 1.3}
            axes.plot(x, middle, line if len(x) > 1 else "o", color=colour, **style)
            if not faint:
                axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set_xlabel(_AXES[axis])
    axes.update_datalim([(0, 0)], updatey=False)  # so that it starts at 0, and can still grow
    axes.margins(x=0)
    if axis == "env_steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _plot_baselines(axes: Any, baselines: Sequence[Baseline], metric: str) -> None:
    for index, baseline in enumerate(baselines):
        if metric in baseline.metrics:
            axes.axhline(baseline.metrics[metric], **_baseline_style(index))


def _baseline_style(index: int) -> dict[str, Any]:
    return {"color": "0.25", "linewidth": 1, "linestyle": (0, (6, 2, *(1, 2) * index))}
