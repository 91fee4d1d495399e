"""A report's figures. A variant has one colour in all of them."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

from ...core.figures import MAX_NAMES
from ...tracking.metrics import ALGORITHM_PREFIX, INFO_PREFIX
from .comparison import STATISTICS, Comparison, Curve
from .groups import Group
from .tables import Rival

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
_MOST_DOTS = 300  # of one group in one panel
MOST_IN_DETAIL = 6  # tasks. With more, each gets one panel of returns.
Colours = dict[str, Any]  # by variant


class Trace(NamedTuple):
    """One metric's curve. `kind` chooses the lines, for a metric that both kinds have."""

    metric: str
    kind: str | None = None
    line: str = "-"
    faint: bool = False
    dots: bool = False


class Panel(NamedTuple):
    title: str
    traces: list[Trace]
    axis: str = "env_steps"
    bottom: float | None = None


_RETURN = [Trace("eval_return", dots=True)]
_REWARD = Panel("reward per step while exploring", [Trace("train_reward")])
_SAMPLE_AGE = Panel("age of a sample, in steps", [Trace("sample_age")], bottom=0)
_LATE_STEPS = Panel("steps that missed their round", [Trace("late_steps")], bottom=0)
_HEALTH = [
    Panel("steps per second", [Trace("env_steps_per_second")], bottom=0),
    Panel("updates per second", [Trace("updates_per_second")], bottom=0),
    Panel("actors' weights behind, in updates", [Trace("weight_lag")], bottom=0),
    _SAMPLE_AGE,
    _LATE_STEPS,
]
_WITHOUT_OPPONENTS = [
    Panel(
        "first Q (solid), discounted return (dashed)",
        [Trace("first_q"), Trace("discounted_return", line="--")],
    ),
    Panel("return while exploring", [Trace("train_return")]),
]


def draw(
    groups: Sequence[Group], colours: Colours, baselines: Sequence[Rival] = ()
) -> Iterator[tuple[str, Figure]]:
    """For each task: the scores, the figures from `info`, the losses and the runs' health.

    Call it within `STYLE`.
    """
    tasks = {one.task: [group for group in groups if group.task == one.task] for one in groups}
    if len(tasks) > MOST_IN_DETAIL:
        for axis, name in _AXES.items():
            yield f"Return on each task, by {name}", _overview(tasks, colours, baselines, axis)
        return
    for task, own in tasks.items():
        rivals = [one for one in baselines if task in one.tasks]
        where = f" on {task}" * (len(tasks) > 1)
        leading = _leading(own)
        for name, traces in leading.items():
            panels = [Panel(name, traces, axis) for axis in _AXES]
            yield f"{name} on {task}", _figure(own, colours, panels, caption=task)
        returns = [Panel(_return_title(own), _RETURN, axis) for axis in _AXES]
        returns += [_REWARD] * (_has_long_episodes(own) and not _are_opposed(own))
        yield f"Return on {task}", _figure(own, colours, returns, rivals, task)
        if info := [
            Panel(
                title, [Trace(name, "evaluation", dots=True), Trace(name, "progress", faint=True)]
            )
            for name, title in _titles(own, INFO_PREFIX).items()
            if title not in leading
        ]:
            caption = "in evaluation, and faintly in training"
            yield f"Figures from info on {task}", _figure(own, colours, info, rivals, caption)
        titles = {"loss": "loss"} | _titles(own, "grad_norm") | _titles(own, ALGORITHM_PREFIX)
        losses = [Panel(title, [Trace(name)]) for name, title in titles.items()]
        yield f"Losses and the algorithm's metrics{where}", _figure(own, colours, losses)
        yield f"Health{where}", _figure(own, colours, _health(own))


def paint(groups: Sequence[Group], comparison: Comparison | None = None) -> Colours:
    compared = comparison.aggregates if comparison else ()
    distinct = list(dict.fromkeys([*(group.variant for group in groups), *compared]))
    palette = mpl.color_sequences["tab10" if len(distinct) <= 10 else "tab20"]
    if len(distinct) > len(palette):
        palette = list(map(tuple, mpl.colormaps["turbo"](np.linspace(0, 1, len(distinct)))))
    return dict(zip(distinct, palette, strict=False))


def _health(groups: Sequence[Group]) -> list[Panel]:
    """Runs on rollouts have late steps, and all others have samples."""
    rollouts = {"late_steps" in run.metrics.names for group in groups for run in group.runs}
    absent = [_LATE_STEPS] * (True not in rollouts) + [_SAMPLE_AGE] * (False not in rollouts)
    panels = [panel for panel in _HEALTH if panel not in absent]
    return panels + _WITHOUT_OPPONENTS * (not _are_opposed(groups))


