"""The preset self-play on seven games, and beside OpenSpiel's NFSP and Deep CFR on Leduc poker.

Results and runs are kept in a folder, and the same command goes on where it stopped.
"""

import argparse
import json
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import self_play_judges as judges
import torch
from bench_against import CHECKOUT, git
from bench_defaults import Results
from bench_on_policy import is_due, stored
from commands import command, machine
from defaults_sides import Result, RunFailedError, output_of
from exits import run_benchmark
from peers import python_with
from result_text import label_of, text

from qtroupe.configs.yaml_text import parse_yaml

PEERS, RACE = ("nfsp", "deep-cfr"), "leduc-peers"
_AIM = 5  # times as fast as each peer
_PATIENCE = 600  # seconds beyond its limit, before a run counts as hung
_SHOWN_POINTS = 12  # of a curve


@dataclass(frozen=True)
class Task:
    name: str
    env: str
    judge: Callable[[Path, int | None], Result]
    seconds: float  # for the whole process
    seeds: int = 1
    settings: tuple[str, ...] = ()
    margin: float = 8  # of those seconds, for the start and the exit


_ZOO = ("env.library=pettingzoo",)
_LEDUC = Task("leduc", "leduc_poker", partial(judges.poker, "leduc_poker", 0.3), 300, 3, margin=10)
TASKS = {
    one.name: one
    for one in (
        Task("kuhn", "kuhn_poker", partial(judges.poker, "kuhn_poker", 0.02), 30, 3, margin=5),
        _LEDUC,
        Task("tic-tac-toe", "tic_tac_toe", judges.tic_tac_toe, 30),
        Task("connect-four", "connect_four", partial(judges.connect_four, False), 900, margin=20),
        Task(
            *("connect-four-pettingzoo", "classic/connect_four-v3"),
            *(partial(judges.connect_four, True), 900),
            settings=_ZOO,
            margin=30,
        ),
        Task("rock-paper-scissors", "matrix_brps", judges.rock_paper_scissors, 30),
        Task(
            *("simple-tag", "mpe/simple_tag-v4", judges.simple_tag, 120),
            settings=(*_ZOO, "checkpoint.policy_every=10000"),
            margin=20,
        ),
        replace(_LEDUC, name=RACE, seconds=600, seeds=1),  # the peers' time
    )
}


def judge(task: Task, run: Path, games: int | None) -> Result:
    """The judge's figures, and the run's own curve of NashConv if it has one."""
    found, metrics, key = task.judge(run, games), run / "metrics.jsonl", "info/nash_conv"
    rows = map(json.loads, metrics.read_text().splitlines()) if metrics.exists() else ()
    curve = [(row["seconds"], row[key]) for row in rows if key in row]
    return found | ({"curve": curve} if curve else {})


class Ours:
    at_once = 1
    conditions = None  # the label says them all

    def __init__(self, options: argparse.Namespace) -> None:
        self.label = label_of(
            "ours", *sorted(options.set), seconds=options.seconds, games=options.games
        )
        self.version = git("describe", "--always", "--dirty").decode().strip()
        self._options = options

    def run(self, task: Task, seed: int) -> Result:
        run = self._options.folder / "runs" / self.label / f"{task.name},seed={seed}"
        settings = {"env.id": task.env, "seed": seed, "stop.seconds": task.seconds - task.margin}
        settings |= dict(one.split("=", 1) for one in (*task.settings, *self._options.set))
        if run.exists():
            shutil.rmtree(run)
        train = "train", "self-play", *(f"{key}={value}" for key, value in settings.items())
        started = time.monotonic()
        output_of(command(*train, "--run-dir", run), task.seconds + _PATIENCE, None)
        seconds = round(time.monotonic() - started, 1)
        summary = json.loads((run / "summary.json").read_text())
        facts = {"seconds": seconds, "limit_seconds": task.seconds, "run": str(run)}
        facts |= {"training_seconds": summary["seconds"], "env_steps": summary["env_steps"]}
        found = judge(task, run, self._options.games)
        return facts | found | {"met": found["met"] and seconds <= task.seconds}


class Rival:
    version = "its pinned version"
    at_once = 1
    conditions = None  # the label says them all

    def __init__(self, name: str, seconds: float, threads: int) -> None:
        self.name, self._seconds, self._threads = name, seconds, threads
        self.label = label_of(name, seconds=seconds, threads=threads)

    def run(self, task: Task, seed: int) -> Result:
        script = python_with("open_spiel"), Path(__file__).with_name("peer_open_spiel.py")
        job = map(str, (*script, self.name, self._seconds, seed, self._threads))
        return json.loads(output_of([*job], self._seconds + _PATIENCE, None).splitlines()[-1])


