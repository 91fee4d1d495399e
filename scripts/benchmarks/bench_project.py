"""What figures from `info` cost, and what a warm start and demonstrations gain."""

import argparse
import contextlib
import functools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from bare_learner import plan_of
from bench_actor import whole_actor
from rounds import interleave, rate_of
from timed_training import EXAMPLES, Task, describe, measure_seeds, qtroupe, use_examples

from processes import machine
from qtroupe.envs.tallies import Tally

INVENTORY, LOCK = (str(EXAMPLES / f"{name}.yaml") for name in ("inventory", "lock"))
CHANGED_COSTS = "env.kwargs.holding=0.6"  # three times as much
POOR_RULE = "start.demonstrations={id: 'inventory:base_stock', kwargs: {levels: [16, 16, 14]}}"
DEMONSTRATED = {
    f"{name} {algorithm}": Task(config, mark, 60, 3, (f"algorithm={algorithm}", *more), reaches)
    for algorithm in ("apex", "r2d2")
    for name, config, mark, reaches, more in [
        ("lock", LOCK, 1, True, ()),
        ("lock without", LOCK, 1, False, ("start=null",)),
        ("lock, careless", LOCK, 1, True, ("start.demonstrations=lock:careless_teacher",)),
        ("inventory, poor rule", INVENTORY, -300, True, (POOR_RULE,)),
    ]
}


def figure_cost(rounds: int) -> dict[str, Any]:
    """An actor's rate on the inventory, with a sum and a last value, and with no `info` read."""

    class NoTally(Tally):
        def __init__(self, _: object) -> None:
            super().__init__({})

        def end(self) -> dict[str, float]:
            self._final = {}
            return self._final

    plan, loops = plan_of(INVENTORY, "replay.ratio=null"), {}
    with contextlib.ExitStack() as cleanup:
        loops["figures"] = whole_actor(plan, cleanup)
        with mock.patch("qtroupe.envs.serial.Tally", NoTally):
            loops["none"] = whole_actor(plan, cleanup)
        sides = {name: functools.partial(rate_of, loop, 0.25) for name, loop in loops.items()}
        return interleave(sides, rounds)


def curve(run: Path, *overrides: str) -> list[tuple[int, float]]:
    qtroupe("train", INVENTORY, *overrides, "--inline", "--run-dir", run)
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(row["env_steps"], row["eval_return"]) for row in rows if "eval_return" in row]


def warm_start(seed: int, folder: Path, old: Path) -> dict[str, Any]:
    """The steps to a score on changed costs, which is the new run's own best, less 5%."""
    changed = f"seed={seed}", CHANGED_COSTS
    new = curve(folder / f"new-{seed}", *changed)
    mark = 1.05 * max(score for _, score in new)
    new_steps = next(steps for steps, score in new if score >= mark)
    budget = f"stop.env_steps={new_steps // 2}"
    warm = curve(folder / f"warm-{seed}", *changed, f"start.weights={old}", budget)
    warm_steps = next((steps for steps, score in warm if score >= mark), None)
    result = {"mark": mark, "new": new_steps, "warm": warm_steps, "curves": [new, warm]}
    print(result, file=sys.stderr, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench project", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parts = ["figures", "warm-start", "demonstrations"]
    parser.add_argument("--part", action="append", choices=parts, help="default: all")
    parser.add_argument("--task", action="append", choices=DEMONSTRATED, help="default: all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--old", type=Path, help="a run of inventory.yaml. Default: train one.")
    options = parser.parse_args()
    use_examples()

    report: dict[str, Any] = {"machine": machine()}
    chosen, lines = options.part or parts, []
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    if "figures" in chosen:
        report["figures"] = figure_cost(rounds=41)
        lines.append(f"steps/s with and without figures: {report['figures']}")
    if "warm-start" in chosen:
        with tempfile.TemporaryDirectory() as folder:
            if not (old := options.old):
                curve(old := Path(folder, "old"))
            report["warm_start"] = runs = [warm_start(seed, Path(folder), old) for seed in seeds]
        shares = [(run["warm"] or float("inf")) / run["new"] for run in runs]
        lines.append(f"a warm start's share of the steps: {statistics.median(shares):.2f} {shares}")
    for name in (options.task or DEMONSTRATED) if "demonstrations" in chosen else ():
        report[name] = measure_seeds(name, DEMONSTRATED[name], seeds)
        lines.append(describe(name, report[name]))
    print(json.dumps(report, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
