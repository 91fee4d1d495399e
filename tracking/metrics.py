"""Writes a run's metrics as JSON lines and as TensorBoard events."""

import io
import json
import os
import time
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event  # pyright: ignore
from tensorboard.summary.writer.record_writer import RecordWriter

from .run_folder import RunFolder

Row = dict[str, float]

ALGORITHM_PREFIX = "algorithm/"  # of the metrics that an algorithm's loss returns
_LONGEST_LINE = 2**17


class MetricsLog:
    """Appends each line to `metrics.jsonl` and to a TensorBoard file."""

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
    """Appends all of `data` or nothing, since a part would spoil the next entry too."""
    end = file.seek(0, os.SEEK_END)
    if file.write(data) != len(data):
        file.truncate(end)
        raise OSError("the disk is full")
