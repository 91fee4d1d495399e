"""The config of each run of a sweep: from the command, or from what the sweep has recorded."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from ...configs.changes import load_recorded, other_experiment, overlaps
from ...configs.loading import SCHEDULE, Layers, config_from_tree, read_layers
from ...configs.schema import Config
from ...configs.settings import Pairs, apply_pairs, dotted_values
from ...configs.yaml_text import flow_yaml
from ...core.errors import ConfigError
from ...storage.files import read_bytes
from ...storage.upgrade import SWEEP
from ...tracking.run_folder import RunFolder, grid_keys, run_name
from ...tracking.stored_run import StoredRun
from ..preflight.preflight import preflight
from ..trust import Allow, check_going_on

COMMANDS = "configs/commands.json"


class Command(NamedTuple):
    """Where a run's settings came from: the preset, if any, and the keys that the user set.

    It tells a setting that the user has since removed from one that a release has retuned.
    """

    preset: str | None
    keys: list[str]


def read_commands(path: Path) -> dict[str, Command]:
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


def dump_commands(commands: Mapping[str, Command]) -> str:
    runs = {name: command._asdict() for name, command in commands.items()}
    return json.dumps({"format": SWEEP.number, "runs": runs}) + "\n"


class SweepConfigs:
    """Gives the runs of each point their configs. A point is a list of `key=value`.

    A run that exists keeps its own record. A new one takes the record of another seed, or else of
    another point, so that it can be compared with those however presets and defaults have changed.
    """

    def __init__(self, source: str, overrides: list[str], home: Path, allow: Allow) -> None:
        self._source, self._overrides, self._home, self._allow = source, overrides, home, allow
        self._commands = read_commands(home / COMMANDS)
        self._models: dict[tuple[str, ...], StoredRun | None] = {}

    def runs_of(
        self, point: list[str], seeds: int
    ) -> Iterator[tuple[str, Config, Command, StoredRun | None]]:
        """Each run's name, config and command, and what is stored of it. Seeds count up."""
        layers = self._layers(point)
        seed = apply_pairs(layers.inherited, layers.own).get("seed")
        first = config_from_tree({"env.id": "?", "seed": seed}).seed
        stored = {seed: self._open(run_name(point, seed)) for seed in range(first, first + seeds)}
        configs = {seed: self._going_on(point, run) for seed, run in stored.items() if run}
        usual = next(iter(configs.values()), None) or self._new(point, layers)
        for seed, run in stored.items():
            config = configs.get(seed, usual).model_copy(update={"seed": seed})
            yield run_name(point, seed), config, _command(layers), run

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
                    if not other_experiment(
                        config.model_copy(update={"seed": trained.seed}), trained
                    ):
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
