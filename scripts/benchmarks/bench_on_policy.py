"""PPO and IMPALA beside Stable-Baselines3, SBX and Sample Factory: times to a score, and curves.

Results are kept in a folder, and the same command goes on where it stopped.
"""

import argparse
import json
import math
import os
import sys
import urllib.parse
from pathlib import Path
from typing import Any

import on_policy_curves as curves
import on_policy_races as races
from bench_against import CHECKOUT, git
from bench_defaults import Results, make_runs
from commands import machine
from exits import run_benchmark
from peers import python_with

TASKS = {one.name: one for one in (*races.RACES, *curves.COURSES)}
MATCHED = "sb3-matched"  # the peer of the curves


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench on-policy", description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print only JSON")
    add("--folder", type=Path, default=CHECKOUT / "runs/on-policy", help="default: runs/on-policy")
    add("--race", action="append", choices=TASKS, help="default: all")
    add("--side", action="append", choices=["ours", *races.PEERS, MATCHED], help="default: all")
    add("--seeds", type=int, help="default: 3 for classic control and curves, and else 1")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for ours, kept apart")
    add("--peer-seconds", type=float, help="its limit (default: the aim's ratio times our median)")
    add("--peer-threads", type=int, default=1, help="torch's, in Stable-Baselines3 (default: 1)")
    add("--again", action="store_true", help="also repeat the chosen runs that have a result")
    add("--no-runs", action="store_true", help="only print the results that the folder has")
    options = parser.parse_args()
    if not all("=" in one for one in options.set):
        parser.error("--set should be like agent.gamma=0.9")
    numbers = options.seeds, options.peer_seconds, options.peer_threads
    if any(one is not None and one <= 0 for one in numbers):
        parser.error("--seeds, --peer-seconds and --peer-threads should be above 0")
    options.label = urllib.parse.quote(",".join(["ours", *sorted(options.set)]), safe=",=[]")
    options.version = git("describe", "--always", "--dirty").decode().strip()
    return options


def stored(results: Results, side: Any, task: Any, seeds: range) -> list[dict[str, Any]]:
    return [run for seed in seeds if (run := results.get(side, task, seed))]


def is_due(options: argparse.Namespace, name: str, run: Any, limit: float = 0) -> bool:
    """Whether a side must run: it has no result, failed, or was stopped before this `limit`."""
    if options.no_runs or name not in (options.side or [name]):
        return False
    if options.again or not run or "error" in run:
        return True
    return not run.get("reached") and run.get("limit", limit) < limit


def run_race(race: races.Race, options: argparse.Namespace) -> dict[str, Any]:
    ours = races.Ours(options.label, options.version, options.set)
    rivals = [races.Rival(name, options.peer_threads) for name in race.peers]
    results, seeds = Results(options.folder, [ours, *rivals]), range(options.seeds or race.seeds)
    for seed in seeds:
        if is_due(options, "ours", results.get(ours, race, seed)):
            results.make(ours, race, seed)
    own = stored(results, ours, race, seeds)
    sides = {ours.label: {"runs": own}}
    for rival in rivals:
        aim = races.PEERS[rival.name][1]
        rival.seconds = options.peer_seconds or math.ceil(aim * (races.time_to_mark(own) or 0))
        for seed in seeds:
            if not is_due(options, rival.name, results.get(rival, race, seed), rival.seconds):
                continue
            if not rival.seconds:
                print(f"{rival.name} needs a time of ours, or --peer-seconds", file=sys.stderr)
                break
            results.make(rival, race, seed)
        theirs = stored(results, rival, race, seeds)
        sides[rival.label] = {"runs": theirs} | races.verdict(own, theirs, aim)
    return sides


def run_course(course: curves.Course, options: argparse.Namespace) -> list[dict[str, Any]]:
    sides = {
        "ours": curves.Tracer(options.label, options.version, options.set),
        MATCHED: curves.Tracer(MATCHED, races.Rival.version, None),
    }
    results, seeds = Results(options.folder, [*sides.values()]), range(options.seeds or 3)
    due = [
        (side, course, seed)
        for seed in seeds
        for name, side in sides.items()
        if is_due(options, name, results.get(side, course, seed))
    ]
    if any(side.label == MATCHED for side, *_ in due):
        python_with("sb3")  # installs it once, and not in two threads
    make_runs(results, due)
    found = (stored(results, side, course, seeds) for side in sides.values())
    return curves.compare(course, *([r["curve"] for r in runs if "curve" in r] for runs in found))


def main() -> None:
    options, report, lines = parse_options(), {}, []
    paths = str(Path(__file__).resolve().parent), os.getenv("PYTHONPATH")  # for `episode_log`
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    for name in options.race or TASKS:
        if isinstance(task := TASKS[name], races.Race):
            report[name] = run_race(task, options)
            lines.append(races.describe(task, report[name]))
        else:
            report[name] = run_course(task, options)
            lines.append(curves.describe(name, report[name]))
    whole = {"machine": machine(), "races": report}
    print(json.dumps(whole, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    run_benchmark(main)
