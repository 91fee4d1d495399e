"""Each role's peak memory in a short run of a preset, against what start-up predicts."""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from commands import command, end, machine, workload

from qtroupe.configs.loading import load_config
from qtroupe.launch.preflight.memory import process_bytes
from qtroupe.launch.preflight.preflight import preflight

# Only when training starts and ends differs from the preset. Replay is predicted for these steps.
RUNS = {
    "atari-r2d2": ["replay.warmup=20_000", "stop.env_steps=100_000"],
    "atari-apex": ["replay.warmup=10_000", "stop.env_steps=50_000"],
    "pong": ["stop.env_steps=20_000"],
    "minatar": ["stop.env_steps=100_000"],
}


def peak_mib(pid: int) -> float:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return 0
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024 if "VmHWM" in status else 0


def measure(preset: str) -> dict[str, Any]:
    overrides = [*RUNS[preset], "evaluation.episodes=2", "env.max_episode_steps=3000"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:  # as a run would be
        predicted = process_bytes(
            fresh.submit(preflight, load_config(workload(preset), overrides)).result()
        )
    del predicted["inference"], predicted["relay"]
    peaks = dict.fromkeys(predicted, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "processes.json")
        arguments = command("train", workload(preset), *overrides, "--run-dir", folder)
        run = subprocess.Popen(arguments, stdout=sys.stderr)
        try:
            while run.poll() is None:
                for row in json.loads(listing.read_text()) if listing.exists() else []:
                    peaks[row["role"]] = max(peaks[row["role"]], peak_mib(row["pid"]))
                time.sleep(0.2)
        finally:
            end(run, 10)
        if run.returncode:
            raise SystemExit(f"{preset} ended with status {run.returncode}")
        summary = json.loads(Path(folder, "summary.json").read_text())
    roles = {
        role: {"peak_mib": round(peaks[role]), "predicted_mib": round(size / 2**20)}
        for role, size in predicted.items()
    }
    return {"updates": summary["updates"], "seconds": summary["seconds"], "roles": roles}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench memory", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--preset", action="append", choices=RUNS, help="default: all")
    options = parser.parse_args()
    results = {preset: measure(preset) for preset in options.preset or RUNS}
    if options.json:
        print(json.dumps({"machine": machine(), "presets": results, "ratios": {}}, indent=2))
        return
    for preset, result in results.items():
        print(f"{preset}: {result['updates']} updates in {result['seconds']:.0f} s")
        for role, sizes in result["roles"].items():
            print("  {}: peak {peak_mib} MiB, predicted {predicted_mib}".format(role, **sizes))


if __name__ == "__main__":
    main()
