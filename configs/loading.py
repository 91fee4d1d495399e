"""From a preset, a file or a mapping, plus overrides, to a checked `Config`.

A value comes from the first of three layers that has one: the user's own settings, the files that
those extend, and the algorithm's defaults. Only an imported algorithm knows its defaults, so
`with_defaults` adds them later.
"""

import contextlib
import functools
import json
import os
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.algorithm_facts import AlgorithmDefaults
from ..core.errors import ConfigError, suggest
from ..storage.files import user_path
from ..storage.upgrade import upgrade_config
from .disagreements import disagreements
from .import_paths import ImportPath, add_module_folders, path_of
from .schema import Config
from .settings import (
    EXTENDS,
    PARTS,
    REMOVED,
    Pairs,
    Settings,
    apply_pairs,
    dotted_values,
    flatten_keys,
    merging_pairs,
    pairs_of,
    settings_of,
    validate,
    yielding,
)
from .yaml_text import MAX_BYTES, VALUE_BYTES, check_limits, dump_yaml, parse_yaml

Source = str | Path | Mapping[str, Any]
Overrides = Mapping[str, Any] | Iterable[str] | str

PRESETS = {path.stem: path for path in sorted(Path(__file__).resolve().parent.glob("*.yaml"))}
RUN_CONFIG, RUN_MARKER = "config.yaml", "run.json"
SCHEDULE = "evaluation.schedule"
MAX_CHAIN = 32  # files that extend one another
_ROOM = 4096  # bytes that the defaults take in a run's config
# The others are needed before the algorithm is imported, or are no business of it.
_DEFAULT_SECTIONS = ("agent.", "actors.", "replay.", "learner.", "evaluation.", "self_play.")
_RATIOS = ("replay.ratio", "replay.max_ratio")
_PLAYING_KEYS = ("env.", "evaluation.env.", "evaluation.envs.", "evaluation.max_steps.")
_PLAYING_KEYS += ("evaluation.opponents.",)
_NAMING_KEYS = ("env.id", "env.wrappers", "evaluation.env.id", "evaluation.env.wrappers", *PARTS)


class Layers(NamedTuple):
    """What a command says: the preset that it builds on, if any, and the user's own settings."""

    preset: str | None
    inherited: Settings  # from the preset, or from a warm start's policy
    own: Pairs  # from the user's files, the base first, and then from the overrides
    has_file: bool  # of the user's own, or a mapping in its place
    folders: list[Path]  # of those files
    # A warm start's options of the algorithm, which stay even where the user's own replace all.
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def unwritten(self) -> frozenset[str]:
        """The keys that have a value only by inheritance."""
        return frozenset(self.inherited.keys() - apply_pairs({}, self.own).keys())

    def load(self, schedule: str | None = None) -> Config:
        """The config. `schedule` applies unless the user's own settings name one."""
        settings = apply_pairs(self.inherited, [*self.own, *self.options])
        if "evaluation.every" in apply_pairs({}, self.own):  # whoever asks for an interval gets it
            schedule = "grid"
        return self.check({SCHEDULE: schedule} | settings if schedule else settings)

    def check(self, settings: Settings) -> Config:
        """The config of settings that came from these layers. Its modules may lie beside them."""
        config = _readable(validate(settings))
        teacher = config.start.demonstrations or ImportPath("")
        named = [teacher, *(path for _, path in config.import_paths)]
        add_module_folders(one for one in self.folders if any(path.lies_in(one) for path in named))
        return config


def load_config(source: Source, overrides: Overrides = ()) -> Config:
    """Reads a config, and checks each value. It imports no algorithm: see `with_defaults`."""
    return read_layers(source, overrides).load()


def with_defaults(config: Config, defaults: AlgorithmDefaults) -> Config:
    """The config with its algorithm's defaults where it sets no value, once its keys agree."""
    try:
        settings = settings_of(defaults.settings)
        if "evaluation.env" in settings:
            raise ConfigError("evaluation.env: the environment is the user's to choose")
        for key in [key for key in settings if not key.startswith(_DEFAULT_SECTIONS)]:
            raise ConfigError(f"{key}: only {'*, '.join(_DEFAULT_SECTIONS)}* can have defaults")
    except ConfigError as error:
        raise ConfigError(f"algorithm: in the defaults of {config.algorithm.id}, {error}") from None
    # The schedule is stated, or whoever reads this config would take its interval for a user's.
    settings = {SCHEDULE: config.evaluation.schedule} | settings
    settings |= flatten_keys(config.model_dump(exclude_unset=True, exclude={"cluster"}))
    options = defaults.options | config.algorithm.kwargs
    settings["algorithm"] = {"id": config.algorithm.id, "kwargs": options}
    if defaults.items == "sequences":  # so that a saved config does not depend on a later default
        settings["agent.stride"] = validate(settings).agent.sequence_stride
    complete = validate(settings)
    if problems := "\n".join(disagreements(complete, defaults.items)):
        raise ConfigError(problems)
    return complete.model_copy(update={"cluster": config.cluster})


