"""This checkout against another git revision: the weights that seeded runs end with, and speed.

Both sides run through the command line alone, with this interpreter and their own presets.
Most live runs go at once and share one CPU, since virtual CPUs drift by more than the sides.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from commands import command, end, machine, proportional_mib
from rounds import show, spread
from safetensors.numpy import load_file

CHECKOUT = Path(__file__).resolve().parents[2]
RELEASE = "e8629b6"
SETTLING_SECONDS = 8  # of a live run, in which replay warms up

SEEDED = {
    "cartpole": ["stop.env_steps=30000"],
    "repeat-previous": ["stop.env_steps=12000"],
    "minatar": ["stop.env_steps=30000", "evaluation.episodes=8"],
    "pong": ["stop.env_steps=6000", "evaluation.time_limit=100"],
    "mujoco": ["env.id=Hopper-v5", "stop.env_steps=8000"],
    "explore": ["stop.env_steps=5000", "evaluation.episodes=4"],
    "long-memory": ["stop.env_steps=20000"],
    "hanabi-small": ["stop.env_steps=20000", "evaluation.episodes=20"],
}
FREE = "replay.ratio=null"  # so that neither the learner nor the actors wait for the other
LIVE = {
    "cartpole": ["cartpole"],
    "cartpole-free": ["cartpole", FREE],
    "repeat-previous": ["repeat-previous"],
    "repeat-previous-free": ["repeat-previous", FREE],
    "minatar": ["minatar"],
    "minatar-free": ["minatar", FREE],
    "cartpole-remote": ["cartpole", "actors.inference=remote", "actors.count=2", FREE],
}
# With evaluation, and each side alone on the whole machine.
DEFAULTS = {
    "acrobot-apex": {"env": {"id": "Acrobot-v1"}},
    "repeat-previous-r2d2": {"algorithm": "r2d2", "env": {"id": "popgym-RepeatPreviousEasy-v0"}},
    "position-only-r2d2": {
        "algorithm": "r2d2",
        "env": {"id": "popgym-PositionOnlyCartPoleEasy-v0"},
    },
}
START_UP, MEMORY, PONG = "start-up", "sixteen-actors", "pong-to-18"
WORKLOADS = [*LIVE, *DEFAULTS, START_UP, MEMORY]

_OVERLAP_SECONDS = 6  # that a run goes on unmeasured, for a neighbour that started later
_NO_STOP_RULES = ["stop.env_steps=null", "stop.eval_return=null"]
_NO_EVALUATION = ["evaluation.every=1e9", "evaluation.episodes=1"]  # but one, after the run
_FIND_PACKAGES = """
import importlib.util, sys
for name in sys.argv[1:]:
    print(importlib.util.find_spec(f"qtroupe.{name}").origin)
"""

Figures = dict[str, float]


class Side:
    """The code in `folder / "qtroupe"`, which PYTHONPATH puts before the installed package."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.environment = os.environ | {"PYTHONPATH": str(folder)}
        # Or a fresh copy would be compiled anew by every process.
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self._check_imports()

    def train(
        self,
        *arguments: str,
        cpus: list[int] | None = None,
        watch: Callable[[subprocess.Popen, Path], None] = lambda *_: None,
    ) -> Path:
        """Returns the run's folder."""
        pinned = ["taskset", "-c", ",".join(map(str, cpus))] if cpus else []
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        log = folder / "output.log"
        with log.open("wb") as output:
            train = [*pinned, *command("train", *arguments, "--run-dir", folder / "run")]
            run = subprocess.Popen(
                train, stdout=output, stderr=output, cwd=folder, env=self.environment
            )
            try:
                watch(run, folder / "run")
                run.wait()
            finally:
                end(run, 15)
        if run.returncode:
            raise SystemExit(
                f"{log.read_text()[-3000:]}\n{self._folder.name}: train {' '.join(arguments)} "
                f"ended with status {run.returncode}"
            )
        return folder / "run"

    def _check_imports(self) -> None:
        wanted = sorted(self._folder.glob("qtroupe/*/__init__.py"))
        find = [sys.executable, "-P", "-c", _FIND_PACKAGES, *(one.parent.name for one in wanted)]
        found = subprocess.check_output(find, env=self.environment, text=True).splitlines()
        if not wanted or found != list(map(str, wanted)):
            raise SystemExit(f"the {self._folder.name} side would import other code: {found}")


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=CHECKOUT, stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(f"git {' '.join(arguments)} ended with status {done.returncode}")
    return done.stdout


