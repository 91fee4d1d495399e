"""The table of groups and baselines, which opens a report and ends a sweep."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.readable import aligned, readable
from ...tracking.metrics import INFO_PREFIX
from .estimates import estimate
from .groups import Group, group_runs
from .runs import Run, read_runs

_METHOD = (
    "Runs that differ only in their seed are a group. Figures are interquartile means, "
    "and brackets their 95% bootstrap intervals, which are too narrow with few seeds. "
    "The best return is the best policy's, on episodes that did not choose it. "
    "Where a run has no such score, `qtroupe eval` gives one."
)


class Rival(NamedTuple):
    """A baseline, with its mean scores on the evaluation episodes of some groups' runs."""

    label: str
    function: str
    tasks: set[str]  # on which those trained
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
            baselines.append(Rival(label, function.path.id, {one.task for one in alike}, means))
    return baselines


def score_names(runs: Sequence[Run], chosen: bool = True) -> list[str | None]:
    """The scores that get columns, with None for the return. Those of games with sides lead, and
    with `chosen`, the other figures that choose a best policy follow."""
    leading = [run.leading for run in runs if run.leading]
    others = [run.config.evaluation.metric for run in runs if chosen]
    return list(dict.fromkeys([*leading, None, *others]))


def score_heads(names: Sequence[str | None]) -> list[str]:
    return [f"{policy} {name or 'return'}" for name in names for policy in ("last", "best")]


def scores_of(run: Run, names: Sequence[str | None]) -> Iterator[float | None]:
    """The values below the `score_heads`."""
    for name in names:
        if name is None:
            yield from (run.last(), run.best())
        else:
            yield run.last(INFO_PREFIX + name)
            yield run.best("eval_metric") if name == run.config.evaluation.metric else None


def group_table(groups: Sequence[Group], baselines: Sequence[Rival] = ()) -> list[list[str]]:
    """The heads, and then a row for each. A figure that chooses the best policy gets columns."""
    names = score_names([group.runs[0] for group in groups])
    table = [["group", "runs", *score_heads(names), "steps", "seconds"]]
    for group in groups:
        runs = group.counted
        left_out = len(group.runs) - len(runs)
        scores = zip(*(scores_of(run, names) for run in runs), strict=True)
        count = str(len(runs)) + f" (and {left_out} failed or unscored)" * bool(left_out)
        ends = [[run.reached(counter) for run in runs] for counter in ("env_steps", "seconds")]
        reached = [_over_seeds(values, "{:,.0f}".format) for values in ends]
        table.append([group.label, count, *map(_over_seeds, scores), *reached])
    for baseline in baselines:
        metrics = [INFO_PREFIX + name if name else "eval_return" for name in names]
        cells = [score_text(baseline.metrics.get(one)) for one in metrics for _ in range(2)]
        table.append([baseline.label, "baseline", *cells, "-", "-"])
    return table


def describe_method(groups: Sequence[Group]) -> str:
    met = dict.fromkeys(", ".join(one.runs[0].opponents) for one in groups if one.runs[0].opponents)
    against = (
        f" In a game with sides, returns are against evaluation.opponents: {'; or '.join(met)}."
    )
    return _METHOD + against * bool(met)


def format_groups(paths: Sequence[Path]) -> str:
    """The table that ends a sweep of these runs."""
    groups = group_runs(read_runs(paths))
    return "\n".join(["", *aligned(group_table(groups)), describe_method(groups)])


def score_text(score: float | None) -> str:
    return "-" if score is None else readable(score)


def _over_seeds(values: Sequence[float | None], text: Callable[[float], str] = readable) -> str:
    """The estimate over the runs that have a value, with their number if that is not all."""
    if not (known := [value for value in values if value is not None]):
        return "-"
    middle, low, high = (text(float(one)) for one in estimate(np.array(known)))
    some = f" (of {len(known)})" * (len(known) < len(values))
    return (f"{middle} [{low}, {high}]" if low != high else middle) + some
