"""`qtroupe eval` of a sweep's folder: each run's score, and each group's mean over its seeds."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError
from ..tracking.run_folder import RunFolder
from .evaluation import PlayRequest, evaluate_run
from .report.curves import Group, group_runs, read_runs

Report = dict[str, Any]


def holds_sweep(path: Path) -> bool:
    """Whether the path is a folder of runs, and no run itself."""
    folder = RunFolder(path)
    if not folder.path.is_dir() or folder.holds_run():
        return False
    return any(RunFolder(one).holds_run() for one in folder.path.glob("*/"))


def evaluate_sweep(request: PlayRequest, baseline: str | None = None) -> Report:
    """Plays each run in the folder as `evaluate_run` does, so all get the same episodes.

    Runs that failed or have no policy yet are `left_out`, with the reason.
    """
    runs, groups, left_out = [], [], {}
    for group in group_runs(read_runs([request.path])):
        played = []
        for run in group.runs:
            assert run.stored is not None
            if run.summary.get("error"):
                left_out[run.name] = "it failed"
            elif not run.stored.policies:
                left_out[run.name] = "it has no policy"
            else:
                own = dataclasses.replace(request, path=run.stored.folder.path)
                place = {"run": run.name, "group": group.label, "training_seed": run.config.seed}
                played.append(place | _evaluate(run.name, own, baseline))
        runs += played
        groups += [_describe(group, played)] if played else []
    if not runs:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in left_out.items())
        raise ConfigError(f"no run in {request.path} can be played: {reasons}")
    options = {"episodes": request.episodes, "seed": request.seed, "epsilon": request.epsilon}
    return options | {"runs": runs, "groups": groups, "left_out": left_out}


def _evaluate(name: str, request: PlayRequest, baseline: str | None) -> Report:
    try:
        return evaluate_run(request, baseline)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _describe(group: Group, played: Sequence[Report]) -> Report:
    mean, error = _over_seeds([one["mean_return"] for one in played])
    names = dict.fromkeys(name for one in played for name in one["info"])
    report = {
        "group": group.label,
        "runs": [one["run"] for one in played],
        "mean_return": mean,
        "standard_error": error,
        "info": {
            name: statistics.fmean(one["info"][name] for one in played if name in one["info"])
            for name in names
        },
    }
    if rivals := [one["baseline"] for one in played if "baseline" in one]:
        lead, lead_error = _over_seeds([one["lead"] for one in rivals])
        report["baseline"] = {
            "function": rivals[0]["function"],
            "mean_return": statistics.fmean(one["mean_return"] for one in rivals),
            "lead": lead,
            "lead_standard_error": lead_error,
        }
    return report


def _over_seeds(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean and its standard error, which one run cannot give."""
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return statistics.fmean(values), error
