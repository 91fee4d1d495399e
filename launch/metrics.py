"""Rates and means from the roles' running totals, written as JSON lines and TensorBoard events."""

import io
import json
import os
import time
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event  # pyright: ignore
from tensorboard.summary.writer.record_writer import RecordWriter

from ..protocol.messages import Role
from .roster import Roster
from .run_folder import RunFolder

Row = dict[str, float]

_WORK = {
    "actor": "env_steps",
    "replay": "collected_steps",
    "learner": "updates",
    "inference": "answered_steps",
    "evaluator": "played_steps",
}
_LONGEST_LINE = 4096
_REPLAY_COUNTERS = (
    "duplicate_chunks",
    "dropped_records",
    "late_priorities",
    "refused_requests",
)


class Meter:
    """Each reading covers the time since the one before."""

    def __init__(self, roster: Roster, seconds: float, frames_per_step: int = 1) -> None:
        self.rates: dict[str, float] = {}  # by incarnation: its role's work per second
        self._roster, self._seconds, self._frames_per_step = roster, seconds, frames_per_step
        self._totals: dict[tuple[Role, str], float] = {}
        self._work: dict[str, float] = {}

    def read(self, seconds: float) -> Row:
        roster = self._roster
        interval, self._seconds = max(seconds - self._seconds, 1e-9), seconds
        work = {key: m.counters.get(_WORK[m.role], 0) for key, m in roster.members.items()}
        self.rates = {key: (now - self._work.get(key, now)) / interval for key, now in work.items()}
        self._work = work
        actors = [actor for actor in roster.of("actor") if actor.ready]
        steps, episodes = self._gain("actor", "env_steps"), self._gain("actor", "episodes")
        updates = self._gain("learner", "updates")
        actor_wait = self._gain("actor", "waited_seconds") / max(1, len(actors))
        row: Row = {
            "seconds": round(seconds, 3),
            "env_steps": int(roster.total("actor", "env_steps")),
            "updates": int(roster.total("learner", "updates")),
            "episodes": int(roster.total("actor", "episodes")),
            "stored_steps": int(roster.current("replay", "stored_steps")),
            "stored_bytes": int(roster.current("replay", "stored_bytes")),
            "learner_threads": int(roster.current("learner", "threads")),
            "restarts": sum(roster.starts.values()) - len(+roster.starts),
            "env_steps_per_second": steps / interval,
            "updates_per_second": updates / interval,
            "actors_waiting": min(1, actor_wait / interval),
            "learner_waiting": min(1, self._gain("learner", "waited_seconds") / interval),
        }
        returns, loss = self._gain("actor", "return_sum"), self._gain("learner", "loss_sum")
        if self._frames_per_step > 1:
            row["frames"] = row["env_steps"] * self._frames_per_step
        if episodes:
            row["train_return"] = returns / episodes
        if updates:
            row["loss"] = loss / updates
        if row["updates"] and actors:
            newest = roster.newest_weights()
            row["weight_lag"] = sum(actor.lag_behind(newest) for actor in actors) / len(actors)
            row["sample_age"] = roster.current("replay", "sample_age")
        if collected := roster.total("replay", "collected_steps"):
            row["replay_ratio"] = roster.total("replay", "trained_steps") / collected
        return row | {name: int(roster.total("replay", name)) for name in _REPLAY_COUNTERS}

    def _gain(self, role: Role, counter: str) -> float:
        now = self._roster.total(role, counter)
        before, self._totals[role, counter] = self._totals.get((role, counter), now), now
        return now - before


class MetricsLog:
    def __init__(self, folder: RunFolder) -> None:
        folder.tensorboard.mkdir(exist_ok=True)
        self._lines = folder.metrics.open("ab+", buffering=0)
        # A killed coordinator may have left half a line.
        start = self._lines.seek(max(0, self._lines.seek(0, os.SEEK_END) - _LONGEST_LINE))
        self._lines.truncate(start + self._lines.read().rfind(b"\n") + 1)
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._events = (folder.tensorboard / name).open("ab", buffering=0)
        self._add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, kind: str, row: Row) -> None:
        _append_whole(self._lines, json.dumps({"kind": kind} | row).encode() + b"\n")
        event = Event(wall_time=time.time(), step=int(row["env_steps"]))
        for name, value in row.items():
            if name != "env_steps":
                event.summary.value.add(tag=f"{kind}/{name}", simple_value=value)  # pyright: ignore
        self._add_event(event)

    def close(self) -> None:
        self._lines.close()
        self._events.close()

    def _add_event(self, event: Event) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        _append_whole(self._events, record.getvalue())


def _append_whole(file: BinaryIO, data: bytes) -> None:
    """On a full disk, a part of an entry would spoil the next one too."""
    end = file.seek(0, os.SEEK_END)
    if file.write(data) != len(data):
        file.truncate(end)
        raise OSError("the disk is full")
