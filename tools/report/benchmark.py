"""A benchmark from Python: reading its scores, comparing them, and the comparison as text."""

from collections.abc import Callable

from ...core.readable import aligned, readable
from .comparison import STATISTICS, Comparison, Interval, Tally, compare
from .outcomes import Outcome, Scale, read_outcomes, read_scales

__all__ = [
    "Comparison",
    "Outcome",
    "Scale",
    "compare",
    "format_comparison",
    "read_outcomes",
    "read_scales",
]

_MARK_HEADS = ("reached the mark", "steps to it", "seconds to it")


def describe_method(comparison: Comparison) -> str:
    scale = (
        "Scores are relative: on each task, 0 is the lowest and 1 the highest that any of these "
        "runs had at any time. They change with the runs, and do not say how well a task is "
        "solved. --references gives fixed scales."
        if comparison.relative
        else "Scores are normalised: on each task, 0 is the random and 1 the reference score."
    )
    own = ", or a task's own" * any(one.mark is not None for one in comparison.scales.values())
    return (
        f"{scale} Each task weighs the same. A failed run scores 0, and an unfinished one is left "
        "out. The optimality gap is the mean shortfall from 1. Brackets and bands are 95% "
        "stratified bootstrap intervals, which are too narrow with few seeds. "
        f"The mark is {readable(comparison.mark)}{own}. Steps and seconds are those by which half "
        "of the runs had once scored that much, counting the runs that never did."
    )


def aggregate_table(comparison: Comparison) -> list[list[str]]:
    table = [["variant", "tasks", "runs", *STATISTICS.values(), *_MARK_HEADS]]
    for variant, one in comparison.aggregates.items():
        statistics = [_interval_text(getattr(one, name)) for name in STATISTICS]
        table.append(
            [variant, str(len(comparison.tasks)), _count(one), *statistics, *_to_mark(one)]
        )
    return table


def task_table(comparison: Comparison) -> list[list[str]]:
    ends = ("lowest", "highest") if comparison.relative else ("random", "reference")
    table = [["task", *ends, "variant", "runs", "mean score", "normalised", *_MARK_HEADS]]
    for task, scale in comparison.scales.items():
        name = f"{task} ({scale.metric})" if scale.metric else task
        for variant, one in comparison.cells[task].items():
            scores = _text(one.score), _text(one.normalised, "{:.3f}".format)
            ends = readable(scale.random), readable(scale.reference)
            table.append([name, *ends, variant, _count(one), *scores, *_to_mark(one)])
    return table


def format_comparison(comparison: Comparison) -> str:
    """The tables, the method and the notes, as text."""
    tables = [one for one in (task_table(comparison), aggregate_table(comparison)) if one[1:]]
    parts = ["\n".join(aligned(table)) for table in tables]
    return "\n\n".join([*parts, "\n".join([describe_method(comparison), *comparison.notes])])


def _count(tally: Tally) -> str:
    failed = f", of which {tally.failed} failed" * bool(tally.failed)
    return f"{tally.runs}{failed}" + f" (and {tally.unfinished} unfinished)" * bool(
        tally.unfinished
    )


def _to_mark(tally: Tally) -> list[str]:
    if tally.reached is None:
        return ["no curves" if tally.runs else "-", "-", "-"]
    steps, seconds = tally.steps_to_mark, tally.seconds_to_mark
    times = [_text(steps, "{:,.0f}".format), _text(seconds)]
    if steps is None and seconds is None:
        times = ["not reached"] * 2
    return [f"{tally.reached} of {tally.runs}", *times]


def _interval_text(one: Interval) -> str:
    return f"{one.value:.3f}" + ("" if one.low is None else f" [{one.low:.3f}, {one.high:.3f}]")


def _text(value: float | None, text: Callable[[float], str] = readable) -> str:
    return "-" if value is None else text(value)
