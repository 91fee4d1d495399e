"""The learner in a live run against its bare update, and its update against plain eager torch."""

import argparse
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
from bare_learner import Update, eager_nature, ours, plan_of
from commands import command, end, machine, wait_for_seconds, workload
from rounds import interleave, rate_of, show, show_ratios

from qtroupe.processes.machine import usable_cpus
from qtroupe.tools.status import fetch_status

LIVE = {"minatar": "minatar", "r2d2": "r2d2"}
ROUND_SECONDS = 1.5  # short of what the supervisor takes for a frozen role
HEARTBEAT_SECONDS = 0.25


class LiveRun:
    """A preset's whole run, which is suspended between its rounds."""

    def __init__(self, preset: str, folder: str) -> None:
        self.threads = 1
        self._folder = folder
        arguments = command("train", workload(preset), "stop=null", "--run-dir", folder)
        self._process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
        self._pids: list[int] = []

    def start(self) -> None:
        report = wait_for_seconds(self._process, self._folder, 3)
        self._pids = [self._process.pid, *(row["pid"] for row in report["roles"])]
        self._signal(signal.SIGSTOP)

    def measure(self) -> float:
        self._signal(signal.SIGCONT)
        time.sleep(2 * HEARTBEAT_SECONDS)
        first = self._learner()
        time.sleep(ROUND_SECONDS)
        last = self._learner()
        self._signal(signal.SIGSTOP)
        self.threads = int(max(first["threads"], last["threads"]))
        return (last["updates"] - first["updates"]) / (last["clock"] - first["clock"])

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        end(self._process, 15)

    def _learner(self) -> dict[str, float]:
        roles = fetch_status(self._folder, None)["roles"]
        return next(row["counters"] for row in roles if row["role"] == "learner")

    def _signal(self, number: int) -> None:
        for pid in self._pids:
            os.kill(pid, number)


def timed(update: Update, threads: int) -> float:
    torch.set_num_threads(threads)
    return rate_of(update, ROUND_SECONDS)


def live_against_bare(preset: str, rounds: int) -> dict[str, Any]:
    update = ours(plan_of(preset))
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(LiveRun(preset, folder)) as run,
    ):
        run.start()
        return interleave({"live": run.measure, "bare": lambda: timed(update, run.threads)}, rounds)


def tuned_against_eager(rounds: int) -> dict[str, Any]:
    plan = plan_of("atari-apex", "learner.device=cpu")
    updates = {"tuned": ours(plan), "eager": eager_nature(plan)}

    sides = {
        f"{name}, {threads} threads": functools.partial(timed, update, threads)
        for threads in sorted({1, min(usable_cpus(), 8)})
        for name, update in updates.items()
    }
    return interleave(sides, rounds)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench learner", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--part", action="append", choices=[*LIVE, "nature"], help="default: all")
    parser.add_argument("--rounds", type=int, default=11, help="and half as many for nature")
    options = parser.parse_args()

    results, ratios = {}, {}
    for part in options.part or [*LIVE, "nature"]:
        if part == "nature":
            results[part] = tuned_against_eager(max(1, options.rounds // 2))
            medians = [rates["median"] for rates in results[part].values()]
            pairs = zip(medians[::2], medians[1::2], strict=True)
            ratios["nature_vs_eager"] = min(tuned / eager for tuned, eager in pairs)
        else:
            results[part] = sides = live_against_bare(LIVE[part], options.rounds)
            ratios[f"{part}_vs_bare"] = sides["live"]["median"] / sides["bare"]["median"]
        for name, rates in results[part].items():
            print(f"{part}, {name}: {show(rates)}", file=sys.stderr if options.json else None)
    if options.json:
        facts = machine()
        print(
            json.dumps(
                {"machine": facts, "updates_per_second": results, "ratios": ratios}, indent=2
            )
        )
    else:
        show_ratios(ratios)


if __name__ == "__main__":
    main()