def open_sides(revision: str, scratch: Path) -> dict[str, Side]:
    old, new = scratch / "old", scratch / "new"
    (old / "qtroupe").mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", old / "qtroupe"], input=git("archive", revision), check=True)
    new.mkdir()
    (new / "qtroupe").symlink_to(CHECKOUT)  # so that both sides are found in the same way
    return {"old": Side(old), "new": Side(new)}


def compare_weights(sides: dict[str, Side], preset: str) -> dict[str, Any]:
    """The difference is None if the two networks have other names or shapes."""
    settings = [*SEEDED[preset], "stop.eval_return=null", "stop.seconds=null", "--inline"]
    runs = {name: side.train(preset, *settings) for name, side in sides.items()}
    old, new = (load_file(runs[name] / "last.safetensors") for name in ("old", "new"))
    difference = None
    if old.keys() == new.keys() and all(old[name].shape == new[name].shape for name in old):
        gaps = [np.abs(old[name].astype(float) - new[name]).ravel() for name in old]
        difference = float(np.concatenate(gaps).max())
    updates = {
        name: json.loads((run / "summary.json").read_text())["updates"]
        for name, run in runs.items()
    }
    return {"largest_difference": difference, "updates": updates}


def live_rates(side: Side, workload: str, seconds: float, cpus: list[int]) -> Figures:
    stop = SETTLING_SECONDS + seconds
    settings = [
        *_NO_STOP_RULES,
        *_NO_EVALUATION,
        "checkpoint.replay=false",
        f"stop.seconds={stop + _OVERLAP_SECONDS}",
    ]
    preset, *own = LIVE[workload]
    run = side.train(preset, *own, *settings, cpus=cpus)
    return rates_in(run, workload, stop)


def default_rates(side: Side, workload: str, seconds: float) -> Figures:
    stop = SETTLING_SECONDS + seconds
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(DEFAULTS[workload], file)
        file.flush()
        return rates_in(side.train(file.name, f"stop.seconds={stop + 1}"), workload, stop)


def rates_in(run: Path, workload: str, stop: float) -> Figures:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    progress = [row for row in lines if row["kind"] == "progress"][:-1]  # the last spans the exit
    rows = [row for row in progress if SETTLING_SECONDS <= row["seconds"] <= stop]
    if len(rows) < 2 or not rows[0]["updates"]:
        raise SystemExit(f"{workload} began to train too late, or was too short: raise --seconds")
    first, last = rows[0], rows[-1]
    if last["restarts"]:
        raise SystemExit(f"a role of {workload} was restarted")
    took = last["seconds"] - first["seconds"]
    return {
        f"{key}_per_second": (last[key] - first[key]) / took for key in ("updates", "env_steps")
    }


def start_up_time(side: Side) -> Figures:
    started = time.monotonic()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    importing, started = time.monotonic() - started, time.monotonic()
    side.train("cartpole", "stop.env_steps=1", "actors.count=4")
    seconds = time.monotonic() - started
    return {"seconds": seconds, "imports_of_torch": seconds / importing}


def memory_of_sixteen(side: Side) -> Figures:
    """Proportional sizes, after 1,000 updates. The whole run's has every process that it starts."""
    found = {}

    def watch(run: subprocess.Popen, folder: Path) -> None:
        metrics = folder / "metrics.jsonl"
        while run.poll() is None and not found:
            time.sleep(0.5)
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            if any(json.loads(line).get("updates", 0) >= 1000 for line in lines):
                roles = json.loads((folder / "processes.json").read_text())
                actors = [one["pid"] for one in roles if one["role"] == "actor"]
                every = [run.pid, *(one.pid for one in psutil.Process(run.pid).children(True))]
                found["actors_mib"] = sum(map(proportional_mib, actors))
                found["run_mib"] = sum(map(proportional_mib, every))
        end(run, 30)
        run.returncode = 0 if found else run.returncode  # of the interrupt

    side.train("cartpole", "actors.count=16", "stop.eval_return=null", watch=watch)
    return found


def pong_time(side: Side, seed: int) -> Figures:
    """Each side's own preset, which ends when fresh games confirm its goal."""
    started = time.monotonic()
    run = side.train("pong", f"seed={seed}", "stop.seconds=1500")
    seconds, summary = time.monotonic() - started, json.loads((run / "summary.json").read_text())
    return {"seconds": seconds, "env_steps": summary["env_steps"], "score": summary["eval_return"]}


