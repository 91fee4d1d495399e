"""The config of each run of a sweep: from the command, or from what the sweep has recorded."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from ...configs.changes import check_same_experiment, load_recorded, overlaps
from ...configs.import_paths import find_user_modules
from ...configs.loading import (
    SCHEDULE,
    Pairs,
    apply_settings,
    config_from_tree,
    dotted_values,
    load_config,
    preset_named,
    read_layers,
)
from ...configs.schema import COMPOUND_DEFAULTS, Config
from ...configs.yaml_text import flow_yaml
from ...core.errors import ConfigError
from ...core.spec import EnvSpec
from ...storage.files import read_bytes
from ...storage.upgrade import SWEEP
from ...tracking.run_folder import RunFolder
from ...tracking.stored_run import StoredRun
from ...tracking.sweep_names import grid_keys, run_name
from ..preflight.probe import probe
from ..trust import Allow, check_going_on

COMMANDS = "commands.json"


class Command(NamedTuple):
    """Where a run's settings came from: the preset, if any, and the keys that the user set.

    It tells a setting that the user has since removed from one that a release has retuned.
    """

    preset: str | None
    keys: list[str]


class Member(NamedTuple):
    """A run of a sweep, with what an earlier command has `stored` of it."""

    name: str
    config: Config
    command: Command
    stored: StoredRun | None


def read_commands(path: Path) -> dict[str, Command]:
    """The command of each run, by its name. Older sweeps have none."""
    try:
        fields = SWEEP.read(path, json.loads(read_bytes(path)))
        return TypeAdapter(dict[str, Command]).validate_python(fields["runs"])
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
    """Gives the runs of each point of a grid over `keys` their configs.

    A run that exists keeps its own record. A new one takes the record of another seed, or else of
    another point, so that it can be compared with those however presets and defaults have changed.
    """

    def __init__(
        self, source: str, overrides: list[str], keys: list[str], home: Path, allow: Allow
    ) -> None:
        self._source, self._overrides, self._keys, self._home = source, overrides, keys, home
        self._preset, self._allow = preset_named(source), allow
        self._commands = read_commands(home / "configs" / COMMANDS)
        self._models: dict[tuple[str, ...], StoredRun | None] = {}

    def members(self, point: list[str], seeds: int) -> list[Member]:
        """The runs of a point, which is a list of `key=value`. Seeds count up from the config's."""
        preset, own = read_layers(self._source, [*self._overrides, *point])
        command = Command(self._preset, list(dict.fromkeys(_leaf_keys(own))))
        given = {"env.id": "?", "seed": apply_settings(preset, own).get("seed")}
        first = config_from_tree(given).seed
        names = {seed: run_name(point, seed) for seed in range(first, first + seeds)}
        stored = {seed: self._open(name) for seed, name in names.items()}
        for run in filter(None, stored.values()):
            check_going_on(run, self._allow, self._source, [*self._overrides, *point])
        configs = {seed: self._recorded(point, command, run) for seed, run in stored.items() if run}
        usual = next(iter(configs.values()), None) or self._new(point, command)
        return [
            Member(
                name,
                configs.get(seed, usual).model_copy(update={"seed": seed}),
                command,
                stored[seed],
            )
            for seed, name in names.items()
        ]

    def _open(self, name: str) -> StoredRun | None:
        folder = RunFolder(self._home / name)
        return StoredRun(folder) if folder.holds_run() else None

    def _today(self, point: list[str]) -> Config:
        """The point's config with today's preset and defaults."""
        overrides = [*self._overrides, *point]
        config = load_config(self._source, overrides)
        chosen = SCHEDULE in apply_settings({}, read_layers(self._source, overrides)[1])
        if config.stop.env_steps and not chosen:  # so that all runs are scored at the same steps
            config = load_config(self._source, [*overrides, f"{SCHEDULE}=grid"])
        return completed(config)

    def _recorded(
        self, point: list[str], command: Command, run: StoredRun, afresh: Iterable[str] = ()
    ) -> Config:
        """The point's config over the record of `run`, without what the user has since removed."""
        earlier = self._commands.get(run.folder.path.name, command)
        removed = {*earlier.keys} - {*command.keys}
        if earlier.preset != command.preset:  # which then has to agree with the record by itself
            removed = dotted_values(run.config.trained).keys() - {SCHEDULE}
        overrides = [*self._overrides, *point]
        return load_recorded(self._source, overrides, run.config.trained, [*afresh, *removed])

    def _new(self, point: list[str], command: Command) -> Config:
        """The config of a point that has no run yet."""
        if (keys := tuple(command.keys)) not in self._models:
            self._models[keys] = next(self._runs_of(command), None)
        if not (run := self._models[keys]):
            return self._today(point)
        check_going_on(run, self._allow, self._source, [*self._overrides, *point])
        following: set[str] = set()
        with contextlib.suppress(ConfigError):  # the overrides may fit only the record
            following = self._following(run, point)
        return completed(self._recorded(point, command, run, following))

    def _runs_of(self, command: Command) -> Iterator[StoredRun]:
        """The runs in the folder that this command would go on with, if it named their points."""
        for path in sorted(self._home.glob("*/")):
            keys = grid_keys(path.name)
            with contextlib.suppress(ConfigError):
                if keys is not None and {*keys} <= {*self._keys} and (run := self._open(path.name)):
                    config = self._recorded(self._point_of(run), command, run)
                    trained = run.config.trained
                    check_same_experiment(config.model_copy(update={"seed": trained.seed}), trained)
                    yield run

    def _point_of(self, run: StoredRun) -> list[str]:
        values = dotted_values(run.config.trained).items()
        return [f"{key}={flow_yaml(one)}" for key, one in values if overlaps(key, self._keys)]

    def _following(self, run: StoredRun, point: list[str]) -> set[str]:
        """The keys outside the grid in which, by today's defaults, the point differs from `run`."""
        ours, theirs = self._today(point), self._today(self._point_of(run))
        values, others = (dotted_values(_with_defaults(one, run.spec)) for one in (ours, theirs))
        keys = {key for key, value in values.items() if value != others[key]}
        if ours.env != theirs.env:  # whose actions may be of another kind
            keys |= COMPOUND_DEFAULTS.keys() - dotted_values(ours, only_given=True).keys()
        return {key for key in keys if not overlaps(key, self._keys)}


def completed(config: Config, spec: EnvSpec | None = None) -> Config:
    """The config with the defaults of a user's algorithm, and with those for a `spec`'s actions."""
    if config.algorithm.built_in and not (spec and spec.action_tree):
        return config
    return _with_defaults(config, spec)


def _with_defaults(config: Config, spec: EnvSpec | None) -> Config:
    if config.algorithm.built_in:
        return _import_defaults(config, spec)
    return probe(_import_defaults, config, spec, torch=True)


def _import_defaults(config: Config, spec: EnvSpec | None) -> Config:
    from ...agents.loading import complete_config

    find_user_modules()
    return complete_config(config, spec)


def _leaf_keys(pairs: Pairs) -> Iterator[str]:
    for key, value in pairs:
        if isinstance(value, dict) and value:
            yield from _leaf_keys([(f"{key}.{name}", inner) for name, inner in value.items()])
        else:
            yield key
