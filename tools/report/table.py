"""The table of groups, which opens a report and ends a sweep."""

from collections.abc import Iterable, Sequence

import numpy as np

from ...tracking.metrics import INFO_PREFIX
from .baselines import Baseline
from .curves import Group, estimate

METHOD = (
    "Runs that differ only in their seed are a group. Figures are interquartile means, "
    "and brackets their 95% bootstrap intervals, which are too narrow with few seeds."
)


def group_table(groups: Sequence[Group], baselines: Sequence[Baseline] = ()) -> list[list[str]]:
    """The heads, and then a row for each. A figure that chooses the best policy gets a column."""
    chosen = dict.fromkeys(filter(None, (g.runs[0].config.evaluation.metric for g in groups)))
    heads = ["group", "runs", "last return", "best return", *(f"last {name}" for name in chosen)]
    table = [[*heads, "steps", "seconds"]]
    for group in groups:
        counted = len(group.counted)
        left_out = len(group.runs) - counted
        lasts = [[run.last(INFO_PREFIX + name) for run in group.counted] for name in chosen]
        table.append(
            [
                group.label,
                str(counted) + f" (and {left_out} failed or unscored)" * bool(left_out),
                _over_seeds((run.last_return for run in group.counted), ".4g"),
                _over_seeds(_most(group, "eval_return"), ".4g"),
                *(_over_seeds(values, ".4g") for values in lasts),
                _over_seeds(_most(group, "env_steps"), ",.0f"),
                _over_seeds(_most(group, "seconds"), ",.0f"),
            ]
        )
    for baseline in baselines:
        names = ["eval_return", "eval_return", *(INFO_PREFIX + name for name in chosen)]
        scores = [_over_seeds([baseline.metrics.get(name)], ".4g") for name in names]
        table.append([baseline.label, "baseline", *scores, "-", "-"])
    return table


def _most(group: Group, metric: str) -> list[float | None]:
    return [max(run.curve(metric, "seconds")[1], default=None) for run in group.counted]


def _over_seeds(values: Iterable[float | None], form: str) -> str:
    if not (known := [value for value in values if value is not None]):
        return "-"
    middle, low, high = (format(float(one), form) for one in estimate(np.array(known)))
    return f"{middle} [{low}, {high}]" if low != high else middle
