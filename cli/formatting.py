"""The tools' results as text for a terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.readable import few_distinct, readable, with_error
from ..processes.stopwatch import WAITING

Report = dict[str, Any]  # a command's result, as `--json` prints it
_UNITS = {"learner": "updates", "relay": "versions"}  # of a role's rate, where that is not steps


def aligned(table: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    """The rows as lines, with their cells in columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [gap.join(map(str.ljust, row, widths)).rstrip() for row in table]


def format_evaluation(report: Report) -> str:
    mean, episodes = with_error(report["mean_return"], report["standard_error"]), report["episodes"]
    text = f"mean return {mean} over {episodes} episodes (std {readable(report['std_return'], 3)})"
    if shares := [key for key in report if key.endswith("_share")]:
        text += ", " + " and ".join(f"{report[key]:.1%} {key.partition('_')[0]}" for key in shares)
    lines, sides = [text], {"policy": report}
    if few := few_distinct(report["distinct_episodes"], episodes):
        lines.append(few)
    elif report["in_order"]:
        lines.append(
            f"the environment ignores its seeds, so these are its first {episodes:,} in order"
        )
    if rival := report.get("baseline"):
        sides["baseline"], lead = rival, rival["lead"]
        gap = with_error(abs(lead), rival["lead_standard_error"])
        verdict = f"leads by {gap}" if lead > 0 else f"trails by {gap}" if lead else "ties with it"
        lines.append(
            f"{rival['function']} has {readable(rival['mean_return'])} on the same episodes, so "
            f"the policy {verdict}"
        )

    def cell(side: dict[str, Any], name: str) -> str:
        count = side["info_episodes"].get(name)
        some = f" (in {count} episodes)" * (count != report["episodes"])
        return f"{readable(side['info'][name])}{some}" if count else "-"

    if names := dict.fromkeys(name for side in sides.values() for name in side["info"]):
        rows = [[name, *(cell(side, name) for side in sides.values())] for name in names]
        lines += aligned([["info", *sides], *rows])
    return "\n".join(lines)


def format_sweep(report: Report) -> str:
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


def format_groups(paths: Sequence[Path]) -> str:
    """The table that ends a sweep of these runs."""
    from ..tools.report.curves import group_runs, read_runs
    from ..tools.report.table import METHOD, group_table

    return "\n".join(["", *aligned(group_table(group_runs(read_runs(paths)))), METHOD])


def format_dataset(report: Report) -> str:
    return (
        "wrote {episodes} episodes ({steps:,} steps, mean return {mean}) to {path}. "
        "Read them with minari.load_dataset({dataset!r})."
    ).format(**report, mean=readable(report["mean_return"]))


def format_status(report: Report) -> str:
    if report["phase"] == "dead":
        return "not running, and it did not end in order. `qtroupe resume` goes on with it."
    from ..tracking.summary import describe_scores

    reason = f" ({report['stop_reason']})" if "stop_reason" in report else ""
    lines = [
        f"{report['phase']}{reason}: {report['env_steps']:,} steps, {report['updates']:,} updates, "
        f"{report['seconds']:,.0f} s"
    ]
    if "bottleneck" not in report:
        return "\n".join(filter(None, [*lines, describe_scores(report), report["error"]]))
    lines.append(_live_scores(report))
    if report["phase"] == "running":
        lines.append(
            f"bottleneck: {report['bottleneck'] or 'none'} (actors wait "
            f"{report['actors_waiting']:.0%} of the time, the learner "
            f"{report['learner_waiting']:.0%})"
        )
    for label, key in (("missing", "missing"), ("waiting for", "awaited")):
        if report[key]:
            lines.append(f"{label}: " + ", ".join(f"{n} {role}" for role, n in report[key].items()))
    table = [("role", "host", "pid", "state", "rate", "lag (updates)", "restarts")] + [
        (
            f"{row['role']} {row['index']}",
            row["host"],
            str(row["pid"]),
            row["state"],
            f"{row['rate']:,.0f} {_UNITS.get(row['role'], 'steps')}/s",
            "-" if row["lag_updates"] is None else str(row["lag_updates"]),
            str(row["restarts"]),
        )
        for row in report["roles"]
    ]
    lines += aligned(table)
    lines += [
        "{role} {index} is {long_call[0]:.0f} s into one call, in {long_call[1]}".format(**row)
        for row in report["roles"]
        if row["long_call"] and row["long_call"][0] >= 1
    ]
    return "\n".join(lines)


