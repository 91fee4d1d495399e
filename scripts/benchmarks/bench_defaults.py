"""The defaults on 24 tasks for a minute each, beside an earlier version and Stable-Baselines3.

Results are kept in a folder, and the same command goes on where it stopped.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import defaults_table
from bench_against import CHECKOUT, RELEASE, git, open_sides
from commands import machine
from defaults_sides import Code, Qtroupe, Result, RunFailedError, Side, StableBaselines3
from defaults_tasks import TASKS, Task, random_score, rule_score
from exits import run_benchmark

from qtroupe.configs.settings import flatten_keys
from qtroupe.configs.yaml_text import parse_yaml
from qtroupe.core.errors import ConfigError
from qtroupe.storage.files import write_json

PEERS = ("ppo", "off-policy")
SIDES = ("ours", "old", *PEERS)
PRESETS = ("minatar", "mujoco")  # the families that have one of their name


def read_variant(text: str) -> tuple[str, dict[str, Any]]:
    if not (match := re.fullmatch(r"(\w[\w.+-]{0,39})=(\{.*\})", text, re.ASCII)):
        raise argparse.ArgumentTypeError(f"{text!r} should be like 'long={{agent.n_step: 8}}'")
    try:
        return match[1], parse_yaml(match[2], match[1])
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench defaults", description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print only JSON")
    add("--folder", type=Path, default=CHECKOUT / "runs/defaults", help="default: runs/defaults")
    add("--part", action="append", choices=("tuning", "aside", "extra"), help="default: not extra")
    add("--task", action="append", choices=TASKS, metavar="TASK", help=", ".join(TASKS))
    add("--side", action="append", choices=(*SIDES, "all", "preset"), help="default: ours")
    add("--variant", action="append", type=read_variant, help="of ours (default: 'defaults={}')")
    add("--ppo", action="store_true", help="ours is ppo or recurrent_ppo, labelled 'ppo'")
    add("--revision", default=RELEASE, help=f"the old side (default: {RELEASE})")
    add("--seconds", type=float, default=60, help="from the process's start (default: 60)")
    add("--start-up", type=float, help="its seconds, in place of a measurement for each task")
    add("--peer-seconds", type=float, help="of CPU time (default: --seconds for each CPU)")
    add("--seeds", type=int, default=1)
    add("--no-runs", action="store_true", help="only print the results that the folder has")
    add("--references", action="store_true", help="only measure random play and the rules again")
    options = parser.parse_args()
    options.variant = options.variant or [("ppo" if options.ppo else "defaults", {})]
    families = {TASKS[name].family for name in options.task or ()}
    if "preset" in (options.side or ()) and (options.part or not {*PRESETS} >= families > set()):
        parser.error("--side preset needs --task, and only tasks of MinAtar and MuJoCo")
    if len(dict(options.variant)) < len(options.variant):
        parser.error("each --variant needs a label of its own")
    if options.peer_seconds is None:
        options.peer_seconds = options.seconds * len(os.sched_getaffinity(0))
    if min(options.seconds, options.peer_seconds, options.seeds) <= 0:
        parser.error("--seconds, --peer-seconds and --seeds should be above 0")
    if options.start_up is not None and not 0 <= options.start_up < options.seconds:
        parser.error("--start-up should be from 0 to less than --seconds")
    return options


def choose_sides(options: argparse.Namespace, scratch: Path) -> list[Side]:
    wanted = SIDES if "all" in (options.side or ()) else options.side or ["ours"]
    revision = options.revision if {"old", "preset"} & {*wanted} else "HEAD"
    commit = git("rev-parse", "--short", "--verify", f"{revision}^{{commit}}").decode().strip()
    trees, sides = open_sides(commit, scratch), []
    common = options.folder.resolve(), options.seconds, options.start_up
    if "ours" in wanted:
        version = git("describe", "--always", "--dirty").decode().strip()
        code = Code(version, trees["new"].environment)
        sides += [
            Qtroupe(label, code, *common, one, on_policy=options.ppo)
            for label, one in options.variant
        ]
    if "old" in wanted:
        sides.append(Qtroupe(commit, Code(commit, trees["old"].environment), *common))
    if "preset" in wanted:
        texts = {name: git("show", f"{commit}:configs/{name}.yaml").decode() for name in PRESETS}
        presets = {name: dict(flatten_keys(parse_yaml(text, name))) for name, text in texts.items()}
        code = Code(commit, trees["old"].environment)
        sides.append(Qtroupe(f"{commit}-preset", code, *common, presets=presets))
    return sides + [StableBaselines3(one, options.peer_seconds) for one in PEERS if one in wanted]


class Results:
    """A file for each run, in a folder for each side. A failed run's file stays too."""

    def __init__(self, folder: Path, sides: list[Side]) -> None:
        self._folder = folder / "results"
        for side in sides:
            file = self._folder / side.label / "conditions.json"
            file.parent.mkdir(parents=True, exist_ok=True)
            if not file.exists():
                write_json(file, side.conditions)
            if (earlier := json.loads(file.read_text())) != side.conditions:
                raise SystemExit(
                    f"{side.label} was run in {folder} with {earlier}, and now has "
                    f"{side.conditions}: choose another --folder, or another label for a --variant"
                )

    def get(self, side: Side, task: Task, seed: int) -> Result | None:
        file = self._file(side, task, seed)
        return json.loads(file.read_text()) if file.exists() else None

    def make(self, side: Side, task: Task, seed: int) -> None:
        try:
            result = side.run(task, seed)
        except (RunFailedError, subprocess.CalledProcessError) as error:
            result = {"error": str(error)}
        run = {"side": side.label, "task": task.name, "seed": seed, "version": side.version}
        write_json(self._file(side, task, seed), run | result)
        print(run | result, file=sys.stderr, flush=True)

    def _file(self, side: Side, task: Task, seed: int) -> Path:
        return self._folder / side.label / f"{task.name},seed={seed}.json"


