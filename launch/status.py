"""A live run's state: as the coordinator reports it, and as `qtroupe status` shows it."""

import json
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..configs.loading import load_config
from ..core.errors import ConfigError, RunError
from ..protocol.messages import GetStatus, Status
from ..protocol.sockets import Client
from .network import open_transport
from .roster import Member
from .run_folder import RunFolder

if TYPE_CHECKING:
    from .coordinator import Coordinator

Report = dict[str, Any]

_ANSWER_SECONDS = 5.0
_WAITING_SHARE = 0.1
_UNITS = {
    "actor": "steps",
    "replay": "steps",
    "learner": "updates",
    "inference": "steps",
    "evaluator": "steps",
}


def bottleneck(coordinator: "Coordinator") -> str | None:
    """The role for which the others wait."""
    row, missing = coordinator.progress, coordinator.roster.missing()
    for role in ("replay", "learner", "inference"):
        if role in missing:
            return role
    return waited_for(row["actors_waiting"], row["learner_waiting"])


def waited_for(actors: float, learner: float) -> str | None:
    """From the shares of their time that each side waits."""
    if min(actors, learner) > 0.5:  # the ratio holds back one side at most
        return "replay"
    if max(actors, learner) < _WAITING_SHARE:
        return None
    return "learner" if actors > learner else "actors"


def status_report(coordinator: "Coordinator", refused: int) -> Report:
    roster = coordinator.roster
    newest, order = roster.newest_weights(), list(roster.slots)
    roles = [
        {
            "role": member.role,
            "index": member.index,
            "host": member.host,
            "pid": member.pid,
            "state": _state(member),
            "silent_seconds": round(member.silence, 1),
            "rate": coordinator.meter.rates.get(incarnation, 0.0),
            "lag_updates": _lag(member, newest),
            "restarts": max(0, roster.starts[f"{member.role}-{member.index}"] - 1),
            "counters": member.counters,
        }
        for incarnation, member in roster.members.items()
    ]
    return coordinator.progress | {
        "phase": coordinator.phase,
        "eval_return": coordinator.results.best_return,
        "bottleneck": bottleneck(coordinator),
        "missing": roster.missing(),
        "coordinator_refused": refused,
        "roles": sorted(roles, key=lambda row: (order.index(row["role"]), row["index"])),
    }


def _state(member: Member) -> str:
    if not member.present:
        return "left" if member.left else "silent"
    return "ready" if member.ready else "starting"


def _lag(member: Member, newest: int) -> int | None:
    return member.lag_behind(newest) if member.role == "actor" and member.ready else None


def fetch_status(target: str, key_file: str | None) -> Report:
    """`target` is a coordinator's address or a run folder. An ended run gives its summary."""
    address = target
    if "://" not in target:
        folder = RunFolder(Path(target))
        folder.read_marker()
        if not folder.is_held():
            ended = json.loads(folder.summary.read_bytes()) if folder.summary.exists() else {}
            return ended | {"phase": "ended" if ended else "dead", "roles": []}
        try:
            contact = json.loads(folder.contact.read_bytes())
        except FileNotFoundError:
            raise RunError("the run is inline, or its coordinator is not listening yet") from None
        address, key_file = contact["address"], key_file or contact["key_file"]
    settings = {"coordinator": address, "key_file": key_file, "insecure": True}
    cluster = load_config({"env": {"id": "any"}, "cluster": settings}).cluster
    with open_transport(cluster) as transport:
        client = Client(transport, cluster.coordinator, "the coordinator")
        status = client.call(GetStatus(), Status, _ANSWER_SECONDS)
    if status is None:
        hint = "" if key_file else " If the run has keys, give --key-file."
        raise RunError(f"no answer from a coordinator at {address}.{hint}")
    return status.report


def check_health(report: Report, role: str) -> None:
    """For a container's health check: is this host's process of a role ready and heard from?"""
    if role not in (*_UNITS, "coordinator"):
        raise ConfigError(f"--check: should be coordinator or one of {', '.join(_UNITS)}")
    host = socket.gethostname()
    ready = [row for row in report["roles"] if (row["host"], row["state"]) == (host, "ready")]
    if role != "coordinator" and not any(row["role"] == role for row in ready):
        raise RunError(f"no {role} of {host} is ready")


def format_status(report: Report) -> str:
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
    lines.append(
        f"bottleneck: {report['bottleneck'] or 'none'} (actors wait {report['actors_waiting']:.0%} "
        f"of the time, the learner {report['learner_waiting']:.0%})"
    )
    if report["missing"]:
        lines.append(
            "missing: " + ", ".join(f"{n} {role}" for role, n in report["missing"].items())
        )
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
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join(lines)
