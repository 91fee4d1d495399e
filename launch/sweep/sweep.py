"""`qtroupe sweep`: a run for each seed and point of a grid. The same command goes on with it."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...configs.changes import check_same_experiment
from ...configs.goals import GOALS, goal_reached
from ...configs.import_paths import find_user_modules
from ...configs.loading import dump_config
from ...configs.schema import Config
from ...configs.yaml_text import flow_yaml, parse_yaml
from ...core.errors import ConfigError
from ...storage.drafts import drafts
from ...storage.files import lock_folder, user_path, write_atomic
from ...tracking.resumption import check_checkpoint
from ...tracking.run_folder import RunFolder
from ...tracking.stored_run import StoredRun
from ..preflight.memory import run_bytes
from ..preflight.origin import Origin
from ..preflight.preflight import preflight
from ..preflight.probe import probing
from ..slurm.submit import check_not_queued
from ..trust import Allow
from .configs import COMMANDS, Command, SweepConfigs, completed, dump_commands, read_commands

MAX_RUNS = 10_000
JOB_ID = "job-id"


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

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


def trial_command(inline: bool) -> list[str]:
    """The command for one run, to be followed by a config and a run folder."""
    return [sys.executable, "-P", "-m", "qtroupe.launch", "carry-on", *["--inline"] * inline]


def plan_sweep(
    source: str, overrides: list[str], grid: list[str], seeds: int, home: Path, allow: Allow = ()
) -> list[Trial]:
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
    configs = SweepConfigs(source, overrides, keys, home, allow)
    with probing():
        by_point = [configs.members(list(point), seeds) for point in points]
    trials = [Trial(*members[offset], home) for offset in range(seeds) for members in by_point]
    if not all(trial.config.stop.env_steps or trial.config.stop.seconds for trial in trials):
        raise ConfigError("a sweep needs stop.env_steps or stop.seconds, so that each run ends")
    if len({trial.name for trial in trials}) < len(trials):
        raise ConfigError("--grid: a value is given twice")
    return trials


def prepare(trials: list[Trial], inline: bool) -> float:
    """Makes each run's checks now. Returns the most bytes that one needs."""
    find_user_modules()
    needs: dict[str, float] = {}
    with probing():
        for trial in trials:
            if trial.stored:
                _check_stored(trial, trial.stored)
            else:
                trial.folder.check_unused()
            unseeded = repr(trial.config.model_copy(update={"seed": 0}))
            if unseeded not in needs and not trial.is_finished:
                plan = preflight(trial.config, stored=trial.stored and trial.stored.spec)
                Origin(plan, trial.stored)
                needs[unseeded] = sum(run_bytes(plan, inline).values())
    return max(needs.values(), default=0)


@contextlib.contextmanager
def taking_over(trials: list[Trial]) -> Iterator[None]:
    """Writes their configs, unless waiting runs of an earlier command have yet to read them."""
    folder = trials[0].file.parent
    with lock_folder(folder):
        check_not_queued(folder / JOB_ID, trials[0].home)
        commands = read_commands(folder / COMMANDS) | {one.name: one.command for one in trials}
        with drafts(folder / COMMANDS, *(trial.file for trial in trials)) as (record, *written):
            record.write_text(dump_commands(commands), "utf-8")
            for draft, trial in zip(written, trials, strict=True):
                draft.write_text(dump_config(trial.config, only_given=True), "utf-8")
        yield


def cpus_of(config: Config, inline: bool) -> int:
    """The CPUs that a run keeps busy. Replay and the evaluator mostly wait."""
    actors, learner = config.actors, config.learner
    workers = actors.count * actors.workers
    if inline:
        return (learner.threads or 1) + workers
    servers = config.processes["inference"] * config.inference.threads
    return actors.count + workers + servers + learner.count * (learner.threads or 1)


def _check_stored(trial: Trial, stored: StoredRun) -> None:
    try:
        configs = trial.config, stored.config.trained
        check_same_experiment(*(completed(one, stored.spec) for one in configs))
        stored.config.check_unedited()
        if not trial.is_finished:
            check_checkpoint(stored, trial.config)
    except ConfigError as error:
        raise ConfigError(f"{trial.folder.path}: {error}") from None
    stored.survey()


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
