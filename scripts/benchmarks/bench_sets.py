"""Picking from sets on the defaults: dispatch, tours, and what room for more items costs.

Results and runs are kept in a folder, and the same command goes on where it stopped.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import sets_judges as judges
import torch
from bench_against import CHECKOUT, git
from bench_defaults import Results
from bench_on_policy import is_due, stored
from commands import command, cpu_seconds, end, machine, proportional_mib, wait_for_seconds
from defaults_sides import Result, RunFailedError, output_of
from defaults_tasks import MODULE_FOLDERS
from exits import run_benchmark
from result_text import label_of, text

from qtroupe.agents import Policy, load_policy

ALGORITHMS, ROOMS = ("ppo", "apex"), (20, 1000)
_SECONDS, _MARGIN = 180, 8  # for the whole process, and of those for its start and exit
_ROOM_SECONDS, _SETTLING = 20, 4  # that are measured, and that go before them
_ROOM_AIM = 1.5
_PATIENCE = 600  # seconds beyond its limit, before a run counts as hung


@dataclass(frozen=True)
class Task:
    name: str
    env: str
    picked: str
    judge: Callable[[str, Policy], Result] | None = None


ROOM = Task("room", "heaps:Heaps", "items")
TASKS = {
    one.name: one
    for one in (
        Task("dispatch", "dispatch:Dispatch", "jobs", judges.dispatch),
        Task("dispatch-sequence", "dispatch:DispatchSequence", "jobs", judges.dispatch),
        Task("tours", "tours:Tours", "cities", judges.tours),
        ROOM,
    )
}


class Ours:
    at_once = 1
    conditions = None  # the label says them all

    def __init__(self, algorithm: str, options: argparse.Namespace) -> None:
        self.label = label_of(algorithm, *sorted(options.set), seconds=options.seconds)
        self.version = git("describe", "--always", "--dirty").decode().strip()
        self._algorithm, self._options = algorithm, options

    def run(self, task: Task, seed: int) -> Result:
        if not task.judge:
            return self._compare_rooms(seed)
        run = self._options.folder / "runs" / self.label / f"{task.name},seed={seed}"
        limit = self._options.seconds or _SECONDS
        train = self._command(task, run, {"seed": seed, "stop.seconds": limit - _MARGIN})
        started = time.monotonic()
        output_of(train, limit + _PATIENCE, None)
        seconds = round(time.monotonic() - started, 1)
        summary = json.loads((run / "summary.json").read_text())
        facts = {"seconds": seconds, "limit_seconds": limit, "run": str(run)}
        facts |= {key: summary[key] for key in ("env_steps", "updates")}
        found = task.judge(task.env, load_policy(run))
        return facts | found | {"met": found["met"] and seconds <= limit}

    def _command(self, task: Task, run: Path, settings: dict[str, Any]) -> list[str]:
        """That which trains into an empty folder."""
        if run.exists():
            shutil.rmtree(run)
        run.parent.mkdir(parents=True, exist_ok=True)
        env = {"env.id": task.env, "env.sets": {task.picked: {"pick": True}}}
        config = run.with_name(f"{run.name}.yaml")
        config.write_text(json.dumps(env | {"algorithm": self._algorithm} | settings))
        return command("train", config, *self._options.set, "--run-dir", run)

    def _compare_rooms(self, seed: int) -> Result:
        """For each form, how many times as bad the large room is, in each figure."""
        found, met = {}, True
        for form in ("table", "sequence"):
            small, large = (self._watch(seed, room, form == "sequence") for room in ROOMS)
            factors = {key: large[key] / small[key] for key in small}
            factors["updates_per_second"] **= -1
            found |= {f"{form}_{ROOMS[0]}": small, f"{form}_{ROOMS[1]}": large}
            found[f"{form}_factors"], met = factors, met and max(factors.values()) <= _ROOM_AIM
        return found | {"met": met}

    def _watch(self, seed: int, room: int, sequence: bool) -> Result:
        """A live run's figures, between two of its status reports."""
        settings = {"seed": seed, "env.kwargs": {"room": room, "sequence": sequence}}
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder, "run")
            train = self._command(ROOM, run, settings | {"stop.seconds": _PATIENCE})
            process = subprocess.Popen(train, stdout=subprocess.DEVNULL)
            try:
                first = _reading(process, run, _SETTLING)
                seconds = first["seconds"] + (self._options.seconds or _ROOM_SECONDS)
                last = _reading(process, run, seconds)
            finally:
                end(process, 60)
        grown = {key: last[key] - first[key] for key in first}
        if not grown["updates"]:
            raise RunFailedError("it made no update: give it more --seconds")
        found = {
            "updates_per_second": grown["updates"] / grown["seconds"],
            "cpu_ms_per_update": 1000 * grown["cpu_seconds"] / grown["updates"],
            "memory_mib": last["memory_mib"],
        }
        if self._algorithm == "apex":  # while replay grows, without the index that it starts with
            counted = grown if grown["stored_steps"] > 0 else last
            found["bytes_per_step"] = counted["stored_bytes"] / counted["stored_steps"]
        return found


