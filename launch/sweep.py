"""`qtroupe sweep`: a run for each seed and point of a grid. The same command goes on with it."""

import contextlib
import itertools
import json
import math
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from ..configs.changes import load_recorded, other_experiment, overlaps, shared_settings
from ..configs.goals import GOALS, goal_reached
from ..configs.import_paths import find_user_modules
from ..configs.loading import SCHEDULE, Layers, config_from_tree, dump_config, read_layers
from ..configs.schema import Config
from ..configs.settings import Pairs, apply_pairs, dotted_values
from ..configs.yaml_text import flow_yaml, parse_yaml
from ..core.errors import ConfigError, RunError, describe_error
from ..core.spec import EnvSpec
from ..processes.child import Child, Job
from ..processes.interrupts import Interrupts, pausing
from ..processes.machine import GPU_LEARNER_CPUS, usable_cpus, usable_memory
from ..roles.gpus import FIRST_GPU, gpus_wanted
from ..storage.drafts import drafts
from ..storage.files import lock_folder, read_bytes, user_path
from ..storage.upgrade import SWEEP
from ..tracking.resumption import check_checkpoint
from ..tracking.run_folder import RunFolder, grid_keys, run_name
from ..tracking.stored_run import StoredRun
from ..tracking.summary import describe_scores
from .plan import Plan
from .preflight.memory import run_bytes
from .preflight.origin import Origin
from .preflight.preflight import preflight
from .preflight.probe import probe, probing
from .progress import outliving_the_reader
from .slurm.commands import check_not_queued
from .trust import Allow, check_going_on

MAX_RUNS = 10_000
JOB_ID, COMMANDS = "job-id", "configs/commands.json"
_TIDY_SECONDS = 5.0
_SAVED = (0, 130, -signal.SIGTERM)  # a run that SIGTERM itself ended had not started to train


class Command(NamedTuple):
    """Where a run's settings came from: the preset, if any, and the keys that the user set.

    It tells a setting that the user has since removed from one that a release has retuned.
    """

    preset: str | None
    keys: list[str]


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
    axes = dict(map(_axis, grid))
    if len(axes) < len(grid) or ("seed" in axes and seeds > 1):
        raise ConfigError("--grid: give each key once, and seeds either there or with --seeds")
    if math.prod(map(len, axes.values())) * seeds > MAX_RUNS:
        raise ConfigError(f"a sweep may have {MAX_RUNS:,} runs")
    planner = _Planner(source, overrides, user_path(home).absolute(), allow)
    points = itertools.product(*axes.values())
    with probing():
        by_point = [[*planner.runs_of(list(point), seeds)] for point in points]
    runs = [seeded[offset] for offset in range(seeds) for seeded in by_point]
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
        commands = _read_commands(path) | {one.name: one.command for one in runs}
        entries = {name: command._asdict() for name, command in commands.items()}
        with drafts(path, *(run.file for run in runs)) as (record, *written):
            record.write_text(json.dumps({"format": SWEEP.number, "runs": entries}) + "\n", "utf-8")
            for draft, run in zip(written, runs, strict=True):
                draft.write_text(dump_config(run.config), "utf-8")
        yield


def cpus_of(config: Config, inline: bool, gpu: bool = False) -> int:
    """The CPUs that a run keeps busy. Replay and the evaluator mostly wait."""
    actors, learner = config.actors, config.learner
    apart = actors.count + config.processes["inference"] * config.inference.threads
    learners = learner.count * max(learner.threads or 1, GPU_LEARNER_CPUS * gpu)
    return learners + actors.count * actors.workers + (0 if inline else apart)