def time_to(mark: float, run: Result) -> float | None:
    """When a run's own curve first reached a NashConv, with all its start and exit added."""
    overhead = run["seconds"] - run["training_seconds"]
    return next((overhead + at for at, one in run.get("curve", ()) if one <= mark), None)


def verdict(own: list[Result], peer: list[Result]) -> Result:
    """Whether our median NashConv, as judged, is as low as the peer's, in a fifth of its time."""
    own, peer = ([run for run in runs if "error" not in run] for runs in (own, peer))
    if not (own and peer):
        return {}
    ours, theirs = (statistics.median(run["nash_conv"] for run in runs) for runs in (own, peer))
    in_time = all(run["seconds"] <= run["limit_seconds"] for run in own)
    times = [time_to(theirs, run) for run in own]
    return {
        "ours": ours,
        "peer": theirs,
        "curve_there_at": times,
        "met": ours <= theirs and in_time,
    }


def run_task(task: Task, options: argparse.Namespace) -> dict[str, Any]:
    task, sides = replace(task, seconds=options.seconds or task.seconds), {"ours": Ours(options)}
    if task.name == RACE:
        sides |= {name: Rival(name, task.seconds, options.peer_threads) for name in PEERS}
        task = replace(task, seconds=task.seconds / _AIM)
    results, seeds = Results(options.folder, [*sides.values()]), range(options.seeds or task.seeds)
    for seed in seeds:
        for name, side in sides.items():
            if is_due(options, name, results.get(side, task, seed)):
                results.make(side, task, seed)
    runs = {name: stored(results, side, task, seeds) for name, side in sides.items()}
    against = {name: verdict(runs["ours"], runs[name]) for name in PEERS if name in sides}
    return {"runs": [run for side in runs.values() for run in side], "against": against}


def describe_run(run: Result) -> list[str]:
    hidden = "side", "task", "seed", "version", "curve"
    lines = [f"    {key}: {text(value)}" for key, value in run.items() if key not in hidden]
    if curve := run.get("curve"):
        shown = curve[:: -(1 + len(curve) // _SHOWN_POINTS)][::-1]
        lines.append("    its own curve: " + ", ".join(f"{y:.3g} at {x:.0f} s" for x, y in shown))
    return lines


def describe(name: str, found: dict[str, Any]) -> str:
    lines = [f"{name}:"]
    for run in found["runs"]:
        lines += [f"  {run['side']}, seed {run['seed']}:", *describe_run(run)]
    lines += [f"  against {peer}: {text(one)}" for peer, one in found["against"].items() if one]
    return "\n".join(lines)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench self-play", description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print only JSON")
    add("--folder", type=Path, default=CHECKOUT / "runs/self-play", help="default: runs/self-play")
    add("--task", action="append", choices=TASKS, help="default: all")
    add("--side", action="append", choices=("ours", *PEERS), help="default: all")
    add("--seeds", type=int, help="default: 3 for kuhn and leduc, and else 1")
    add("--seconds", type=float, help=f"with start and exit; in {RACE}, ours gets a fifth")
    add("--games", type=int, help="against each opponent (default: 100 against MCTS, else 200)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for ours, kept apart")
    add("--peer-threads", type=int, default=1, help="torch's (default: 1)")
    add("--again", action="store_true", help="also repeat the chosen runs that have a result")
    add("--no-runs", action="store_true", help="only print the results that the folder has")
    add("--judge", type=Path, metavar="RUN_DIR", help="only judge this; a policy file needs --task")
    options = parser.parse_args()
    if not all("=" in one for one in options.set):
        parser.error("--set should be like agent.gamma=0.9")
    numbers = options.seeds, options.seconds, options.games, options.peer_threads
    if any(one is not None and one <= 0 for one in numbers):
        parser.error("--seeds, --seconds, --games and --peer-threads should be above 0")
    return options


def task_of(run: Path) -> Task:
    if (config := run / "config.yaml").is_file():
        env = parse_yaml(config.read_text(), str(config))["env"]["id"].replace("_v", "-v")
        if task := next((one for one in TASKS.values() if one.env == env), None):
            return task
    raise RunFailedError(f"{run} is not a run of any task's game: name its judge with --task")


def main() -> None:
    options = parse_options()
    torch.set_num_threads(1)  # for the judges, which take one step at a time
    if run := options.judge:
        found = judge(TASKS[options.task[0]] if options.task else task_of(run), run, options.games)
        lines = [f"{run}:", *describe_run(found)]
    else:
        report = {name: run_task(TASKS[name], options) for name in options.task or TASKS}
        found, lines = (
            {"machine": machine(), "tasks": report},
            map(describe, report, report.values()),
        )
    print(json.dumps(found, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    run_benchmark(main)
