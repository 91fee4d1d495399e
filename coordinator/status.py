"""A live run's state, as the coordinator reports it."""

from typing import Any

from ..protocol.messages import Phase
from ..tracking.metrics import Row
from ..tracking.results import Results
from .roster import Member, Roster

Report = dict[str, Any]

_WAITING_SHARE = 0.1


def bottleneck(roster: Roster, row: Row, held: bool = False) -> str | None:
    """The role for which the others wait, if any. `held` says that the grid holds up training."""
    missing = roster.missing()
    for role in ("replay", "learner", "inference"):
        if role in missing:
            return role
    if held:
        return "evaluator"
    return bottleneck_from_waits(row["actors_waiting"], row["learner_waiting"])


def bottleneck_from_waits(actors: float, learner: float) -> str | None:
    """Names the bottleneck, from the shares of their time that actors and learner wait."""
    if min(actors, learner) > 0.5:  # the ratio holds back one side at most
        return "replay"
    if max(actors, learner) < _WAITING_SHARE:
        return None
    return "learner" if actors > learner else "actors"


def status_report(
    roster: Roster, phase: Phase, progress: Row, rates: dict[str, float], held: bool = False
) -> Report:
    """The latest progress, the bottleneck, and a row for each role. `rates` are by incarnation."""
    lags, order = roster.weight_lags(), list(roster.slots)
    roles = [
        {
            "role": member.role,
            "index": member.index,
            "host": member.host,
            "pid": member.pid,
            "state": _state(member),
            "silent_seconds": round(member.silence, 1),
            "long_call": None if member.left else member.long_call,
            "rate": rates.get(incarnation, 0.0),
            "lag_updates": lags.get(incarnation),
            "restarts": member.restarts,
            "counters": member.counters,
        }
        for incarnation, member in roster.members.items()
    ]
    return progress | {
        "phase": phase,
        "bottleneck": bottleneck(roster, progress, held) if phase == "running" else None,
        "missing": roster.missing() if phase == "running" else {},
        "awaited": roster.missing() if phase == "starting" else {},
        "roles": sorted(roles, key=lambda row: (order.index(row["role"]), row["index"])),
    }


def score_report(results: Results, seconds: float) -> Report:
    """The best policy's held-out score, if it has one yet, and the latest score with its age."""
    best, latest = results.best and results.best.reported, results.latest
    return {
        "eval_return": best and best.mean_return,
        "eval_standard_error": best and best.standard_error,
        "latest_evaluation": latest and latest | {"age_seconds": seconds - latest["seconds"]},
    }


def _state(member: Member) -> str:
    if not member.present:
        return "left" if member.left else "silent"
    return "ready" if member.ready else "starting"
