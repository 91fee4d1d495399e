"""`qtroupe sweep`: a run for each seed and point of a grid. The same command goes on with it."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...configs.changes import other_experiment, shared_settings
from ...configs.goals import GOALS, goal_reached
from ...configs.import_paths import find_user_modules
from ...configs.loading import dump_config
from ...configs.schema import Config
from ...configs.settings import dotted_values
from ...configs.yaml_text import flow_yaml, parse_yaml
from ...core.errors import ConfigError
from ...core.spec import EnvSpec
from ...storage.drafts import drafts
from ...storage.files import lock_folder, user_path, write_atomic
from ...tracking.resumption import check_checkpoint
from ...tracking.run_folder import RunFolder
from ...tracking.stored_run import StoredRun
from ..plan import Plan
from ..preflight.memory import run_bytes
from ..preflight.origin import Origin
from ..preflight.preflight import preflight
from ..preflight.probe import probe, probing
from ..slurm.submit import check_not_queued
from ..trust import Allow
from .configs import COMMANDS, Command, SweepConfigs, dump_commands, read_commands

MAX_RUNS = 10_000
JOB_ID = "job-id"


@dataclass
class SweepRun:
    """One run of a sweep. `prepare` gives its config the algorithm's defaults."""

    name: str
    config: Config
    command: Command
    stored: StoredRun | None  # what an earlier command has left of it
    home: Path  # of the sweep

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.home / self.name)

    @property
    def file(self) -> Path:
        return self.home / "configs" / f"{self.name}.yaml"

    @property
    def summary(self) -> dict[str, Any]:
        """How it has ended by now, if it has."""
        ending = StoredRun(self.folder).ending
        return ending.as_stored() if ending else {}

    @property
    def is_finished(self) -> bool:
        """Whether an earlier command has taken it to one of today's stop rules."""
        ending, stop = self.stored and self.stored.ending, self.config.stop
        if not ending or ending.stop_reason == "failed":
            return False
        score = ending.stop_reason in GOALS and self.stored and self.stored.confirmed_score
        if score and goal_reached(self.config, *score):
            return True
        rules = [(ending.env_steps, stop.env_steps), (ending.seconds, stop.seconds)]
        return any(goal is not None and reached >= goal for reached, goal in rules)


def run_command(inline: bool) -> list[str]:
    """The command for one run, to be followed by a config and a run folder."""
    return [sys.executable, "-P", "-m", "qtroupe.launch", "carry-on", *["--inline"] * inline]


def plan_sweep(
    source: str, overrides: list[str], grid: list[str], seeds: int, home: Path, allow: Allow = ()
) -> list[SweepRun]:
    """The sweep's runs. Seeds count up, and come last so that a sweep cut short is even."""
    axes = [_axis(text) for text in grid]
    keys = [key for key, _ in axes]
    if len(set(keys)) < len(keys) or ("seed" in keys and seeds > 1):
        raise ConfigError("--grid: give each key once, and seeds either there or with --seeds")
    points = itertools.product(
        *([f"{key}={flow_yaml(one)}" for one in values] for key, values in axes)
    )
    points = list(itertools.islice(points, MAX_RUNS + 1))
    if len(points) * seeds > MAX_RUNS:
        raise ConfigError(f"a sweep may have {MAX_RUNS:,} runs")
    home = user_path(home).absolute()
    configs = SweepConfigs(source, overrides, home, allow)
    with probing():
        by_point = [[*configs.runs_of(list(point), seeds)] for point in points]
    runs = [SweepRun(*seeded[offset], home) for offset in range(seeds) for seeded in by_point]
    if not all(run.config.stop.env_steps or run.config.stop.seconds for run in runs):
        raise ConfigError("a sweep needs stop.env_steps or stop.seconds, so that each run ends")
    if len({run.name for run in runs}) < len(runs):
        raise ConfigError("--grid: a value is given twice")
    return runs


def prepare(runs: list[SweepRun], inline: bool) -> float:
    """Makes each run's checks now, and completes its config. Returns the most bytes for one."""
    find_user_modules()
    plans: dict[str, Plan] = {}
    with probing():
        for run in runs:
            if run.stored:
                _check_stored(run, run.stored)
            else:
                run.folder.check_unused()
            if run.is_finished:
                continue
            unseeded = repr(dotted_values(run.config, only_given=True) | {"seed": 0})
            if unseeded not in plans:
                plans[unseeded] = preflight(run.config, stored=run.stored and run.stored.spec)
                Origin(plans[unseeded], run.stored)
            run.config = plans[unseeded].config.model_copy(update={"seed": run.config.seed})
    return max((sum(run_bytes(plan, inline).values()) for plan in plans.values()), default=0)


@contextlib.contextmanager
def taking_over(runs: list[SweepRun]) -> Iterator[None]:
    """Writes their configs, unless waiting runs of an earlier command have yet to read them."""
    folder = runs[0].file.parent
    with lock_folder(folder):
        check_not_queued(folder / JOB_ID, runs[0].home)
        path = runs[0].home / COMMANDS
        commands = read_commands(path) | {one.name: one.command for one in runs}
        with drafts(path, *(run.file for run in runs)) as (record, *written):
            record.write_text(dump_commands(commands), "utf-8")
            for draft, run in zip(written, runs, strict=True):
                draft.write_text(dump_config(run.config), "utf-8")
        yield


def cpus_of(config: Config, inline: bool) -> int:
    """The CPUs that a run keeps busy. Replay and the evaluator mostly wait."""
    actors, learner = config.actors, config.learner
    workers = actors.count * actors.workers
    if inline:
        return (learner.threads or 1) + workers
    servers = config.processes["inference"] * config.inference.threads
    return actors.count + workers + servers + learner.count * (learner.threads or 1)


def _check_stored(run: SweepRun, stored: StoredRun) -> None:
    try:
        config, trained = run.config, stored.config.trained
        if not shared_settings(trained).items() <= dotted_values(config, only_given=True).items():
            config, trained = (
                probe(_complete, one, stored.spec, torch=True) for one in (config, trained)
            )
        if changes := other_experiment(config, trained):
            raise ConfigError(f"it has other settings: {changes}")
        stored.config.check_unedited()
        if not run.is_finished:
            check_checkpoint(stored, run.config)
    except ConfigError as error:
        raise ConfigError(f"{run.folder.path}: {error}") from None
    stored.survey()


def _complete(config: Config, spec: EnvSpec | None) -> Config:
    from ...agents.loading import complete_config

    return complete_config(config, spec)


def _axis(text: str) -> tuple[str, list[Any]]:
    key, _, listed = text.partition("=")
    values = parse_yaml(f"[{listed}]", f"--grid {key}")
    if len(values) == 1 and isinstance(values[0], list):  # it had its own brackets
        values = values[0]
    if not values:
        raise ConfigError(f"--grid: {text!r} should list values, as in learner.lr=1e-3,3e-4")
    return key.strip(), values


def write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, text.encode(errors="surrogateescape"))
    except OSError as error:
        raise ConfigError(f"--sweep-dir: cannot write {path}: {error}") from None
