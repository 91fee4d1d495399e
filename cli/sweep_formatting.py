"""The evaluation of a sweep as text for a terminal."""

from typing import Any

from ..core.readable import few_distinct, readable, with_error
from .formatting import aligned


def format_sweep(report: dict[str, Any]) -> str:
    runs, groups, episodes = report["runs"], report["groups"], report["episodes"]
    names = list(dict.fromkeys(name for run in runs for name in run["info"]))
    rival = runs[0].get("baseline")
    heads = ["mean return", *(["baseline", "lead"] if rival else []), *names]

    def scores(one: dict[str, Any]) -> list[str]:
        cells = [with_error(one["mean_return"], one["standard_error"])]
        if other := one.get("baseline"):
            lead = with_error(other["lead"], other["lead_standard_error"])
            cells += [readable(other["mean_return"]), lead]
        return cells + [readable(one["info"][n]) if n in one["info"] else "-" for n in names]

    lines = [
        *aligned([["run", *heads], *([run["run"], *scores(run)] for run in runs)]),
        "",
        *aligned(
            [["group", "runs", *heads]]
            + [[one["group"], str(len(one["runs"])), *scores(one)] for one in groups]
        ),
        "",
        f"Each run's best policy played {episodes:,} episodes. ± is the standard error: "
        "a run's over its episodes, and a group's over its runs.",
    ]
    lines += [f"The baseline is {rival['function']}."] if rival else []
    for run in runs:
        if repeats := few_distinct(run["distinct_episodes"], episodes):
            lines.append(f"{run['run']}: {repeats}")
        if cut := run["cut_episodes"]:
            lines.append(f"{run['run']}: cut {cut:,} that did not end (evaluation.max_steps)")
    lines += [f"{name} is left out: {reason}" for name, reason in report["left_out"].items()]
    return "\n".join(lines)
