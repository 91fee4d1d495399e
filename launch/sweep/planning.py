"""Gives each run of a sweep its config, and checks it. The same command goes on with a sweep."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...configs.changes import load_recorded, other_experiment, overlaps, shared_settings
from ...configs.import_paths import find_user_modules
from ...configs.loading import (
    SCHEDULE,
    Layers,
    Overrides,
    Source,
    config_from_tree,
    read_overrides,
)
from ...configs.schema import Config
from ...configs.settings import Pairs, apply_pairs, dotted_values
from ...core.errors import ConfigError
from ...core.spec import EnvSpec
from ...storage.files import user_path
from ...tracking.labels import Labels, read_labels
from ...tracking.resumption import check_checkpoint
from ...tracking.run_folder import RunFolder, grid_keys
from ...tracking.stored_run import StoredRun
from ...tracking.warm_start import with_warm_start
from ..plan import Plan
from ..preflight.memory import run_bytes
from ..preflight.origin import Origin
from ..preflight.preflight import preflight, show_warnings
from ..preflight.probe import probe, probing
from ..trust import Allow, check_going_on
from .points import Entry, Grid, Point, as_texts, cross, naming
from .runs import COMMANDS, Command, SweepRun, read_commands


def plan_sweep(
    source: Source,
    overrides: Overrides,
    grid: Grid,
    seeds: int,
    home: Path,
    allow: Allow = (),
    tasks: Sequence[Entry] = (),
    variants: Sequence[Entry] = (),
) -> list[SweepRun]:
    """The sweep's runs. Seeds count up, and come last so that a sweep cut short is even."""
    points, by_point = cross(tasks, variants, grid, seeds), []
    planner = _Planner(
        source, as_texts(read_overrides(overrides)), user_path(home).absolute(), allow
    )
    with probing():
        for point in points:
            with naming(point.labels):
                by_point.append(seeded := [*planner.runs_of(point, seeds)])
                if not all(run.config.stop.env_steps or run.config.stop.seconds for run in seeded):
                    raise ConfigError(
                        "a sweep needs stop.env_steps or stop.seconds, so that each run ends"
                    )
    runs = [seeded[offset] for offset in range(seeds) for seeded in by_point]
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
                with naming(run.labels):
                    plans[unseeded] = preflight(run.config, run=run.stored, unwritten=run.unwritten)
                    Origin(plans[unseeded], run.stored)
            run.config = plans[unseeded].config.model_copy(update={"seed": run.config.seed})
    show_warnings(plans.values())
    return max((sum(run_bytes(plan, inline).values()) for plan in plans.values()), default=0)


class _Planner:
    """Gives the runs of each point their configs.

    A run that exists keeps its own record. A new one takes the record of another seed, or else of
    another point of the grid, so that it can be compared with those however presets and defaults
    have changed. A new task or variant takes none, so that it can show what such a change does.
    """

    def __init__(self, source: Source, overrides: list[str], home: Path, allow: Allow) -> None:
        self._source, self._overrides, self._home, self._allow = source, overrides, home, allow
        self._commands = read_commands(home / COMMANDS)
        self._models: dict[tuple[object, ...], StoredRun | None] = {}

    def runs_of(self, point: Point, seeds: int) -> Iterator[SweepRun]:
        layers = self._layers(point)
        seed = apply_pairs(layers.inherited, layers.own).get("seed")
        first = config_from_tree({"env.id": "?", "seed": seed}).seed
        stored = {seed: self._open(point.name(seed)) for seed in range(first, first + seeds)}
        configs = {seed: self._going_on(point, run) for seed, run in stored.items() if run}
        usual = next(iter(configs.values()), None) or self._new(point, layers)
        for seed, run in stored.items():
            config = configs.get(seed, usual).model_copy(update={"seed": seed})
            yield SweepRun(
                point.name(seed),
                point.labels,
                config,
                _command(layers),
                run,
                self._home,
                layers.unwritten,
            )

    def _layers(self, point: Point) -> Layers:
        return with_warm_start(point.layers(self._source, self._overrides))

    def _open(self, name: str) -> StoredRun | None:
        folder = RunFolder(self._home / name)
        return StoredRun(folder) if folder.holds_run() else None

    def _going_on(self, point: Point, run: StoredRun, afresh: Iterable[str] = ()) -> Config:
        check_going_on(run, self._allow, self._source, [*self._overrides, *point.overrides])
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

    def _new(self, point: Point, layers: Layers) -> Config:
        """The config of a point that has no run yet."""
        command, keys = _command(layers), point.keys
        if (known := (point.labels, *keys, *command.keys)) not in self._models:
            self._models[known] = next(self._models_for(point, command), None)
        if not (model := self._models[known]):
            return _todays(layers)
        # Keys that follow from the point's, by today's defaults, do not come from the record.
        following = []
        with contextlib.suppress(ConfigError):  # the overrides may fit only the record
            ours, theirs = (
                dotted_values(preflight(_todays(one)).config)
                for one in (layers, self._layers(_point_of(model, point)))
            )
            following = [key for key in ours if ours[key] != theirs[key]]
        return self._going_on(point, model, [key for key in following if not overlaps(key, keys)])

    def _models_for(self, point: Point, command: Command) -> Iterator[StoredRun]:
        """The runs in the folder that this command would go on with, if it named their points."""
        keys = {*point.keys, *Labels._fields}
        for path in sorted(self._home.glob("*/")):
            theirs = grid_keys(path.name)
            with contextlib.suppress(ConfigError):
                alike = theirs is not None and {*theirs} <= keys
                alike = alike and read_labels(RunFolder(path)) == point.labels
                if alike and (run := self._open(path.name)):
                    trained = run.config.trained
                    config = self._recorded(self._layers(_point_of(run, point)), command, run)
                    config = config.model_copy(update={"seed": trained.seed})
                    if not other_experiment(config, trained):
                        yield run


def _todays(layers: Layers) -> Config:
    """The config with today's preset. Runs with a budget of steps are scored at the same ones."""
    config = layers.load()
    return layers.load(schedule="grid") if config.stop.env_steps else config


def _point_of(run: StoredRun, point: Point) -> Point:
    """The point with the run's values for the keys of the grid."""
    values = dotted_values(run.config.trained).items()
    return point._replace(values=as_texts(one for one in values if overlaps(one[0], point.keys)))


def _command(layers: Layers) -> Command:
    return Command(layers.preset, list(dict.fromkeys(_leaf_keys(layers.own))))


def _leaf_keys(pairs: Pairs) -> Iterator[str]:
    for key, value in pairs:
        if isinstance(value, dict) and value:
            yield from _leaf_keys([(f"{key}.{name}", inner) for name, inner in value.items()])
        else:
            yield key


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
