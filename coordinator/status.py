"""A live run's state, from its roles' running totals: the progress lines, and `qtroupe status`."""

from collections import Counter
from typing import Any

from ..configs.schema import Config
from ..core.algorithm_facts import Items
from ..core.figures import FIGURE_COUNT, FIGURE_SUM, FigureNames
from ..core.readable import readable
from ..protocol.messages import HISTOGRAM, METRIC_COUNT, METRIC_SUM, Phase, Role
from ..storage.archive import strip_prefix
from ..tracking.metrics import ALGORITHM_PREFIX, INFO_PREFIX, Row
from ..tracking.results import Results
from .roster import Member, Roster

Report = dict[str, Any]

_WAITING_SHARE = 0.1
_WORK = {
    "actor": "env_steps",
    "replay": "collected_steps",
    "learner": "updates",
    "relay": "versions",
    "inference": "answered_steps",
    "evaluator": "played_steps",
}
_REPLAY_COUNTERS = ("duplicate_chunks", "dropped_records", "late_priorities", "refused_requests")


class Meter:
    """Makes the progress lines. Each reading covers the time since the one before."""

    def __init__(self, config: Config, roster: Roster, frames_per_step: int) -> None:
        self.rates: dict[str, float] = {}  # by incarnation: its role's work per second
        self._roster, self._frames_per_step = roster, frames_per_step
        self._figure_names = FigureNames(config.figure_names)
        self._seconds = 0.0
        self._totals: dict[Role, Counter[str]] = {}
        self._work: dict[str, float] = {}

    def read(self, seconds: float) -> Row:
        roster = self._roster
        interval, self._seconds = max(seconds - self._seconds, 1e-9), seconds
        work = {key: m.counters.get(_WORK[m.role], 0) for key, m in roster.members.items()}
        self.rates = {key: (now - self._work.get(key, now)) / interval for key, now in work.items()}
        self._work = work
        lags = roster.weight_lags()  # of the actors that are ready
        acted, learned, served = map(self._gains, ("actor", "learner", "replay"))
        replay = roster.totals("replay")
        row: Row = {
            "seconds": round(seconds, 3),
            "env_steps": roster.env_steps,
            "updates": int(roster.total("learner", "updates")),
            "episodes": int(roster.total("actor", "episodes")),
            "stored_steps": int(roster.current("replay", "stored_steps")),
            "stored_bytes": int(roster.current("replay", "stored_bytes")),
            "learner_threads": int(roster.current("learner", "threads")),
            "restarts": sum(roster.starts.values()) - len(+roster.starts),
            "env_steps_per_second": acted["env_steps"] / interval,
            "updates_per_second": learned["updates"] / interval,
            "actors_waiting": min(1, acted["waited_seconds"] / max(1, len(lags)) / interval),
            "learner_waiting": min(1, learned["waited_seconds"] / interval),
        }
        if self._frames_per_step > 1:
            row["frames"] = row["env_steps"] * self._frames_per_step
        if served["extra_steps"] > 0:
            row["learner_ahead"] = share_ahead(served)
        if acted["env_steps"] > 0:
            row["train_reward"] = acted["reward_sum"] / acted["env_steps"]
        if acted["episodes"]:
            row["train_return"] = acted["return_sum"] / acted["episodes"]
        if learned["updates"]:
            row["loss"] = learned["loss_sum"] / learned["updates"]
            row["grad_norm"] = learned["grad_norm_sum"] / learned["updates"]
        if row["updates"] and lags:
            row["weight_lag"] = sum(lags.values()) / len(lags)
        if row["updates"] and lags and "sample_age" in replay:
            row["sample_age"] = roster.current("replay", "sample_age")
        learner = roster.totals("learner")  # which counts for a queue of rollouts
        if replay["collected_steps"]:
            trained = replay["trained_steps"] + learner["trained_steps"]
            row["replay_ratio"] = trained / replay["collected_steps"]
        if "late_steps" in learner:
            row["late_steps"] = int(learner["late_steps"])
        for name, mean in _means(learned, METRIC_SUM, METRIC_COUNT):
            row[ALGORITHM_PREFIX + name] = mean
        for name, mean in _means(acted, FIGURE_SUM, FIGURE_COUNT):
            if self._figure_names.admits(name):
                row[INFO_PREFIX + name] = mean
        return row | {name: int(replay[name]) for name in _REPLAY_COUNTERS}

    def histograms(self) -> Row:
        """The gauges of the first learner's newest histograms."""
        learners = [one for one in self._roster.members_of("learner") if not one.index]
        return strip_prefix(HISTOGRAM, learners[0].counters) if learners else {}

    def _gains(self, role: Role) -> Counter[str]:
        """Each counter's growth since the reading before. The first reading only sets the start."""
        totals = self._roster.totals(role)
        before, self._totals[role] = self._totals.get(role, totals), totals
        return Counter({name: total - before[name] for name, total in totals.items()})


