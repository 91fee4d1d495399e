"""The scores of users' functions, to draw beside the runs' curves."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ...tracking.metrics import INFO_PREFIX
from .curves import Group


class Baseline(NamedTuple):
    """One function's scores, as means over the evaluation episodes of some groups' runs."""

    label: str
    groups: list[Group]
    metrics: dict[str, float]  # by the names of an evaluation's line


def score_baselines(groups: Sequence[Group], names: Sequence[str]) -> list[Baseline]:
    """One for each function, and for each environment on which the groups were scored."""
    if not names:
        return []
    from ..baseline import find_baseline, score_as_in_run

    paths, baselines = [find_baseline(name) for name in dict.fromkeys(names)], []
    by_env: dict[str, list[Group]] = {}
    for group in groups:
        config = group.runs[0].config
        by_env.setdefault(repr((config.evaluation_env, config.evaluation.time_limit)), []).append(
            group
        )
    for path in paths:
        for alike in by_env.values():
            configs = [run.config for group in alike for run in group.counted]
            distinct = {(one.seed, one.evaluation.episodes): one for one in configs}
            played = [score_as_in_run(path, config) for config in distinct.values()]
            lines = [
                {"eval_return": one.mean_return}
                | {INFO_PREFIX + name: mean for name, mean in one.mean_info.items()}
                for one in played
            ]
            metrics = {
                name: statistics.fmean(line[name] for line in lines if name in line)
                for name in {name for line in lines for name in line}
            }
            where = f", as for {alike[0].label}" * (len(by_env) > 1)
            baselines.append(Baseline(f"{path.id}{where}", alike, metrics))
    return baselines
