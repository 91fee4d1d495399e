"""Teams: tiny Hanabi by each method, Hanabi-Small, simple spread, cross-play and full Hanabi."""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from commands import machine
from timed_training import Task, describe, measure_seeds, qtroupe

# The published network, batch and sequences, with the rest cut down to two cores.
FULL_ON_TWO_CORES = (
    "actors={count: 1, envs: 64}",
    "replay={capacity: 200000, warmup: 5000, ratio: 4}",
    "learner={lr: 5e-4, target_every: 50, publish_every: 2, threads: 2}",
    "evaluation={episodes: 100, envs: 100, every: 20000, schedule: budget}",
)
# The same network, with so small a batch that two cores make thousands of updates.
SMALL_BATCHES = (
    *FULL_ON_TWO_CORES,
    "agent={gamma: 0.9, n_step: 1, sequence_length: 8, stride: 8}",
    "learner={batch_size: 16, publish_every: 20, threads: 1}",
)
TASKS = {
    "tiny-sad": Task("tiny-hanabi", 10, 60, 5, episodes=1000),
    "tiny-vdn": Task("tiny-hanabi", 10, 60, 5, ("team.sad=false",), False, 1000),
    "tiny-independent": Task("tiny-hanabi", 10, 60, 5, ("team=null",), False, 1000),
    "hanabi-small": Task("hanabi-small", 7.5, 1800, 1, episodes=1000),
    "hanabi-small-recurrent": Task("hanabi-small-recurrent", 7.2, 1800, 1, episodes=2000),
    "simple-spread": Task("simple-spread", -20, 300, 1, episodes=1000, beside_random=True),
    "hanabi": Task("hanabi", 0.5, 600, 1, FULL_ON_TWO_CORES, episodes=500, beside_random=True),
    "hanabi-small-batches": Task("hanabi", 0.5, 420, 1, SMALL_BATCHES, episodes=500),
}
CROSSPLAY_RUNS = [("plain", 0), ("plain", 1), ("other-play", 0), ("other-play", 1)]
CROSSPLAY_SETTINGS = ("stop={env_steps: 2e6, seconds: null}",)


def crossplay(heat_map: Path) -> dict[str, Any]:
    """Inline and to a count of steps, so that each run is the same however fast the machine is."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:

        def train(method: str, seed: int) -> Path:
            run_dir = Path(folder, f"{method}-{seed}")
            own = [f"seed={seed}", f"team.other_play={json.dumps(method == 'other-play')}"]
            qtroupe(
                "train", "hanabi-small", *CROSSPLAY_SETTINGS, *own, "--inline", "--run-dir", run_dir
            )
            return run_dir

        runs = list(pool.map(train, *zip(*CROSSPLAY_RUNS, strict=True)))
        report = json.loads(qtroupe("crossplay", *runs, "--heat-map", heat_map, "--json"))
    return report | {"runs": [run.name for run in runs]}


def main() -> None:
    parts = [*TASKS, "crossplay"]
    parser = argparse.ArgumentParser("scripts/bench team", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--part", action="append", choices=parts, help="default: all, in 2 hours")
    parser.add_argument("--seeds", type=int, help="default: each task's own number")
    parser.add_argument(
        "--heat-map", type=Path, default=Path(tempfile.gettempdir(), "crossplay.png")
    )
    options = parser.parse_args()

    from qtroupe.tools.crossplay import format_crossplay

    results = {}
    for name in options.part or parts:
        if name == "crossplay":
            results[name] = crossplay(options.heat_map)
            text = format_crossplay(results[name])
        else:
            results[name] = measure_seeds(
                name, TASKS[name], range(options.seeds or TASKS[name].seeds)
            )
            text = describe(name, results[name])
        print(text, file=sys.stderr if options.json else None, flush=True)
    if options.json:
        # Ratios are ours ÷ a peer's, and this benchmark compares with fixed marks.
        print(json.dumps({"machine": machine(), "tasks": results, "ratios": {}}, indent=2))


if __name__ == "__main__":
    main()
