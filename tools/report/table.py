"""The table of groups, which opens a report and ends a sweep."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...core.readable import readable
from ...tracking.metrics import INFO_PREFIX
from .baselines import Baseline
from .curves import Group, estimate

METHOD = (
    "Runs that differ only in their seed are a group. Figures are interquartile means, "
    "and brackets their 95% bootstrap intervals, which are too narrow with few seeds. "
    "The best return is the best policy's, on episodes that did not choose it. "
    "Where a run has no such score, `qtroupe eval` gives one."
)


def group_table(groups: Sequence[Group], baselines: Sequence[Baseline] = ()) -> list[list[str]]:
    """The heads, and then a row for each. A figure that chooses the best policy gets columns."""
    chosen = dict.fromkeys(filter(None, (g.runs[0].config.evaluation.metric for g in groups)))
    heads = [f"{policy} {name}" for name in ("return", *chosen) for policy in ("last", "best")]
    table = [["group", "runs", *heads, "steps", "seconds"]]
    for group in groups:
        runs, own = group.counted, group.runs[0].config.evaluation.metric
        left_out = len(group.runs) - len(runs)
        scores = [[run.last_return for run in runs], [run.best() for run in runs]]
        for name in chosen:
            scores.append([run.last(INFO_PREFIX + name) for run in runs])
            scores.append([run.best("eval_metric") if name == own else None for run in runs])
        table.append(
            [
                group.label,
                str(len(runs)) + f" (and {left_out} failed or unscored)" * bool(left_out),
                *map(_over_seeds, scores),
                _over_seeds(_reached(group, "env_steps"), "{:,.0f}".format),
                _over_seeds(_reached(group, "seconds"), "{:,.0f}".format),
            ]
        )
    for baseline in baselines:
        names = ["eval_return", *(INFO_PREFIX + name for name in chosen)]
        cells = [score_text(baseline.metrics.get(name)) for name in names for _ in range(2)]
        table.append([baseline.label, "baseline", *cells, "-", "-"])
    return table


def score_text(score: float | None) -> str:
    return "-" if score is None else readable(score)


def _reached(group: Group, counter: str) -> list[float | None]:
    return [max(run.curve(counter, "seconds")[1], default=None) for run in group.counted]


def _over_seeds(values: Iterable[float | None], text: Callable[[float], str] = readable) -> str:
    """The estimate over the runs that have a value, with their number if that is not all."""
    values = list(values)
    if not (known := [value for value in values if value is not None]):
        return "-"
    middle, low, high = (text(float(one)) for one in estimate(np.array(known)))
    some = f" (of {len(known)})" * (len(known) < len(values))
    return (f"{middle} [{low}, {high}]" if low != high else middle) + some
