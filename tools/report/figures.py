"""A report's figures. Each is a list of panels, and each panel a few traces for every group."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from ...configs.yaml_text import flow_yaml
from ...core.figures import MAX_NAMES
from ...tracking.metrics import ALGORITHM_PREFIX, INFO_PREFIX
from .curves import Group, Rival

STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "lines.linewidth": 1.3,
}
_AXES = {"env_steps": "environment steps", "seconds": "seconds"}
_COLUMNS = 3
Painted = Sequence[tuple[Group, Any]]  # each with its colour


class Trace(NamedTuple):
    """One metric's curve. `kind` chooses the lines, for a metric that both kinds have."""

    metric: str
    kind: str | None = None
    line: str = "-"
    faint: bool = False


class Panel(NamedTuple):
    title: str
    traces: list[Trace]
    axis: str = "env_steps"
    bottom: float | None = None


_RETURNS = [Panel("evaluation return", [Trace("eval_return")], axis) for axis in _AXES]
_HEALTH = [
    Panel("steps per second", [Trace("env_steps_per_second")], bottom=0),
    Panel("updates per second", [Trace("updates_per_second")], bottom=0),
    Panel("actors' weights behind, in updates", [Trace("weight_lag")], bottom=0),
    Panel("age of a sample, in steps", [Trace("sample_age")], bottom=0),
    Panel(
        "first Q (solid), discounted return (dashed)",
        [Trace("first_q"), Trace("discounted_return", line="--")],
    ),
    Panel("return while exploring", [Trace("train_return")]),
]


def draw(groups: Sequence[Group], baselines: Sequence[Rival] = ()) -> Iterator[tuple[str, Figure]]:
    """For each environment: the scores, the figures from `info`, the losses and the runs' health.

    Call it within `STYLE`.
    """
    painted, envs = _paint(groups), dict.fromkeys(group.config.env.id for group in groups)
    for env in envs:
        own = [one for one in painted if one[0].config.env.id == env]
        rivals = [one for one in baselines if one.env == env]
        where = f" on {env}" * (len(envs) > 1)
        yield f"Return on {env}", _figure(own, _RETURNS, rivals, env)
        if info := [
            Panel(title, [Trace(name, "evaluation"), Trace(name, "progress", faint=True)])
            for name, title in _titles(own, INFO_PREFIX).items()
        ]:
            caption = "in evaluation, and faintly in training"
            yield f"Figures from info on {env}", _figure(own, info, rivals, caption)
        titles = {"loss": "loss"} | _titles(own, "grad_norm") | _titles(own, ALGORITHM_PREFIX)
        losses = [Panel(title, [Trace(name)]) for name, title in titles.items()]
        yield f"Losses and the algorithm's metrics{where}", _figure(own, losses)
        yield f"Health{where}", _figure(own, _HEALTH)


def _paint(groups: Sequence[Group]) -> Painted:
    """Each group with its colour, which the same settings have on every environment."""
    variants = [one.label.replace(f"env.id={flow_yaml(one.config.env.id)}", "") for one in groups]
    distinct = list(dict.fromkeys(variants))
    palette = mpl.color_sequences["tab10" if len(distinct) <= 10 else "tab20"]
    if len(distinct) > len(palette):
        palette = list(map(tuple, mpl.colormaps["turbo"](np.linspace(0, 1, len(distinct)))))
    return list(zip(groups, (palette[distinct.index(one)] for one in variants), strict=True))


def _titles(painted: Painted, prefix: str) -> dict[str, str]:
    """The title of each metric of these groups whose name starts with `prefix`."""
    names = {name for group, _ in painted for run in group.runs for row in run.rows for name in row}
    chosen = sorted(name for name in names if name.startswith(prefix))[:MAX_NAMES]
    return {name: name.partition("/")[2] or name for name in chosen}


def _figure(
    painted: Painted, panels: list[Panel], baselines: Sequence[Rival] = (), caption: str = ""
) -> Figure:
    dashes = [(0, (6, 2, *(1, 2) * index)) for index in range(len(baselines))]
    styles: list[Any] = [{"color": "0.25", "linewidth": 1, "linestyle": one} for one in dashes]
    lines = [Line2D([], [], color=colour) for _, colour in painted]
    lines += [Line2D([], [], **style) for style in styles]
    labels = [f" {group.label:.120} (n = {len(group.counted)})" for group, _ in painted]
    labels += [f" {baseline.label:.120}" for baseline in baselines]
    rows, columns = -(-len(panels) // _COLUMNS), min(len(panels), _COLUMNS)
    figure = Figure((10, 0.8 + 2.3 * rows + 0.2 * len(lines)), layout="constrained")
    figure.legend(lines, labels, loc="outside lower center", frameon=False)
    figure.suptitle(caption)
    by_metric: dict[str, Any] = {}  # panels of one metric share their scale
    for place, panel in enumerate(panels, 1):
        metric = panel.traces[0].metric
        axes = figure.add_subplot(rows, columns, place, sharey=by_metric.get(metric))
        by_metric[metric] = axes
        for baseline, style in zip(baselines, styles, strict=True):
            if metric in baseline.metrics:
                axes.axhline(baseline.metrics[metric], **style)
        _plot(axes, panel, painted)
    return figure


def _plot(axes: Any, panel: Panel, painted: Painted) -> None:
    for metric, kind, line, faint in panel.traces:
        for group, colour in painted:
            if curve := group.curve(metric, panel.axis, kind):
                x, (middle, low, high) = curve
                style = {"linewidth": 0.8, "alpha": 0.35} if faint else {}
                axes.plot(x, middle, line if len(x) > 1 else "o", color=colour, **style)
                if not faint:
                    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set(title=panel.title, xlabel=_AXES[panel.axis], xmargin=0)
    axes.update_datalim([(0, 0)], updatey=False)  # so that it starts at 0, and can still grow
    if panel.bottom is not None:
        axes.set_ylim(bottom=panel.bottom)
    if panel.axis == "env_steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
