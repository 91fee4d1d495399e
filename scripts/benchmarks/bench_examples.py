"""Trains each algorithm of examples/algorithms on its task. Exits with 1 unless all solve it."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from commands import command, machine

from qtroupe.configs.loading import load_config

EXAMPLES = Path(__file__).parents[2] / "examples/algorithms"
# For each task, what `eval` should reach: the mean return, or the mean of a figure from `info`.
MARKS = {
    "CartPole-v1": ("mean_return", 475),
    "Pendulum-v1": ("mean_return", -180),
    "hindsight:BitFlip": ("is_success", 0.95),
}


def measure(config: Path, seed: int) -> dict[str, float]:
    def run(*arguments: object) -> bytes:
        return subprocess.check_output(command(*arguments), cwd=EXAMPLES)

    figure, mark = MARKS[load_config(config).env.id]
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        run("train", config, f"seed={seed}", "--run-dir", folder)
        seconds = time.monotonic() - started
        result = json.loads(run("eval", folder, "--episodes", 100, "--json"))
    return {"seconds": round(seconds, 1), "score": (result["info"] | result)[figure], "mark": mark}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench examples", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    runs = {one.stem: measure(one, options.seed) for one in sorted(EXAMPLES.glob("*.yaml"))}
    if options.json:
        print(json.dumps({"machine": machine(), "runs": runs, "ratios": {}}, indent=2))
    else:
        for name, run in runs.items():
            print(f"{name}: {run['score']:g} after {run['seconds']} s (mark {run['mark']:g})")
    sys.exit(0 if all(run["score"] >= run["mark"] for run in runs.values()) else 1)


if __name__ == "__main__":
    main()