def _reading(process: subprocess.Popen[bytes], run: Path, seconds: float) -> dict[str, float]:
    status = wait_for_seconds(process, str(run), seconds)
    pids = [process.pid, *(one.pid for one in psutil.Process(process.pid).children(True))]
    found = {key: status[key] for key in ("seconds", "updates", "stored_steps", "stored_bytes")}
    used = {"cpu_seconds": cpu_seconds, "memory_mib": proportional_mib}
    return found | {key: sum(map(measure, pids)) for key, measure in used.items()}


def run_task(task: Task, options: argparse.Namespace) -> list[Result]:
    algorithms = options.algorithm or (ALGORITHMS if task is ROOM else ALGORITHMS[:1])
    sides = [Ours(name, options) for name in algorithms]
    results, seeds = (
        Results(options.folder, sides),
        range(options.seeds or (3 if task.judge else 1)),
    )
    for seed, side in itertools.product(seeds, sides):
        if is_due(options, side.label, results.get(side, task, seed)):
            results.make(side, task, seed)
    return [run for side in sides for run in stored(results, side, task, seeds)]


def describe(name: str, runs: list[Result]) -> str:
    lines, hidden = [f"{name}:"], ("side", "task", "seed", "version")
    for run in runs:
        lines.append(f"  {run['side']}" + (f", seed {run['seed']}:" if "seed" in run else ":"))
        lines += [f"    {key}: {text(value)}" for key, value in run.items() if key not in hidden]
    return "\n".join(lines)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench sets", description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print only JSON")
    add("--folder", type=Path, default=CHECKOUT / "runs/sets", help="default: runs/sets")
    add("--task", action="append", choices=TASKS, help="default: all")
    add("--algorithm", action="append", choices=ALGORITHMS, help="default: ppo, and both for room")
    add("--seeds", type=int, help="default: 3, and 1 for room")
    add("--seconds", type=float, help="with start and exit (default: 180); for room, measured (20)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="results are kept apart")
    add("--again", action="store_true", help="also repeat the chosen runs that have a result")
    add("--no-runs", action="store_true", help="only print the results that the folder has")
    add("--judge", type=Path, metavar="RUN_DIR", help="only judge this run or policy on --task")
    options = parser.parse_args(namespace=argparse.Namespace(side=None))
    if not all("=" in one for one in options.set):
        parser.error("--set should be like agent.gamma=0.9")
    if any(one is not None and one <= 0 for one in (options.seeds, options.seconds)):
        parser.error("--seeds and --seconds should be above 0")
    if options.judge and ROOM.name in (options.task or TASKS):
        parser.error("--judge needs a --task, other than room")
    return options


def main() -> None:
    options = parse_options()
    paths = filter(None, [os.getenv("PYTHONPATH"), *MODULE_FOLDERS])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    torch.set_num_threads(1)
    report = {}
    for task in map(TASKS.__getitem__, options.task or TASKS):
        if options.judge and task.judge:
            found = task.judge(task.env, load_policy(options.judge))
            report[task.name] = [{"side": str(options.judge)} | found]
        else:
            report[task.name] = run_task(task, options)
    whole, lines = {"machine": machine(), "tasks": report}, map(describe, report, report.values())
    print(json.dumps(whole, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    run_benchmark(main)
