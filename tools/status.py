"""`qtroupe status`: asks a run's coordinator for its state, or reads an ended run's summary."""

import socket
from pathlib import Path
from typing import get_args

from ..agents.policy.file import Measured
from ..configs.loading import load_config
from ..coordinator.status import Report, describe_training
from ..core.errors import ConfigError, RunError
from ..core.readable import aligned
from ..protocol.messages import Role
from ..roles.addresses import ask_for_status
from ..tracking.metrics import INFO_PREFIX
from ..tracking.run_folder import RunFolder
from ..tracking.stored_run import StoredRun
from ..tracking.summary import describe_score, describe_scores, measured_in, yardstick

_ANSWER_SECONDS = 5.0
_UNITS = {"learner": "updates", "relay": "versions"}  # of a role's rate, where that is not steps


def fetch_status(target: str, key_file: str | None) -> Report:
    """Returns a live run's status report, or an ended run's summary.

    `target` is a coordinator's address or a run folder.
    """
    address = target
    if "://" not in target:
        run = StoredRun(RunFolder(Path(target)))
        if not run.is_live:
            run.survey()
            ended = run.ending.as_stored() if run.ending else {}
            if ended and run.spec and run.spec.sides:  # no other run needs its config for this
                ended |= yardstick(run.config.trained, run.spec)
            return ended | {"phase": "ended" if ended else "dead", "roles": []}
        if not (contact := run.contact):
            raise RunError(
                f"the run is live, but {run.folder.contact} gives no address: it is inline, or its "
                "coordinator is not listening yet"
            )
        address, key_file = contact.address, key_file or contact.key_file
    settings = {"coordinator": address, "key_file": key_file, "insecure": True}
    cluster = load_config({"env": {"id": "any"}, "cluster": settings}).cluster
    status = ask_for_status(cluster, _ANSWER_SECONDS)
    if status is None:
        hint = "" if key_file else " If the run has keys, give --key-file."
        raise RunError(f"no answer from a coordinator at {address}.{hint}")
    return status.report


def check_health(report: Report, role: str) -> None:
    """Raises RunError unless this host has a process of `role` that is ready and heard from.

    It serves as a container's health check.
    """
    if role not in (*get_args(Role), "coordinator"):
        raise ConfigError(f"--check: should be coordinator or one of {', '.join(get_args(Role))}")
    host = socket.gethostname()
    ready = [row for row in report["roles"] if (row["host"], row["state"]) == (host, "ready")]
    if role != "coordinator" and not any(row["role"] == role for row in ready):
        raise RunError(f"no {role} of {host} is ready")


def format_status(report: Report) -> str:
    if report["phase"] == "dead":
        return "not running, and it did not end in order. `qtroupe resume` goes on with it."
    reason = f" ({report['stop_reason']})" if "stop_reason" in report else ""
    lines = [
        f"{report['phase']}{reason}: {report['env_steps']:,} steps, {report['updates']:,} updates, "
        f"{report['seconds']:,.0f} s"
    ]
    if "bottleneck" not in report:
        return "\n".join(filter(None, [*lines, describe_scores(report), report["error"]]))
    lines.append(_live_scores(report))
    if "opponents" not in report and (training := describe_training(report)):
        lines.append(f"train return: {training}")
    if report["phase"] == "running":
        ahead = report.get("learner_ahead")
        extra = f"; {ahead:.0%} of its updates go beyond replay.ratio" if ahead else ""
        lines.append(
            f"bottleneck: {report['bottleneck'] or 'none'} (actors wait "
            f"{report['actors_waiting']:.0%} of the time, the learner "
            f"{report['learner_waiting']:.0%}{extra})"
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
    figure, error = (
        latest.get(f"{INFO_PREFIX}{report.get('metric')}"),
        latest.get("eval_standard_error"),
    )
    score = describe_score(Measured(latest["eval_return"], figure, error), report)
    behind = max(0, report["env_steps"] - latest["env_steps"])
    best = "not yet played on held-out episodes"
    if measured := measured_in(report):
        best = describe_score(measured, report)
    return (
        f"latest score {score}, from step {latest['env_steps']:,} ({behind:,} steps and "
        f"{max(0, latest['age_seconds']):,.0f} s ago); best policy {best}"
    )
