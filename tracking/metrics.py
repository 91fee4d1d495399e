"""Writes a run's metrics as JSON lines and as TensorBoard events."""

import io
import json
import os
import time
from collections.abc import Iterator

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event  # pyright: ignore
from tensorboard.summary.writer.record_writer import RecordWriter

from ..processes.private_files import private
from ..storage.files import append_whole, open_lines
from .run_folder import RunFolder

Row = dict[str, float]

ALGORITHM_PREFIX = "algorithm/"  # of the metrics that an algorithm's loss returns
INFO_PREFIX = "info/"  # of the figures from the environment's `info`


class MetricsLog:
    """Appends each line to `metrics.jsonl` and to a TensorBoard file."""

    def __init__(self, folder: RunFolder) -> None:
        folder.tensorboard.mkdir(exist_ok=True)
        self._lines = open_lines(folder.metrics)
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._events = private((folder.tensorboard / name).open("ab", buffering=0))
        self._add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, kind: str, row: Row, histograms: Row | None = None) -> None:
        """Only TensorBoard gets the `histograms`."""
        append_whole(self._lines, json.dumps({"kind": kind} | row).encode() + b"\n")
        event = Event(wall_time=time.time(), step=int(row["env_steps"]))
        for name, value in row.items():
            if name != "env_steps":
                event.summary.value.add(tag=f"{kind}/{name}", simple_value=value)  # pyright: ignore
        for name, histogram in _histograms(histograms or {}):
            event.summary.value.add(tag=f"{kind}/{ALGORITHM_PREFIX}{name}", histo=histogram)  # pyright: ignore
        self._add_event(event)

    def close(self) -> None:
        self._lines.close()
        self._events.close()

    def _add_event(self, event: Event) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        append_whole(self._events, record.getvalue())


def _histograms(gauges: Row) -> Iterator[tuple[str, dict[str, object]]]:
    """`NAME/00`, `NAME/01`, … are the least value, the greatest, and the counts of equal bins."""
    series: dict[str, list[float]] = {}
    for key in sorted(gauges):
        series.setdefault(key.rpartition("/")[0], []).append(gauges[key])
    for name, values in series.items():
        low, high, counts = min(values[:2]), max(values[:2]), values[2:]
        limits = np.linspace(low, high, len(counts) + 1)[1:]
        bins = {"bucket_limit": limits, "bucket": counts}
        yield name, {"min": low, "max": high, "num": sum(counts), **bins}
