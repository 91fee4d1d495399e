"""The sides of `scripts/bench defaults`. Each trains a task's seeds, and scores their weights."""

import json
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from commands import command, end
from defaults_tasks import MODULE_FOLDERS, Task
from peers import python_with

# `final`, `env_steps`, `seconds` and maybe `best`; or `error`.
Result = dict[str, Any]
_PATIENCE = 600  # seconds that starting, ending or scoring may take, before the run counts as hung


class RunFailedError(Exception):
    pass


class Side(Protocol):
    label: str
    version: str
    at_once: int  # how many of its runs may share the machine

    @property
    def conditions(self) -> dict[str, Any]:
        """What must be the same for all results under its label."""

    def run(self, task: Task, seed: int) -> Result:
        """Raises RunFailedError."""


def output_of(arguments: list[Any], timeout: float, environment: dict[str, str] | None) -> str:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(arguments, stdout=output, stderr=errors, env=environment)
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise RunFailedError(f"it had not ended after {timeout:.0f} s") from None
        finally:
            end(process, 60)
        output.seek(0)
        errors.seek(0)
        if process.returncode in (130, -2):  # an interrupt is no result
            raise KeyboardInterrupt
        if process.returncode:
            said = (output.read() + errors.read()).strip()[-1500:]
            raise RunFailedError(f"status {process.returncode}: {said}")
        return output.read()


class Code:
    """One version of qtroupe, which runs through its command line with `environment`."""

    def __init__(self, version: str, environment: dict[str, str]) -> None:
        self.version, self._is_compiled = version, False
        paths = os.pathsep.join([environment["PYTHONPATH"], *MODULE_FOLDERS])
        self._environment = environment | {"PYTHONPATH": paths}

    def output_of(self, *arguments: object, seconds: float = 0) -> str:
        return output_of(command(*arguments), seconds + _PATIENCE, self._environment)

    def start_up_seconds(self, config: Path) -> float:
        """From the process's start until the clock of `stop.seconds` runs."""
        if not self._is_compiled:  # untimed, since a first run compiles the modules
            self._time_start_up(config)
            self._is_compiled = True
        return self._time_start_up(config)

    def _time_start_up(self, config: Path) -> float:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
            metrics, started = Path(folder, "metrics.jsonl"), time.monotonic()
            train = command("train", config, "--run-dir", folder)
            run = subprocess.Popen(train, stdout=log, stderr=log, env=self._environment)
            try:
                while run.poll() is None and time.monotonic() - started < _PATIENCE:
                    time.sleep(0.05)
                    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
                    if lines and (clock := json.loads(lines[-1])["seconds"]):
                        return time.monotonic() - started - clock
            finally:
                end(run, 15)
            log.seek(0)
            raise RunFailedError(f"it did not start: {log.read().strip()[-1500:]}")


@dataclass
class Qtroupe:
    """A sweep in `folder`. With a `variant`, all tasks and variants share it, under their labels.

    Without one, each task is a sweep of its own, as earlier versions need.
    """

    label: str
    code: Code
    folder: Path
    seconds: float
    start_up: float | None  # None measures it for each task
    variant: dict[str, Any] | None = None
    presets: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the tasks' family
    on_policy: bool = False  # PPO takes the place of each task's algorithm
    at_once = 1

    @property
    def version(self) -> str:
        return self.code.version

    @property
    def conditions(self) -> dict[str, Any]:
        found = {"seconds": self.seconds, "start_up": self.start_up, "settings": self.variant}
        return found | ({"algorithm": "ppo"} if self.on_policy else {})

    def run(self, task: Task, seed: int) -> Result:
        config = self.folder / "tasks" / self.label / f"{task.name}.yaml"
        start_up = self._prepare(task, config)
        if self.variant is None:
            home, name, labels = self.folder / self.label / task.name, f"seed={seed}", []
        else:
            home, name = self.folder / "sweep", f"task={task.name},variant={self.label},seed={seed}"
            labels = [
                f"--task={task.name}={{}}",
                f"--variant={self.label}={json.dumps(self.variant)}",
            ]
        sweep = "sweep", config, f"seed={seed}", *labels, "--sweep-dir", home
        self.code.output_of(*sweep, seconds=self.seconds)
        summary = json.loads((home / name / "summary.json").read_text())

        def score(weights: str) -> float:
            policy = home / name / f"{weights}.safetensors"
            played = self.code.output_of("eval", policy, *task.scoring_arguments, "--json")
            return json.loads(played)["mean_return"]

        with ThreadPoolExecutor(2) as pool:
            final, best = pool.map(score, ("last", "best"))
        seconds = round(start_up + summary["seconds"], 1)
        return {"final": final, "best": best, "env_steps": summary["env_steps"], "seconds": seconds}

    def _prepare(self, task: Task, config: Path) -> float:
        """Writes the task's config once, and returns the start-up that its stop rule allows."""
        if not config.exists():
            config.parent.mkdir(parents=True, exist_ok=True)
            draft = config.with_suffix(".draft.yaml")
            settings = task.settings | self.presets.get(task.family, {}) | {"env.id": task.env}
            if self.on_policy:
                settings["algorithm"] = "recurrent_ppo" if task.algorithm == "r2d2" else "ppo"
            draft.write_text(json.dumps(settings | {"stop.seconds": self.seconds}))
            start_up = self.code.start_up_seconds(draft) if self.start_up is None else self.start_up
            if (left := round(self.seconds - start_up, 1)) <= 0:
                raise RunFailedError(f"its start-up alone takes {start_up:.1f} s")
            draft.write_text(json.dumps(settings | {"stop.seconds": left}))
            draft.rename(config)
        return self.seconds - json.loads(config.read_text())["stop.seconds"]


class StableBaselines3:
    """Its `model` is `ppo`, or `off-policy` for DQN or SAC. Its clock is CPU time on one thread."""

    version = "2.9.0"

    def __init__(self, model: str, seconds: float) -> None:
        self.label = "SB3-PPO" if model == "ppo" else "SB3-DQN-or-SAC"
        self.conditions = {"model": model, "seconds": seconds}
        self.at_once = len(os.sched_getaffinity(0))
        self._python = python_with("sb3")

    def run(self, task: Task, seed: int) -> Result:
        job = json.dumps(self.conditions | {"task": task.name, "seed": seed})
        arguments = [self._python, Path(__file__).with_name("peer_defaults.py"), job]
        timeout = 10 * self.conditions["seconds"] + _PATIENCE  # it may share its CPU
        environment = os.environ | {"OMP_NUM_THREADS": "1"}  # idle threads would spend its time
        return json.loads(output_of(arguments, timeout, environment).splitlines()[-1])
