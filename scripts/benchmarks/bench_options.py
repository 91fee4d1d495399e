"""Turns each learning option the other way, in short inline runs of one core each."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from processes import machine
from qtroupe.processes.threads import start_with_one_thread


class Study(NamedTuple):
    config: str | dict[str, Any]
    tasks: dict[str, list[str]]
    variants: dict[str, list[str]]


STUDIES = {
    "defaults": Study(
        {"evaluation": {"episodes": 16, "envs": 16, "every": 8000}},
        {
            "CartPole": ["env.id=CartPole-v1", "stop.seconds=7"],
            "MountainCar": ["env.id=MountainCar-v0", "stop.seconds=14"],
            "Taxi": ["env.id=Taxi-v4", "stop.seconds=8"],
        },
        {
            "as shipped": [],
            "no normalize_inputs": ["agent.network.normalize_inputs=false"],
            "output_scale 1": ["agent.network.output_scale=1"],
            "hold 1": ["actors.hold=1"],
            "no epsilon decay": ["actors.epsilon_decay_updates=0"],
            "no layer_norm": ["agent.network.layer_norm=false"],
            "no soft_target": ["learner.soft_target=false"],
        },
    ),
    "minatar": Study(
        "minatar",
        {
            "Asterix": [
                "env.id=MinAtar/Asterix-v0",
                "stop.seconds=40",
                "evaluation.every=50_000",
                "learner.lr_decay_updates=3000",
            ]
        },
        {
            "as shipped": [],
            "no munchausen": ["agent.munchausen=0"],
            "convolution, not egocentric": ["agent.network.egocentric=false"],
            "no layer_norm": ["agent.network.layer_norm=false"],
            "constant lr": ["learner.lr_decay_updates=null"],
            "ratio 8": ["replay.ratio=8"],
            "batch 64": ["learner.batch_size=64", "learner.lr_decay_updates=6000"],
        },
    ),
}


def late_return(config: str | dict[str, Any], overrides: list[str]) -> float:
    """The mean of the second half of a run's evaluations."""
    from qtroupe.launch import train

    with tempfile.TemporaryDirectory() as folder:
        settings = [*overrides, "learner.threads=1", "checkpoint.replay=false"]
        settings += ["evaluation.schedule=budget"]
        train(config, settings, run_dir=folder, inline=True, quiet=True)
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        scores = [row["eval_return"] for row in rows if "eval_return" in row]
    return statistics.mean(scores[len(scores) // 2 :])


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench options", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--study", action="append", choices=STUDIES, help="default: all")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    start_with_one_thread()
    results: dict[str, list[float]] = {}
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:
        pending = {
            f"{task}, {variant}": [
                pool.apply_async(late_return, (study.config, [*base, *change, f"seed={seed}"]))
                for seed in range(options.seeds)
            ]
            for study in map(STUDIES.get, options.study or STUDIES)
            for variant, change in study.variants.items()
            for task, base in study.tasks.items()
        }
        for name, runs in pending.items():
            results[name] = [run.get() for run in runs]
            scores = ", ".join(f"{score:.3g}" for score in results[name])
            line = f"{name}: {statistics.mean(results[name]):.3g} ({scores})"
            print(line, file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps({"machine": machine(), "returns": results, "ratios": {}}, indent=2))


if __name__ == "__main__":
    main()