class _Planner:
    """Gives the runs of each point their configs. A point is a list of `key=value`.

    A run that exists keeps its own record. A new one takes the record of another seed, or else of
    another point, so that it can be compared with those however presets and defaults have changed.
    """

    def __init__(self, source: str, overrides: list[str], home: Path, allow: Allow) -> None:
        self._source, self._overrides, self._home, self._allow = source, overrides, home, allow
        self._commands = _read_commands(home / COMMANDS)
        self._models: dict[tuple[str, ...], StoredRun | None] = {}

    def runs_of(self, point: list[str], seeds: int) -> Iterator[SweepRun]:
        layers = self._layers(point)
        seed = apply_pairs(layers.inherited, layers.own).get("seed")
        first = config_from_tree({"env.id": "?", "seed": seed}).seed
        stored = {seed: self._open(run_name(point, seed)) for seed in range(first, first + seeds)}
        configs = {seed: self._going_on(point, run) for seed, run in stored.items() if run}
        usual = next(iter(configs.values()), None) or self._new(point, layers)
        for seed, run in stored.items():
            config = configs.get(seed, usual).model_copy(update={"seed": seed})
            yield SweepRun(run_name(point, seed), config, _command(layers), run, self._home)

    def _layers(self, point: list[str]) -> Layers:
        return read_layers(self._source, [*self._overrides, *point])

    def _open(self, name: str) -> StoredRun | None:
        folder = RunFolder(self._home / name)
        return StoredRun(folder) if folder.holds_run() else None

    def _going_on(self, point: list[str], run: StoredRun, afresh: Iterable[str] = ()) -> Config:
        check_going_on(run, self._allow, self._source, [*self._overrides, *point])
        layers = self._layers(point)
        return self._recorded(layers, _command(layers), run, afresh)

    def _recorded(
        self, layers: Layers, command: Command, run: StoredRun, afresh: Iterable[str] = ()
    ) -> Config:
        """The layers over the record of `run`, without what the user has since removed."""
        earlier = self._commands.get(run.folder.path.name, command)
        removed = {*earlier.keys} - {*command.keys}
        if earlier.preset != command.preset:  # which then has to agree with the record by itself
            removed = dotted_values(run.config.trained).keys() - {SCHEDULE}
        return load_recorded(layers, run.config.trained, [*afresh, *removed])

    def _new(self, point: list[str], layers: Layers) -> Config:
        """The config of a point that has no run yet."""
        command, keys = _command(layers), tuple(one.partition("=")[0] for one in point)
        if (known := (*keys, *command.keys)) not in self._models:
            self._models[known] = next(self._models_for(keys, command), None)
        if not (model := self._models[known]):
            return _todays(layers)
        # Keys that follow from the point's, by today's defaults, do not come from the record.
        following = []
        with contextlib.suppress(ConfigError):  # the overrides may fit only the record
            ours, theirs = (
                dotted_values(preflight(_todays(one)).config)
                for one in (layers, self._layers(_point_of(model, keys)))
            )
            following = [key for key in ours if ours[key] != theirs[key]]
        return self._going_on(point, model, [key for key in following if not overlaps(key, keys)])

    def _models_for(self, keys: tuple[str, ...], command: Command) -> Iterator[StoredRun]:
        """The runs in the folder that this command would go on with, if it named their points."""
        for path in sorted(self._home.glob("*/")):
            theirs = grid_keys(path.name)
            with contextlib.suppress(ConfigError):
                if theirs is not None and {*theirs} <= {*keys} and (run := self._open(path.name)):
                    trained = run.config.trained
                    config = self._recorded(self._layers(_point_of(run, keys)), command, run)
                    config = config.model_copy(update={"seed": trained.seed})
                    if not other_experiment(config, trained):
                        yield run


def _todays(layers: Layers) -> Config:
    """The config with today's preset. Runs with a budget of steps are scored at the same ones."""
    config = layers.load()
    return layers.load(schedule="grid") if config.stop.env_steps else config


def _point_of(run: StoredRun, keys: tuple[str, ...]) -> list[str]:
    values = dotted_values(run.config.trained).items()
    return [f"{key}={flow_yaml(one)}" for key, one in values if overlaps(key, keys)]


def _command(layers: Layers) -> Command:
    return Command(layers.preset, list(dict.fromkeys(_leaf_keys(layers.own))))


def _leaf_keys(pairs: Pairs) -> Iterator[str]:
    for key, value in pairs:
        if isinstance(value, dict) and value:
            yield from _leaf_keys([(f"{key}.{name}", inner) for name, inner in value.items()])
        else:
            yield key


def _read_commands(path: Path) -> dict[str, Command]:
    """The command of each run, by its name. Older sweeps have none."""
    try:
        runs = SWEEP.read(path, json.loads(read_bytes(path)))["runs"]
        return TypeAdapter(dict[str, Command]).validate_python(runs)
    except ConfigError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ConfigError(f"{path} cannot be read ({error}). Delete it to go on.") from None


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
    from ..agents.loading import complete_config

    return complete_config(config, spec)