def compare_speed(
    sides: dict[str, Side], workload: str, rounds: int, seconds: float
) -> dict[str, Any]:
    """For each figure, the spread of each side and that of new ÷ old within a round."""

    def one_round(names: list[str], turn: int) -> dict[str, Figures]:
        alone = {
            START_UP: start_up_time,
            MEMORY: memory_of_sixteen,
            PONG: lambda side: pong_time(side, turn),
        } | dict.fromkeys(DEFAULTS, lambda side: default_rates(side, workload, seconds))
        if workload in alone:
            return {name: alone[workload](sides[name]) for name in names}
        cpus = [min(os.sched_getaffinity(0))]
        with ThreadPoolExecutor(2) as pool:
            runs = {
                name: pool.submit(live_rates, sides[name], workload, seconds, cpus)
                for name in names
            }
        return {name: run.result() for name, run in runs.items()}

    orders = [["old", "new"], ["new", "old"]]
    pairs = [one_round(orders[turn % 2], turn) for turn in range(rounds)]
    return {
        figure: {name: spread([pair[name][figure] for pair in pairs]) for name in sides}
        | {"new_vs_old": spread([pair["new"][figure] / pair["old"][figure] for pair in pairs])}
        for figure in pairs[0]["old"]
    }


def describe_weights(preset: str, result: dict[str, Any]) -> str:
    difference = result["largest_difference"]
    found = "the networks differ" if difference is None else f"largest difference {difference:.3g}"
    return "{}: {}, after {old} updates (old) and {new} (new)".format(
        preset, found, **result["updates"]
    )


def describe_speed(workload: str, result: dict[str, Any]) -> Iterator[str]:
    for figure, one in result.items():
        ratio = "{median:.3f} ({min:.3f} to {max:.3f})".format(**one["new_vs_old"])
        yield (
            f"{workload}, {figure.replace('_', ' ')}: old {show(one['old'])}, "
            f"new {show(one['new'])}, new ÷ old {ratio}"
        )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench against", description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print only JSON")
    add("--revision", default=RELEASE, help=f"the old side (default: {RELEASE})")
    add("--part", choices=("weights", "speed"), help="default: both")
    add("--preset", action="append", choices=SEEDED, help="for weights (default: all)")
    add("--workload", action="append", choices=[*WORKLOADS, PONG], help=f"default: all but {PONG}")
    add("--rounds", type=int, default=6, help="each is one run of each side (default: 6)")
    add("--seconds", type=float, default=12, help=f"after a run's first {SETTLING_SECONDS} (12)")
    options = parser.parse_args()
    if not (options.rounds > 0 and options.seconds > 0):
        parser.error("--rounds and --seconds should be above 0")
    return options


def main() -> None:
    options = parse_options()
    output = sys.stderr if options.json else sys.stdout
    commit = git("rev-parse", "--short", "--verify", f"{options.revision}^{{commit}}")
    revisions = {
        "old": commit.decode().strip(),
        "new": git("describe", "--always", "--dirty").decode().strip(),
    }
    facts = machine()
    heading = "old {old}, new {new}, on {cpus} CPUs of {processor}".format(**revisions, **facts)
    print(heading, file=output, flush=True)

    weights, speed = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        sides = open_sides(revisions["old"], Path(scratch))
        if options.part != "speed":
            for preset in options.preset or SEEDED:
                weights[preset] = compare_weights(sides, preset)
                print(describe_weights(preset, weights[preset]), file=output, flush=True)
        if options.part != "weights":
            for side in sides.values():  # untimed, since a first run compiles the modules
                start_up_time(side)
            for name in options.workload or WORKLOADS:
                speed[name] = compare_speed(sides, name, options.rounds, options.seconds)
                print(*describe_speed(name, speed[name]), sep="\n", file=output, flush=True)
    if options.json:
        ratios = {
            f"{name}_{figure}_vs_old": one["new_vs_old"]["median"]
            for name, result in speed.items()
            for figure, one in result.items()
        }
        report = {"machine": facts, "revisions": revisions, "weights": weights, "speed": speed}
        print(json.dumps(report | {"ratios": ratios}, indent=2))


if __name__ == "__main__":
    main()