def make_runs(results: Results, runs: list[tuple[Side, Task, int]]) -> None:
    """Those that need the whole machine come first, and their sides take turns."""
    print(f"{len(runs)} runs to go", file=sys.stderr, flush=True)
    for run in [run for run in runs if run[0].at_once == 1]:
        results.make(*run)
    if sharing := [run for run in runs if run[0].at_once > 1]:
        with ThreadPoolExecutor(min(side.at_once for side, *_ in sharing)) as pool:
            list(pool.map(lambda run: results.make(*run), sharing))


def show_references(tasks: list[Task], as_json: bool) -> None:
    found = {one.name: {"random": random_score(one), "reference": rule_score(one)} for one in tasks}
    lines = [
        f"{task.name}: {kind} {score:.6g}, recorded as {getattr(task, kind):.6g}"
        for task in tasks
        for kind, score in found[task.name].items()
        if score is not None
    ]
    print(json.dumps(found, indent=2) if as_json else "\n".join(lines))


def main() -> None:
    options = parse_options()
    parts = options.part or (() if options.task else ("tuning", "aside"))
    tasks = [one for one in TASKS.values() if one.part in parts or one.name in (options.task or ())]
    if options.references:
        return show_references(tasks, options.json)
    with tempfile.TemporaryDirectory() as scratch:
        sides = choose_sides(options, Path(scratch))
        results = Results(options.folder, sides)
        runs = [
            (one, task, seed) for seed in range(options.seeds) for task in tasks for one in sides
        ]
        if not options.no_runs:
            make_runs(results, [run for run in runs if not results.get(*run)])
    rows = [row for run in runs if (row := results.get(*run))]
    peers = [side.label for side in sides if isinstance(side, StableBaselines3)]
    ours = [label for label, _ in options.variant]
    summary = defaults_table.summarise(rows, ours, peers)
    defaults_table.write_for_report(rows, options.folder)
    report = {"machine": machine(), "runs": rows} | summary
    return print(json.dumps(report, indent=2) if options.json else defaults_table.describe(report))


if __name__ == "__main__":
    run_benchmark(main)
