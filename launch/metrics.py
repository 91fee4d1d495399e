"""Rates and means from the roles' running totals, written as JSON lines and TensorBoard events."""

import json
import time

from tensorboard.compat.proto.event_pb2 import Event  # pyright: ignore
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from ..protocol.messages import Role
from .roster import Roster
from .run_folder import RunFolder

Row = dict[str, float]

_REPLAY_COUNTERS = (
    "stored_steps",
    "duplicate_chunks",
    "dropped_records",
    "late_priorities",
    "refused_requests",
)


class Meter:
    """Each reading covers the time since the one before."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._seconds = 0.0
        self._totals: dict[tuple[Role, str], float] = {}

    def read(self, seconds: float) -> Row:
        roster = self._roster
        interval, self._seconds = max(seconds - self._seconds, 1e-9), seconds
        actors = [actor for actor in roster.of("actor") if actor.ready]
        steps, episodes = self._gain("actor", "env_steps"), self._gain("actor", "episodes")
        updates = self._gain("learner", "updates")
        actor_wait = self._gain("actor", "waited_seconds") / max(1, len(actors))
        row: Row = {
            "seconds": round(seconds, 3),
            "env_steps": int(roster.total("actor", "env_steps")),
            "updates": int(roster.total("learner", "updates")),
            "episodes": int(roster.total("actor", "episodes")),
            "env_steps_per_second": steps / interval,
            "updates_per_second": updates / interval,
            "actors_waiting": min(1, actor_wait / interval),
            "learner_waiting": min(1, self._gain("learner", "waited_seconds") / interval),
        }
        returns, loss = self._gain("actor", "return_sum"), self._gain("learner", "loss_sum")
        if episodes:
            row["train_return"] = returns / episodes
        if updates:
            row["loss"] = loss / updates
        if collected := roster.total("replay", "collected_steps"):
            row["replay_ratio"] = roster.total("replay", "trained_steps") / collected
        return row | {name: int(roster.total("replay", name)) for name in _REPLAY_COUNTERS}

    def _gain(self, role: Role, counter: str) -> float:
        before = self._totals.get((role, counter), 0)
        self._totals[role, counter] = now = self._roster.total(role, counter)
        return now - before


class MetricsLog:
    def __init__(self, folder: RunFolder) -> None:
        self._lines = folder.metrics.open("a", encoding="utf-8", buffering=1)
        self._events = EventFileWriter(str(folder.tensorboard), flush_secs=5)

    def write(self, kind: str, row: Row) -> None:
        self._lines.write(json.dumps({"kind": kind} | row) + "\n")
        event = Event(wall_time=time.time(), step=int(row["env_steps"]))
        for name, value in row.items():
            if name != "env_steps":
                event.summary.value.add(tag=f"{kind}/{name}", simple_value=value)  # pyright: ignore
        self._events.add_event(event)

    def close(self) -> None:
        self._lines.close()
        self._events.close()
