"""Trains each algorithm of examples/algorithms on CartPole. Exits with 1 unless all solve it."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from commands import command, machine

EXAMPLES = Path(__file__).parents[2] / "examples/algorithms"
MARK = 475


def measure(config: Path, seed: int) -> dict[str, float]:
    def run(*arguments: object) -> bytes:
        return subprocess.check_output(command(*arguments), cwd=EXAMPLES)

    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        run("train", config, f"seed={seed}", "--run-dir", folder)
        seconds = time.monotonic() - started
        score = json.loads(run("eval", folder, "--episodes", 100, "--json"))["mean_return"]
    return {"seconds": round(seconds, 1), "score": score}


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
            print(f"{name}: {run['score']:g} after {run['seconds']} s")
    sys.exit(0 if all(run["score"] >= MARK for run in runs.values()) else 1)


if __name__ == "__main__":
    main()
