"""The tools' results as text for a terminal."""

from collections.abc import Sequence
from typing import Any

from ..core.stopwatch import WAITING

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
    text = "mean return {mean_return:.4g} over {episodes} episodes (std {std_return:.3g})"
    if shares := [key for key in report if key.endswith("_share")]:
        text += ", " + " and ".join(f"{report[key]:.1%} {key.partition('_')[0]}" for key in shares)
    lines, sides = [text.format(**report)], {"policy": report}
    if rival := report.get("baseline"):
        sides["baseline"] = rival
        lines.append(
            "{function} has {mean_return:.4g} on the same episodes, so the policy leads by "
            "{lead:.3g} ± {lead_standard_error:.2g}".format(**rival)
        )

    def cell(side: dict[str, Any], name: str) -> str:
        count = side["info_episodes"].get(name)
        some = f" (in {count} episodes)" * (count != report["episodes"])
        return f"{side['info'][name]:.4g}{some}" if count else "-"

    if names := dict.fromkeys(name for side in sides.values() for name in side["info"]):
        rows = [[name, *(cell(side, name) for side in sides.values())] for name in names]
        lines += aligned([["info", *sides], *rows])
    return "\n".join(lines)


def format_status(report: dict[str, Any]) -> str:
    if report["phase"] == "dead":
        return "not running, and it did not end in order. `qtroupe resume` goes on with it."
    score = "none" if report["eval_return"] is None else f"{report['eval_return']:.4g}"
    reason = f" ({report['stop_reason']})" if "stop_reason" in report else ""
    lines = [
        f"{report['phase']}{reason}: {report['env_steps']:,} steps, {report['updates']:,} updates, "
        f"{report['seconds']:.0f} s, best evaluation {score}"
    ]
    if "bottleneck" not in report:
        return "\n".join([*lines, report["error"]] if report["error"] else lines)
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


def format_check(report: dict[str, Any]) -> str:
    lines = ["{algorithm} on {env}, learning from {items}".format(**report)]
    for kind, entries in (("options", report["options"]), ("stores", report["extras"])):
        lines += [f"{kind}: {_pairs(entries)}"] * bool(entries)
    lines.append("")
    for leaf in report["observation"]:
        low, high = leaf["seen"]
        lines.append(
            f"{leaf['name']}: {leaf['space']}, seen from {low:.4g} to {high:.4g}; "
            f"the network gets it {leaf['input']}"
        )
    lines += report["notes"]
    masked = f", with a mask from {report['mask']}" if report["mask"] else ""
    team = f", for each of {report['players']} players" * (report["players"] > 1)
    low, high = report["rewards"]
    ended = (
        "{episodes:,} episodes with a mean return of {random_return:.4g}"
        if report["episodes"]
        else "no episode ended"
    )
    lines += [
        f"actions: {report['actions'] or report['action_space']}{masked}{team}",
        *[f"  {report['choices']}"] * bool(report["choices"]),
        f"random play: {report['steps']:,} steps, rewards from {low:.4g} to {high:.4g}, "
        + ended.format(**report),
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
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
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
            "self-play {self_play:.4g}, cross-play {cross_play:.4g}".format(**report),
        ]
    )
