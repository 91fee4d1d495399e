"""Each role's resident memory over a long `qtroupe train` run, once replay is full."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from commands import command, end, resident_mib

from qtroupe.core.errors import ConfigError, RunError
from qtroupe.tools.status import fetch_status

ACTORS = 3
CAPACITY = 100_000
SAMPLE_SECONDS = 5.0
SETTLING_SHARE = 0.1  # of the run, after the fill: the first snapshots and evictions allocate
FLAT_SHARE = 0.02  # the most that a role may grow from the first window to the last
WINDOWS = 5


class Reading(NamedTuple):
    seconds: float
    pid: int
    mib: float


def measure_memory(seconds: float) -> dict[str, Any]:
    settings = [
        f"actors.count={ACTORS}",
        f"replay.capacity={CAPACITY}",
        f"checkpoint.every={min(30, seconds / 20)}",
        f"stop.seconds={seconds}",
        "stop.eval_return=null",
    ]
    readings: dict[str, list[Reading]] = defaultdict(list)
    full_at, snapshots = None, 0
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder, "run")
        train = command("train", "cartpole", *settings, "--run-dir", run_dir)
        process = subprocess.Popen(train, stdout=sys.stderr)
        try:
            while process.poll() is None:
                time.sleep(min(SAMPLE_SECONDS, seconds / 100))
                try:
                    status = fetch_status(str(run_dir), None)
                except (ConfigError, RunError):  # not up yet, or too busy to answer
                    continue
                if status["phase"] != "running":
                    continue
                pids = {f"{row['role']}-{row['index']}": row["pid"] for row in status["roles"]}
                for name, pid in ({"coordinator": process.pid} | pids).items():
                    if mib := resident_mib(pid):
                        readings[name].append(Reading(status["seconds"], pid, mib))
                for counters in (r["counters"] for r in status["roles"] if r["role"] == "replay"):
                    snapshots = counters.get("snapshots", snapshots)
                    if full_at is None and counters.get("stored_steps", 0) >= 0.99 * CAPACITY:
                        full_at = status["seconds"]
        finally:
            end(process, patience=30)
        if process.returncode:
            raise SystemExit(f"qtroupe train ended with status {process.returncode}")
        summary = json.loads((run_dir / "summary.json").read_text())
    start = None if full_at is None else full_at + SETTLING_SHARE * seconds
    if start is None or start > seconds / 2:
        raise SystemExit(f"replay was not full early enough in {seconds:g} s: raise --minutes")
    roles = {
        name: _growth([reading for reading in series if reading.seconds >= start])
        for name, series in readings.items()
    }
    return {
        "seconds": summary["seconds"],
        "env_steps": summary["env_steps"],
        "updates": summary["updates"],
        "snapshots": snapshots,
        "capacity": CAPACITY,
        "full_at_seconds": full_at,
        "measured_from_seconds": round(start, 1),
        "flat_share": FLAT_SHARE,
        "flat": all(role["flat"] for role in roles.values()),
        "roles": roles,
    }


def _growth(series: list[Reading]) -> dict[str, Any]:
    times, pids, sizes = zip(*series, strict=True)
    width = max(1, len(series) // WINDOWS)
    first, last = statistics.median(sizes[:width]), statistics.median(sizes[-width:])
    restarts = len(set(pids)) - 1  # a new process would hide a leak
    return {
        "first_mib": round(first, 2),
        "last_mib": round(last, 2),
        "peak_mib": round(max(sizes), 2),
        "last_vs_first": round(last / first, 4),
        "mib_per_hour": round(3600 * statistics.linear_regression(times, sizes).slope, 2),
        "windows_mib": [
            round(statistics.median(sizes[i * width : (i + 1) * width] or sizes[-1:]), 2)
            for i in range(WINDOWS)
        ],
        "readings": len(series),
        "restarts": restarts,
        "flat": last <= first * (1 + FLAT_SHARE) and not restarts,
    }
