"""The tools' results as text for a terminal."""

from collections.abc import Sequence
from typing import Any

from ..core.readable import few_distinct, readable, with_error
from ..processes.stopwatch import WAITING

_UNITS = {
    "actor": "steps",
    "replay": "steps",
    "learner": "updates",
    "relay": "versions",
    "inference": "steps",
    "evaluator": "steps",
}


def aligned(table: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    """The rows as lines, with their cells in columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [gap.join(map(str.ljust, row, widths)).rstrip() for row in table]


def format_evaluation(report: dict[str, Any]) -> str:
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


def format_status(report: dict[str, Any]) -> str:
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
            f"{row['rate']:,.0f} {_UNITS[row['role']]}/s",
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


def _live_scores(report: dict[str, Any]) -> str:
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


def format_check(report: dict[str, Any]) -> str:
    lines = ["{algorithm} on {env}, learning from {items}".format(**report)]
    for kind, entries in (("options", report["options"]), ("stores", report["extras"])):
        lines += [f"{kind}: {_pairs(entries)}"] * bool(entries)
    lines.append("")
    for leaf in report["observation"]:
        low, high = leaf["seen"]
        lines.append(
            f"{leaf['name']}: {leaf['space']}, seen from {readable(low)} to {readable(high)}; "
            f"the network gets it {leaf['input']}"
        )
    lines += report["notes"]
    masked = f", with a mask from {report['mask']}" if report["mask"] else ""
    team = f", for each of {report['players']} players" * (report["players"] > 1)
    low, high = map(readable, report["rewards"])
    ended = (
        "{episodes:,} episodes with a mean return of ".format(**report)
        + readable(report["random_return"])
        if report["episodes"]
        else "no episode ended"
    )
    lines += [
        f"actions: {report['actions'] or report['action_space']}{masked}{team}",
        *[f"  {report['choices']}"] * bool(report["choices"]),
        f"random play: {report['steps']:,} steps, rewards from {low} to {high}, " + ended,
        *[f"figures from info: {_pairs(report['info'])}"] * bool(report["info"]),
        *report["start"],
        "",
        report["network"],
        "{parameters:,} parameters. One update on {device} gave a loss of {loss:.3g}.".format(
            **report
        ),
        f"parameters of each optimiser: {_pairs(report['optimizers'])}",
        *[f"metrics: {_pairs(report['metrics'])}"] * bool(report["metrics"]),
        report["memory"],
        "",
    ]
    return "\n".join(
        lines
        + ([f"warning: {one}" for one in report["warnings"]] or ["no likely mistake was found"])
    )


def _pairs(entries: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {readable(value)}" if isinstance(value, float) else f"{name} {value}"
        for name, value in entries.items()
    )


def format_profile(report: dict[str, Any]) -> str:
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


def format_crossplay(report: dict[str, Any]) -> str:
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
