"""Trains with `qtroupe train`, then scores with `qtroupe eval` on unseen seeds."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commands import command, machine

EXAMPLES = Path(__file__).parents[2] / "examples"


@dataclass(frozen=True)
class Task:
    config: str | dict[str, Any]  # a preset, or the contents of a file
    mark: float
    seconds: float
    seeds: int
    overrides: tuple[str, ...] = ()
    should_reach: bool = True
    episodes: int = 100
    beside_random: bool = False
    margin: float = 15  # for start and exit, so that the whole command fits `seconds`
    epsilon: float = 0


def qtroupe(*arguments: object) -> str:
    return subprocess.run(command(*arguments), check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(task: Task, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        config, run_dir = task.config, Path(folder, "run")
        if isinstance(config, dict):
            config = Path(folder, "config.yaml")
            config.write_text(json.dumps(task.config))
        settings = [f"seed={seed}", f"stop.seconds={task.seconds - task.margin}"]
        started = time.monotonic()
        qtroupe("train", config, *task.overrides, *settings, "--run-dir", run_dir)
        seconds = time.monotonic() - started
        summary = json.loads((run_dir / "summary.json").read_text())
        rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]

        def play(epsilon: float) -> dict[str, Any]:
            options = ["--episodes", task.episodes, "--seed", 1000 * seed, "--epsilon", epsilon]
            return json.loads(qtroupe("eval", run_dir, *options, "--json"))

        played, by_chance = play(task.epsilon), play(1) if task.beside_random else None
    score = played["mean_return"]
    return {
        "seed": seed,
        "score": score,
        "seconds": round(seconds, 1),
        "training_seconds": summary["seconds"],
        "stop_reason": summary["stop_reason"],
        "env_steps": summary["env_steps"],
        "updates": summary["updates"],
        "reached": score >= task.mark and seconds <= task.seconds,
        "random_score": by_chance and by_chance["mean_return"],
        "random_standard_error": by_chance and by_chance["standard_error"],
        "curve": [(row["seconds"], row["eval_return"]) for row in rows if "eval_return" in row],
    } | {
        key: played[key]
        for key in ("standard_error", "perfect_share", "lost_share")
        if key in played
    }


def measure_seeds(name: str, task: Task, seeds: Iterable[int]) -> dict[str, Any]:
    runs = []
    for seed in seeds:
        runs.append(measure(task, seed))
        brief = {key: value for key, value in runs[-1].items() if key != "curve"}
        print(name, brief, file=sys.stderr, flush=True)
    return {
        "mark": task.mark,
        "limit_seconds": task.seconds,
        "should_reach": task.should_reach,
        "reached": sum(run["reached"] for run in runs),
        "median_seconds": statistics.median(run["seconds"] for run in runs),
        "runs": runs,
    }


def describe(name: str, result: dict[str, Any]) -> str:
    runs = result["runs"]
    scores = ", ".join(f"{run['score']:.4g} in {run['seconds']:.0f} s" for run in runs)
    control = "" if result["should_reach"] else " (a control, which need not)"
    return f"{name}: {result['reached']} of {len(runs)} reached {result['mark']}{control}: {scores}"


def run_table(name: str, description: str, tasks: dict[str, Task]) -> None:
    """The whole command line of a benchmark that is one table of tasks."""
    parser = argparse.ArgumentParser(f"scripts/bench {name}", description=description)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--task", action="append", choices=tasks, help="default: all")
    parser.add_argument("--seeds", type=int, help="default: each task's own number")
    parser.add_argument("--first-seed", type=int, default=1, help="0 was used for tuning")
    options = parser.parse_args()
    use_examples()
    results, first = {}, options.first_seed
    for one in options.task or tasks:
        seeds = range(first, first + (options.seeds or tasks[one].seeds))
        results[one] = measure_seeds(one, tasks[one], seeds)
    report = {"machine": machine(), "tasks": results, "ratios": {}}
    lines = [describe(*one) for one in results.items()]
    print(json.dumps(report, indent=2) if options.json else "\n".join(lines))


def use_examples() -> None:
    """Lets this process and those that it starts import the modules of `examples/`."""
    sys.path.append(str(EXAMPLES))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [os.getenv("PYTHONPATH"), str(EXAMPLES)])
    )