def _live_scores(report: Report) -> str:
    if not (latest := report.get("latest_evaluation")):
        played = sum(row["counters"].get("played_steps", 0) for row in report["roles"])
        return "no score yet" + f": the first evaluation is {played:,.0f} steps in" * bool(played)
    score = with_error(latest["eval_return"], latest.get("eval_standard_error"))
    behind = max(0, report["env_steps"] - latest["env_steps"])
    best = "not yet played on held-out episodes"
    if report["eval_return"] is not None:
        best = with_error(report["eval_return"], report["eval_standard_error"])
    return (
        f"latest score {score}, from step {latest['env_steps']:,} ({behind:,} steps and "
        f"{max(0, latest['age_seconds']):,.0f} s ago); best policy {best}"
    )


def format_check(report: Report) -> str:
    def listed(title: str, key: str) -> list[str]:
        return [f"{title}: {_pairs(report[key])}"] if report[key] else []

    masked = f", with a mask from {report['mask']}" if report["mask"] else ""
    team = f", for each of {report['players']} players" * (report["players"] > 1)
    ended = "no episode ended"
    if episodes := report["episodes"]:
        ended = f"{episodes:,} episodes with a mean return of {readable(report['random_return'])}"
    lines = [
        "{algorithm} on {env}, learning from {items}".format(**report),
        *listed("options", "options"),
        *listed("stores", "extras"),
        "",
        *(
            f"{leaf['name']}: {leaf['space']}, seen {_span(*leaf['seen'])}; "
            f"the network gets it {leaf['input']}"
            for leaf in report["observation"]
        ),
        *report["notes"],
        f"actions: {report['actions'] or report['action_space']}{masked}{team}",
        *[f"  {report['choices']}"] * bool(report["choices"]),
        f"random play: {report['steps']:,} steps, rewards {_span(*report['rewards'])}, {ended}",
        *listed("figures from info", "info"),
        *report["start"],
        "",
        report["network"],
        f"{report['parameters']:,} parameters. One update on {report['device']} gave a loss of "
        f"{report['loss']:.3g}.",
        *listed("parameters of each optimiser", "optimizers"),
        *listed("metrics", "metrics"),
        report["memory"],
        "",
        *([f"warning: {one}" for one in report["warnings"]] or ["no likely mistake was found"]),
    ]
    return "\n".join(lines)


def _span(low: float, high: float) -> str:
    return f"from {readable(low)} to {readable(high)}"


def _pairs(entries: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {readable(value)}" if isinstance(value, float) else f"{name} {value}"
        for name, value in entries.items()
    )


def format_profile(report: Report) -> str:
    used = sum(role["cpus"] for role in report["roles"].values())
    lines = [
        f"{report['env_steps_per_second']:,.0f} steps/s and {report['updates_per_second']:,.1f} "
        f"updates/s, on {used:.1f} of {report['cpus']} CPUs",
        "",
    ]
    for name, role in report["roles"].items():
        parts = sorted(role["time"].items(), key=lambda part: (part[0] == WAITING, -part[1]))
        shares = ", ".join(f"{part} {share:.0%}" for part, share in parts if share >= 0.005)
        lines.append(f"{role['processes']} × {name:<10}{role['cpus']:5.2f} CPUs  {shares}")
    lines += ["", f"bottleneck: {report['bottleneck'] or 'none, as nobody waits'}"]
    lines += [f"  {one['setting']}: {one['reason']}" for one in report["suggestions"]]
    return "\n".join(lines)


def format_crossplay(report: Report) -> str:
    from ..tools.crossplay import cell_texts, table_labels

    names, rows, columns = table_labels(report)
    table = [["", *names]]
    table += [[name, *row] for name, row in zip(names, cell_texts(report, " "), strict=True)]
    return "\n".join(
        [
            f"Mean return ± standard error over {report['episodes']:,} games.",
            f"Rows: {rows}. Columns: {columns}.",
            "",
            *aligned(table, "   "),
            "",
            f"self-play {readable(report['self_play'])}, "
            f"cross-play {readable(report['cross_play'])}",
        ]
    )
