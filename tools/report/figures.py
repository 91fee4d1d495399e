"""A report's figures."""

from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from ...tracking.metrics import ALGORITHM_PREFIX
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


def draw(groups: Sequence[Group]) -> Iterator[tuple[str, Figure]]:
    """Scores for each environment, the runs' health, and the algorithms' own metrics.

    Call it within `STYLE`.
    """
    palette = mpl.color_sequences["tab10" if len(groups) <= 10 else "tab20"]
    painted = [(group, palette[index % len(palette)]) for index, group in enumerate(groups)]
    for env in dict.fromkeys(_env(group) for group in groups):
        own = [one for one in painted if _env(one[0]) == env]
        figure = _figure(own, 3.2)
        for axes, axis in zip(figure.subplots(1, 2, sharey=True), _AXES, strict=True):
            _plot(axes, own, "eval_return", axis)
        figure.axes[0].set_ylabel("evaluation return")
        figure.suptitle(env)
        yield f"Return on {env}", figure
    figure = _figure(painted, 5.2)
    for axes, (metric, title) in zip(figure.subplots(2, 3).flat, _HEALTH.items(), strict=True):
        axes.set_title(title, fontsize=9)
        _plot(axes, painted, metric, "env_steps")
        if metric == "first_q":
            _plot(axes, painted, "discounted_return", "env_steps", "--")
        elif metric != "train_return":
            axes.set_ylim(bottom=0)
    yield "Health", figure
    rows = [row for group in groups for run in group.runs for row in run.rows]
    if names := sorted({name for row in rows for name in row if name.startswith(ALGORITHM_PREFIX)}):
        lines = -(-len(names) // _COLUMNS)
        figure = _figure(painted, 2.6 * lines)
        for place, name in enumerate(names, 1):
            axes = figure.add_subplot(lines, _COLUMNS, place)
            axes.set_title(name.removeprefix(ALGORITHM_PREFIX), fontsize=9)
            _plot(axes, painted, name, "env_steps")
        yield "Algorithm", figure


def _env(group: Group) -> str:
    return group.runs[0].settings["env.id"]


def _figure(painted: Sequence[tuple[Group, Any]], height: float) -> Figure:
    figure = Figure((10, height + 0.2 * len(painted)), layout="constrained")
    figure.legend(
        [Line2D([], [], color=colour) for _, colour in painted],
        [f" {group.label:.120} (n = {len(group.counted)})" for group, _ in painted],
        loc="outside lower center",
        frameon=False,
    )
    return figure


def _plot(
    axes: Any, painted: Sequence[tuple[Group, Any]], metric: str, axis: str, line: str = "-"
) -> None:
    for group, colour in painted:
        if curve := group.curve(metric, axis):
            x, (middle, low, high) = curve
            axes.plot(x, middle, line if len(x) > 1 else "o", color=colour, linewidth=1.3)
            axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set_xlabel(_AXES[axis])
    axes.set_xlim(left=0)
    if axis == "env_steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