def _are_opposed(groups: Sequence[Group]) -> bool:
    """Whether all play a game with opposed sides, where the return in training is no progress."""
    return all(group.runs[0].opponents for group in groups)


def _leading(groups: Sequence[Group]) -> dict[str, list[Trace]]:
    """The figures that say more about these groups than their returns do."""
    names = filter(None, (group.runs[0].leading for group in groups))
    return {name: [Trace(INFO_PREFIX + name, "evaluation", dots=True)] for name in names}


def _return_title(groups: Sequence[Group]) -> str:
    met = {", ".join(group.runs[0].opponents) for group in groups}
    if not _are_opposed(groups):
        return "evaluation return"
    return f"return against {met.pop() if len(met) == 1 else 'evaluation.opponents':.50}"


def _has_long_episodes(groups: Sequence[Group]) -> bool:
    """Whether some run ended no episode in most of its progress lines."""
    return any(
        2 * run.metrics.columns(["train_return"]).size < run.metrics.columns(["train_reward"]).size
        for group in groups
        for run in group.runs
    )


def _titles(groups: Sequence[Group], prefix: str) -> dict[str, str]:
    """The title of each metric of these groups whose name starts with `prefix`."""
    names = {name for group in groups for run in group.runs for name in run.metrics.names}
    chosen = sorted(name for name in names if name.startswith(prefix))[:MAX_NAMES]
    return {name: name.partition("/")[2] or name for name in chosen}