def load_run_config(text: bytes | str, overrides: Overrides = (), record: str = "") -> Config:
    """Reads the text of a run's config, which any release may have written.

    `record` is the run's record of its config, which shows the keys that its release knew.
    """
    stored = _stored_values(text.encode() if isinstance(text, str) else text)
    recorded, own = _stored_values(record.encode()), read_overrides(overrides)
    settings = settings_of(upgrade_config(stored, recorded))
    edits = [(key, one) for key, one in stored.items() if key in _RATIOS and recorded]
    own = [(key, one) for key, one in edits if one != recorded.get(key)] + own
    config = validate(apply_pairs(yielding(settings, own), own))
    return _readable(config) if overrides else config


@functools.lru_cache(4)  # parsing is slow, and a run's file is nearly always its record
def _stored_values(text: bytes) -> Settings:
    return dict(pairs_of(_parse_tree(text, RUN_CONFIG, stored=True)))


def _readable(config: Config) -> Config:
    """The config, unless it has grown past the limits within which roles will read it."""
    text = dump_yaml(config.model_dump(exclude_defaults=True))
    check_limits(source := "the config, with its aliases expanded", len(text) + _ROOM)
    parse_yaml(text, source)
    return config


def config_for_playing(config: Config, overrides: Overrides) -> Config:
    """The config whose `env` is this one's evaluation environment, with `overrides` on top."""
    pairs = read_overrides(overrides)
    for key in [key for key, _ in pairs if not f"{key}.".startswith(_PLAYING_KEYS)]:
        raise ConfigError(
            f"{key}: a trained policy takes only keys of env, and evaluation.envs, max_steps and "
            "opponents. See --help for its episodes and epsilon."
        )
    for section in ("evaluation", "env"):
        if own := [pair for pair in pairs if pair[0].partition(".")[0] == section]:
            config = validate(apply_pairs(dotted_values(config), own))
        config = config.replacing({"env": config.evaluation_env, "evaluation.env": {}})
    return config


def describe_presets() -> dict[str, str]:
    """Each preset's name, with the first line of its file."""
    return {
        name: path.read_text("utf-8").splitlines()[0].removeprefix("# ")
        for name, path in PRESETS.items()
    }


def parse_config(text: str) -> Config:
    """The inverse of `dump_config` and of `config_for_roles`."""
    tree = None
    with contextlib.suppress(ValueError, RecursionError):
        tree = _plain(json.loads(text))
    return config_from_tree(tree if isinstance(tree, dict) else _parse_tree(text, "config"))


def config_from_tree(tree: Mapping[str, Any]) -> Config:
    """From plain values that need no checks of their size."""
    return validate(settings_of(tree))


def dump_config(config: Config) -> str:
    return dump_yaml(config.model_dump())


def config_for_roles(config: Config, only_given: bool = True) -> str:
    """As JSON, which is far quicker to read, unless `env.kwargs` needs YAML, as for a date.

    With `only_given`, whoever reads it can still fill in an algorithm's defaults.
    """
    values = config.model_dump(exclude_unset=only_given)
    with contextlib.suppress(TypeError, ConfigError):
        if parse_config(text := json.dumps(values)) == config:
            return text
    return dump_yaml(values)


def read_overrides(overrides: Overrides) -> Pairs:
    """The keys and values of `key=value` texts, or of a mapping."""
    if isinstance(overrides, Mapping):
        given = _plain(overrides).items()
    else:
        given = map(_read_override, [overrides] if isinstance(overrides, str) else overrides)
    pairs: Pairs = []
    for key, value in given:
        # A part's arguments may come before its name, which would replace them.
        named = key in PARTS and isinstance(value, str)
        pairs += [(key, value), *(one for one in pairs if named and f"{key}.kwargs." in one[0])]
    return pairs