def _axis(text: str) -> tuple[str, list[str]]:
    """The key of a `--grid` option, and an override for each of its values."""
    key, _, listed = text.partition("=")
    values = parse_yaml(f"[{listed}]", f"--grid {key}")
    if len(values) == 1 and isinstance(values[0], list):  # it had its own brackets
        values = values[0]
    if not values:
        raise ConfigError(f"--grid: {text!r} should list values, as in learner.lr=1e-3,3e-4")
    return key.strip(), [f"{key.strip()}={flow_yaml(one)}" for one in values]


def run_trials(runs: list[SweepRun], inline: bool, jobs: int | None, bytes_each: float) -> None:
    """Makes the runs on this machine, `jobs` at once, or as many as its CPUs and memory allow.

    A run that fails does not stop the others. After an interrupt, all save and end.
    """
    cpus = max(cpus_of(run.config, inline) for run in runs)
    if any(run.config.env.limits_copies for run in runs):  # they would share a lock or ports
        jobs = jobs or 1
    jobs = jobs or max(1, min(usable_cpus() // cpus, int(usable_memory()[0] // bytes_each)))
    jobs = min(jobs, len(runs))
    _say(f"{len(runs)} runs to go, {jobs} at once, in {runs[0].home}")
    waiting, failed, fault = list(runs), 0, None
    running: dict[int, tuple[SweepRun, Child]] = {}  # by place
    pauses = pausing(lambda: [child.pid for _, child in running.values()], signal.SIGTSTP)
    with Interrupts() as interrupts, pauses:
        try:
            while (waiting or running) and not interrupts.caught:
                for place in range(jobs):
                    if place in running and running[place][1].poll() is not None:
                        run, child = running.pop(place)
                        failed += bool(status := child.end())
                        _say(_outcome(run, status))
                    if place not in running and waiting:
                        run = waiting.pop(0)
                        running[place] = run, _start(run, inline, place, jobs)
                time.sleep(0.05)
        except Exception as error:  # the runs that are under way still save
            fault = str(error) if isinstance(error, OSError) else describe_error(error)
        finally:
            _stop([child for _, child in running.values()], interrupts)
    if lost := [run.name for run, child in running.values() if child.returncode not in _SAVED]:
        raise RunError(f"the last state of {', '.join(lost)} was not saved. See their logs.")
    if fault:
        raise RunError(f"the sweep failed, and its runs are saved: {fault}")
    if interrupts.caught:
        raise KeyboardInterrupt
    if failed:
        raise RunError(f"{failed} of {len(runs)} runs failed. The same command tries them again.")


def _start(run: SweepRun, inline: bool, place: int, jobs: int) -> Child:
    """Starts a run's process, on the share of the CPUs that belongs to its `place` of `jobs`."""
    with run.file.with_suffix(".log").open("ab") as log:
        job = Job.command(
            [*run_command(inline), run.file, run.folder.path],
            outputs=(log.fileno(), log.fileno()),
            variables={FIRST_GPU: str(place * gpus_wanted(run.config))},
            last_signal=signal.SIGTERM,  # if the sweep is killed, the run still saves
        )
        child = Child(job)
    if not (child.started() and child.pid):
        raise ChildProcessError(f"cannot start a process for {run.name}")
    # Runs size their threads by the CPUs that they may use.
    if hasattr(os, "sched_getaffinity") and jobs <= len(cpus := sorted(os.sched_getaffinity(0))):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(child.pid, cpus[place::jobs])
    return child


def _stop(children: list[Child], interrupts: Interrupts) -> None:
    """Lets the runs save and end, unless the user gives up waiting."""
    with contextlib.suppress(KeyboardInterrupt):
        for child in children:
            child.signal(signal.SIGTERM)
        if children:
            _say("waiting for the runs to finish and save. Interrupting again gives that up.")
        for child in children:
            child.wait()
    interrupts.settle()
    for child in children:
        child.signal(signal.SIGINT)  # which makes it give up saving, but still tidy up
        child.end(_TIDY_SECONDS)


def _say(line: str) -> None:
    with outliving_the_reader():
        print(line, flush=True)


def _outcome(run: SweepRun, status: int) -> str:
    """The line to print for a run that has ended."""
    if status:
        return f"{run.name}: failed with status {status}. See {run.file.with_suffix('.log')}"
    if not (ending := StoredRun(run.folder).ending):
        return f"{run.name}: ended"
    effort = f"{ending.env_steps:,} steps and {ending.seconds:.0f} s"
    return f"{run.name}: {describe_scores(ending.as_stored())}, after {effort}"