def _means(gains: Counter[str], sums: str, counts: str) -> list[tuple[str, float]]:
    """Each name's mean over the updates or episodes that gave it, from counters by prefix."""
    names = sorted(key.removeprefix(counts) for key in +gains if key.startswith(counts))
    return [(name, gains[sums + name] / gains[counts + name]) for name in names]


def describe_training(row: Row) -> str | None:
    """The return of a progress line's episodes, or its reward per step if none has ended."""
    if "train_return" in row:
        return readable(row["train_return"])
    return f"{readable(row['train_reward'])} per step" if "train_reward" in row else None


def takes_turns(config: Config, items: Items) -> bool:
    """Whether actors and learner never work at once, so that each waits by design."""
    return items == "rollouts" and config.agent.rollout_mode == "strict"


def bottleneck(roster: Roster, row: Row, held: bool = False, turns: bool = False) -> str | None:
    """The role for which the others wait, if any. `held` says that the grid holds up training."""
    missing = roster.missing()
    for role in ("replay", "learner", "inference"):
        if role in missing:
            return role
    if held:
        return "evaluator"
    waits = row["actors_waiting"], row["learner_waiting"], row.get("learner_ahead", 0)
    return bottleneck_from_waits(*waits, turns=turns)


def share_ahead(replay: Counter[str]) -> float:
    """The share of the trained steps that went beyond `replay.ratio`, from replay's gains."""
    return min(1, replay["extra_steps"] / (replay["trained_steps"] or 1))


def bottleneck_from_waits(
    actors: float, learner: float, ahead: float = 0, turns: bool = False
) -> str | None:
    """Names the bottleneck, from the shares of their time that actors and learner wait.

    The share of its updates by which the learner is `ahead` of the ratio takes the place of a wait.
    Where they take `turns`, it is the side whose turn is longer.
    """
    # The ratio holds back one side at most, and turns add up to one whole wait.
    both = actors + learner - 1 if turns else min(actors, learner)
    if both > 0.5:
        return "replay"
    learner += ahead * (1 - learner)
    if max(actors, learner) < _WAITING_SHARE:
        return None
    return "learner" if actors > learner else "actors"


def status_report(
    roster: Roster,
    phase: Phase,
    progress: Row,
    rates: dict[str, float],
    held: bool = False,
    turns: bool = False,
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
        "bottleneck": bottleneck(roster, progress, held, turns) if phase == "running" else None,
        "missing": roster.missing() if phase == "running" else {},
        "awaited": roster.missing() if phase == "starting" else {},
        "roles": sorted(roles, key=lambda row: (order.index(row["role"]), row["index"])),
    }


def score_report(results: Results, seconds: float) -> Report:
    """The best policy's held-out score, if it has one yet, and the latest score with its age."""
    best, latest = results.best and results.best.reported, results.latest
    return {
        "eval_return": best and best.mean_return,
        "eval_metric": best and best.metric,
        "eval_standard_error": best and best.standard_error,
        "latest_evaluation": latest and latest | {"age_seconds": seconds - latest["seconds"]},
    }


def _state(member: Member) -> str:
    if not member.present:
        return "left" if member.left else "silent"
    return "ready" if member.ready else "starting"