def _read_override(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    if not value.strip():
        raise ConfigError(f"{text!r} should be key=value, such as learner.lr=1e-3 or stop=null")
    return key.strip(), parse_yaml(value, key)


class _Link(NamedTuple):
    """One config in a chain of `extends`."""

    name: str  # as it was written
    path: Path | None  # with links resolved. A mapping has none.
    tree: dict[str, Any]
    preset: str | None = None


def read_layers(source: Source, overrides: Overrides = ()) -> Layers:
    """Reads the source and all that it extends. A file's mappings are merged with its base's."""
    chain = _read_chain(source)
    preset, inherited, own, settings = None, {}, [], {}
    for link in reversed(chain):
        try:
            pairs = [
                merging
                for key, value in pairs_of(link.tree)
                for merging in merging_pairs(key, value, settings.get(key))
            ]
            settings = apply_pairs(settings, pairs)
        except ConfigError as error:
            raise ConfigError(f"{link.name}: {error}" if chain[1:] else str(error)) from None
        if link.preset:
            preset, inherited = link.preset, settings
        else:
            own += settings.items() if link is chain[-1] else pairs
    # A run's folder may come from someone else, so it never joins the import path.
    files = [one.path for one in chain if one.path and not (one.preset or _is_a_runs(one.path))]
    overriding = read_overrides(overrides)
    if settings.get("replay.max_ratio") and "replay.ratio" in apply_pairs({}, overriding):
        own.append(("replay.max_ratio", None))  # such as a run's, which would blur the new ratio
    own += overriding
    return Layers(preset, inherited, own, not chain[0].preset, [one.parent for one in files])


def _read_chain(source: Source) -> list[_Link]:
    """The source, then the config that it extends, and so on."""
    is_mapping = isinstance(source, Mapping)
    chain = [_Link("the config", None, _plain(source)) if is_mapping else _read_link(str(source))]
    while (name := chain[-1].tree.pop(EXTENDS, None)) is not None:
        try:
            if not (isinstance(name, str) and name.strip()):
                raise ConfigError("should be one preset's name, or the path of one file")
            if len(chain) == MAX_CHAIN:
                raise ConfigError(f"a chain may have up to {MAX_CHAIN} configs")
            link = _read_link(name, chain[-1].path and chain[-1].path.parent)
            if link.path in [one.path for one in chain]:
                raise ConfigError(f"{name} extends itself, in a circle")
        except ConfigError as error:
            shown = " → ".join([*(one.name for one in chain), str(name)])
            raise ConfigError(f"{EXTENDS}: {error}\nThe chain is {shown}") from None
        chain.append(link)
    return chain


def _read_link(name: str, folder: Path | None = None) -> _Link:
    """Reads the file of this name in `folder` or the working directory, or else the preset."""
    path = (folder or Path()) / user_path(name)
    if name in PRESETS and not path.is_file():
        path = PRESETS[name]
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        beside = [one.name for one in folder.glob("*.y*ml")] if folder else []
        raise ConfigError(
            f"{name} is no preset, and {f'{path} ' if folder else ''}cannot be read as a file: "
            f"{getattr(error, 'strerror', error)}.{suggest(name, [*PRESETS, *beside])} "
            f"The presets are {', '.join(PRESETS)}."
        ) from None
    tree = _parse_tree(text, str(path), _is_a_runs(path))
    if _is_a_runs(path):
        tree = settings_of(upgrade_config(dict(pairs_of(tree))))
    elif tree.get(EXTENDS):  # `stop: null` clears the base's, but `stop:` above comments must not
        tree = parse_yaml(text, str(path), stored=True, blanks=False)
    path = path.resolve()
    return _Link(name, path, tree, path.stem if PRESETS.get(path.stem) == path else None)


def _is_a_runs(path: Path) -> bool:
    return path.name == RUN_CONFIG and path.with_name(RUN_MARKER).exists()


def _parse_tree(text: bytes | str, name: str, stored: bool = False) -> dict[str, Any]:
    tree = parse_yaml(text, name, stored)
    if tree is not None and not isinstance(tree, dict):
        raise ConfigError(f"{name}: expected keys and values, such as `env: {{id: CartPole-v1}}`")
    return tree or {}


def _plain(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Python values as YAML can hold them. A list that is shared counts each time for the size."""
    size = 0

    def plain(value: Any, keys: tuple[Any, ...]) -> Any:
        nonlocal size
        size += len(value) if isinstance(value, str) else 0
        size += VALUE_BYTES * (value.size if isinstance(value, np.ndarray) else 1)
        check_limits("config", size, len(keys))
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return {key: plain(inner, (*keys, key)) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [plain(inner, (*keys, index)) for index, inner in enumerate(value)]
        if value is None or type(value) in (str, bool, int, float):
            return value
        key = ".".join(map(str, keys))
        if callable(value) and key.startswith((*_NAMING_KEYS, REMOVED)) and "kwargs" not in key:
            return path_of(value, key)
        raise ConfigError(f"{key}: should be text, a number or a list, not {reprlib.repr(value)}")

    return plain(tree, ())