def _panels(
    count: int, legend: Sequence[tuple[str, dict[str, Any]]], caption: str, columns: int = _COLUMNS
) -> list[Any]:
    """The empty panels of a new figure. `legend` has each line's label and style."""
    rows, columns = -(-count // columns), min(count, columns)
    figure = Figure((10, 0.8 + 2.3 * rows + 0.2 * len(legend)), layout="constrained")
    if legend:
        lines = [Line2D([], [], **style) for _, style in legend]
        labels = [f" {label:.140}" for label, _ in legend]  # one that starts with _ would be hidden
        figure.legend(lines, labels, loc="outside lower center", frameon=False)
    figure.suptitle(caption)
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _dashed(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    return {
        label: {"color": "0.25", "linewidth": 1, "linestyle": (0, (6, 2, *(1, 2) * index))}
        for index, label in enumerate(dict.fromkeys(labels))
    }


def _figure(
    groups: Sequence[Group],
    colours: Colours,
    panels: list[Panel],
    baselines: Sequence[Rival] = (),
    caption: str = "",
) -> Figure:
    styles = _dashed(one.label for one in baselines)
    legend = [
        (f"{one.label:.120} (n = {len(one.counted)})", {"color": colours[one.variant]})
        for one in groups
    ]
    places = _panels(len(panels), [*legend, *styles.items()], caption)
    by_metric: dict[str, Any] = {}  # panels of one metric share their scale
    for axes, panel in zip(places, panels, strict=True):
        if (first := by_metric.setdefault(metric := panel.traces[0].metric, axes)) is not axes:
            axes.sharey(first)
        for baseline in [one for one in baselines if metric in one.metrics]:
            axes.axhline(baseline.metrics[metric], **styles[baseline.label])
        _plot(axes, panel, groups, colours)
    return places[0].figure


def _overview(
    tasks: dict[str, list[Group]], colours: Colours, baselines: Sequence[Rival], axis: str
) -> Figure:
    """A panel of returns for each task."""
    styles = _dashed(one.function for one in baselines)
    variants = dict.fromkeys(group.variant for own in tasks.values() for group in own)
    legend = [*((one, {"color": colours[one]}) for one in variants), *styles.items()]
    places = _panels(len(tasks), legend, "evaluation return", _COLUMNS + 1)
    for axes, (task, own) in zip(places, tasks.items(), strict=True):
        for baseline in [one for one in baselines if task in one.tasks]:
            axes.axhline(baseline.metrics["eval_return"], **styles[baseline.function])
        name, traces = next(iter(_leading(own).items()), (None, _RETURN))
        title = textwrap.fill(f"{task}: {name}" if name else task, 30)
        _plot(axes, Panel(title, traces, axis), own, colours)
        axes.locator_params(nbins=4)
    return places[0].figure


def _plot(axes: Any, panel: Panel, groups: Sequence[Group], colours: Colours) -> None:
    for metric, kind, line, faint, dots in panel.traces:
        for group in groups:
            if not (curve := group.curve(metric, panel.axis, kind)):
                continue
            (x, (middle, low, high)), colour = curve, colours[group.variant]
            style = {"linewidth": 0.8, "alpha": 0.35} if faint else {}
            axes.plot(x, middle, line if len(x) > 1 else "o", color=colour, **style)
            if not faint and len(group.counted) > 1:
                axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
            if dots:
                taken = np.hstack([run.curve(metric, panel.axis, kind) for run in group.counted])
                shown = taken[:, :: -(-taken.shape[1] // _MOST_DOTS)]
                size, alpha = (12, 1) if len(group.counted) == 1 else (5, 0.5)
                axes.scatter(
                    *shown,
                    size,
                    color=colour,
                    alpha=alpha,
                    linewidth=0,
                    clip_on=False,
                    in_layout=False,
                )
    axes.set(title=panel.title, xlabel=_AXES[panel.axis], xmargin=0)
    axes.update_datalim([(0, 0)], updatey=False)  # so that it starts at 0, and can still grow
    if panel.bottom is not None:
        axes.set_ylim(bottom=panel.bottom)
    if panel.axis == "env_steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_comparison(comparison: Comparison, colours: Colours) -> Iterator[tuple[str, Figure]]:
    """The variants across tasks: their aggregates, their profiles, and their progress."""
    if not comparison.aggregates:
        return
    score = "relative score" if comparison.relative else "normalised score"
    count, aggregates = len(comparison.tasks), comparison.aggregates
    caption = f"{score} on {count} task{'s' * (count > 1)}"
    yield "Aggregate scores", _intervals(comparison, colours, caption)

    legend = [
        (f"{name} (n = {one.runs})", {"color": colours[name]}) for name, one in aggregates.items()
    ]
    (axes,) = _panels(1, legend, caption)
    _steps(axes, {name: one.profile for name, one in aggregates.items()}, colours)
    axes.set(xlabel=score, ylabel="share of runs above it", ylim=(-0.02, 1.02))
    yield "Performance profile", axes.figure

    for title, field, label in [
        ("Learning across tasks", "learning", f"IQM of the {score}"),
        ("Time to the mark", "reaching", "share of runs that reached the mark"),
    ]:
        curves = {name: getattr(one, field) for name, one in aggregates.items()}
        if not (known := [axis for axis in _AXES if any(axis in own for own in curves.values())]):
            continue
        shown = [line for line, own in zip(legend, curves.values(), strict=True) if own]
        for axes, axis in zip(_panels(len(known), shown, caption), known, strict=True):
            _steps(axes, {name: own[axis] for name, own in curves.items() if axis in own}, colours)
            axes.set(xlabel=_AXES[axis], ylabel=label, xscale="log")
            low, high = axes.get_xlim()
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
            axes.xaxis.set_major_formatter(
                lambda x, _: EngFormatter(sep="")(x) if x >= 1 else f"{x:g}"
            )
            axes.xaxis.set_minor_locator(NullLocator())
            if field == "reaching":
                axes.set_ylim(-0.02, 1.02)
        yield title, axes.figure


def _intervals(comparison: Comparison, colours: Colours, caption: str) -> Figure:
    """A panel for each statistic, and in it a row for each variant."""
    aggregates = comparison.aggregates
    places = _panels(len(STATISTICS), [], caption, len(STATISTICS))
    for axes, (field, title) in zip(places, STATISTICS.items(), strict=True):
        for row, (name, aggregate) in enumerate(aggregates.items()):
            one = getattr(aggregate, field)
            if one.low is not None:
                axes.barh(row, one.high - one.low, 0.6, one.low, color=colours[name], alpha=0.5)
            axes.vlines(one.value, row - 0.3, row + 0.3, color=colours[name], linewidth=2)
        axes.use_sticky_edges = False
        axes.set(title=title, yticks=[], ylim=(len(aggregates) - 0.4, -0.6), xmargin=0.1)
        axes.locator_params("x", nbins=4)
    places[-1].set_xlabel("lower is better")
    places[0].set_yticks(range(len(aggregates)), [textwrap.fill(one, 40) for one in aggregates])
    places[0].figure.set_figheight(1.1 + 0.4 * len(aggregates))
    return places[0].figure


def _steps(axes: Any, curves: dict[str, Curve], colours: Colours) -> None:
    for name, curve in curves.items():
        axes.step(curve.x, curve.value, where="post", color=colours[name])
        if curve.low:
            style = {"step": "post", "color": colours[name], "alpha": 0.15, "linewidth": 0}
            axes.fill_between(curve.x, curve.low, curve.high, **style)
    axes.set_xmargin(0)
