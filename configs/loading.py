"""From a preset, a file or a mapping, plus overrides, to a checked `Config`."""

import difflib
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np
from pydantic import ValidationError

from ..core.algorithm_facts import AlgorithmDefaults
from ..core.errors import ConfigError, suggest
from ..storage.files import user_path
from ..storage.upgrade import upgrade_config
from .fields import explain
from .import_paths import path_of
from .schema import (
    AGENT_PARTS,
    R2D2_DEFAULTS,
    Config,
    is_section,
    schema_fields,
    sequence_problems,
)
from .yaml_text import MAX_BYTES, MAX_DEPTH, VALUE_BYTES, dump_yaml, parse_yaml

Source = str | Path | Mapping[str, Any]
Overrides = Mapping[str, Any] | Iterable[str] | str
Pairs = list[tuple[str, Any]]

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
RUN_CONFIG, RUN_MARKER = "config.yaml", "run.json"
SCHEDULE = "evaluation.schedule"
_FIELDS = schema_fields()
_SECTIONS = {key for key, field in _FIELDS.items() if is_section(field)}
_MAPPINGS = ("env.kwargs", "env.metrics", "evaluation.env")  # whose entries can be set one by one
_PARTS = (*AGENT_PARTS, "start.demonstrations")
FREE_KEYS = (*(f"{key}." for key in _MAPPINGS), *(f"{owner}.kwargs." for owner in _PARTS))
# The others are needed before the algorithm is imported, or are no business of it.
_DEFAULT_SECTIONS = ("agent.", "actors.", "replay.", "learner.", "evaluation.")
_PLAYING_KEYS = ("env.", "evaluation.env.", "evaluation.envs.", "evaluation.max_steps.")
_SIMILAR = 0.8  # by difflib's ratio: about one wrong letter in five
_CUSTOM = "agent.custom"  # which is gone. Copies of older runs' configs state it as null.
_ENV_NAMES = ("env.id", "env.wrappers", "evaluation.env.id", "evaluation.env.wrappers")
_NAMING_KEYS = (*_ENV_NAMES, *_PARTS, _CUSTOM)


def load_config(source: Source, overrides: Overrides = ()) -> Config:
    """Reads and checks a config. A user's algorithm is not imported: see `with_defaults`."""
    preset, own = read_layers(source, overrides)
    settings = apply_settings(preset, own)
    if "evaluation.every" in apply_settings({}, own):  # whoever asks for an interval gets just that
        settings.setdefault(SCHEDULE, "grid")
    return check_settings(settings)


def preset_named(source: Source) -> str | None:
    """The name of the preset that `source` stands for. None for a config of the user's own."""
    if isinstance(source, Mapping):
        return None
    path = user_path(source)
    if not path.is_file():
        return str(source) if str(source) in PRESETS else None
    return path.stem if path.stem in PRESETS and path.samefile(PRESETS[path.stem]) else None


def read_layers(source: Source, overrides: Overrides) -> tuple[dict[str, Any], Pairs]:
    """The settings of a preset, if `source` is one, and the user's own in their order."""
    given = _flat(_read(source))
    settings = _settings(upgrade_config(given) if _is_a_runs_own(source) else given)
    pairs = list(read_overrides(overrides))
    if preset_named(source):
        return settings, pairs
    return {}, [*settings.items(), *pairs]


def load_run_config(text: bytes | str, overrides: Overrides = (), record: str = "") -> Config:
    """Reads the text of a run's config.

    Keys that the run's release did not know keep that release's behaviour. They are those that
    the run's `record` of its config lacks.
    """
    known, stored = (_flat(_parse_tree(one, RUN_CONFIG, stored=True)) for one in (record, text))
    pairs = list(read_overrides(overrides))
    return check_settings(apply_settings(_settings(upgrade_config(stored, known)), pairs))


def apply_settings(settings: dict[str, Any], pairs: Pairs) -> dict[str, Any]:
    """A copy of the settings, with each of the pairs set in turn."""
    settings = dict(settings)
    for place, (key, value) in enumerate(pairs):
        _override(settings, key, value)
        if key in _PARTS and isinstance(value, str):  # its arguments may have come first
            for argument in [one for one in pairs[:place] if one[0].startswith(f"{key}.kwargs.")]:
                _override(settings, *argument)
    return settings


def check_settings(settings: dict[str, Any]) -> Config:
    """The config of settings by dotted key, or a ConfigError that names each mistake."""
    config = _validate(settings)
    parse_yaml(dump_config(config), "the config, with its aliases expanded")  # as roles will
    return config


def config_for_playing(config: Config, overrides: Overrides) -> Config:
    """The config whose `env` is this one's evaluation environment, with `overrides` on top."""
    pairs = list(read_overrides(overrides))
    for key in [key for key, _ in pairs if not f"{key}.".startswith(_PLAYING_KEYS)]:
        raise ConfigError(
            f"{key}: a trained policy takes only keys of env, and evaluation.envs and max_steps. "
            "See --help for its episodes and epsilon."
        )
    for section in ("evaluation", "env"):
        if own := [pair for pair in pairs if pair[0].partition(".")[0] == section]:
            settings = dotted_values(config)
            for key, value in own:
                _override(settings, key, value)
            config = _validate(settings)
        evaluation = config.evaluation.model_copy(update={"env": {}})
        config = config.model_copy(update={"env": config.evaluation_env, "evaluation": evaluation})
    return config


def with_defaults(config: Config, defaults: AlgorithmDefaults) -> Config:
    """The config with its algorithm's defaults in place of ours, where it sets no value itself."""
    try:
        settings = _settings(defaults.settings)
        if "evaluation.env" in settings:
            raise ConfigError("evaluation.env: the environment is the user's to choose")
        for key in [key for key in settings if not key.startswith(_DEFAULT_SECTIONS)]:
            raise ConfigError(f"{key}: only {'*, '.join(_DEFAULT_SECTIONS)}* can have defaults")
    except ConfigError as error:
        raise ConfigError(f"algorithm: in the defaults of {config.algorithm.id}, {error}") from None
    settings |= dict(flatten_keys(config.model_dump(exclude_unset=True, exclude={"cluster"})))
    options = defaults.options | config.algorithm.kwargs
    settings["algorithm"] = {"id": config.algorithm.id, "kwargs": options}
    return _validate(settings, defaults).model_copy(update={"cluster": config.cluster})


def describe_presets() -> dict[str, str]:
    """Each preset's name, with the first line of its file."""
    return {
        name: path.read_text("utf-8").splitlines()[0].removeprefix("# ")
        for name, path in PRESETS.items()
    }


def parse_config(text: str) -> Config:
    return config_from_tree(parse_yaml(text, "config"))


def config_from_tree(tree: Mapping[str, Any]) -> Config:
    """From plain values that need no checks of their size."""
    return _validate(_settings(tree))


def dump_config(config: Config, only_given: bool = False) -> str:
    """As YAML. With `only_given`, whoever reads it can still fill in an algorithm's defaults."""
    return dump_yaml(config.model_dump(exclude_unset=only_given), "config")


def dotted_values(config: Config, only_given: bool = False) -> dict[str, Any]:
    return dict(flatten_keys(config.model_dump(exclude_unset=only_given)))


def _is_a_runs_own(source: Source) -> bool:
    if isinstance(source, Mapping):
        return False
    path = user_path(source)
    return path.name == RUN_CONFIG and path.with_name(RUN_MARKER).exists()


def _read(source: Source) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        _check_size(source)
        # Through YAML, so that this process sees what the others will read from the run folder.
        return parse_yaml(dump_yaml(_plain(source), "config"), "config")
    path = user_path(source)
    if str(source) in PRESETS and not path.is_file():
        path = PRESETS[str(source)]
    try:
        with path.open("rb") as file:
            return _parse_tree(file.read(MAX_BYTES + 1), str(path), _is_a_runs_own(source))
    except OSError as error:
        raise ConfigError(
            f"{source} is no preset, and cannot be read as a file: {error.strerror}."
            f"{suggest(str(source), PRESETS)} The presets are {', '.join(PRESETS)}."
        ) from None


def _parse_tree(text: bytes | str, name: str, stored: bool) -> Mapping[str, Any]:
    tree = parse_yaml(text, name, stored)
    if tree is not None and not isinstance(tree, dict):
        raise ConfigError(f"{name}: expected keys and values, such as `env: {{id: CartPole-v1}}`")
    return tree or {}


def _check_size(tree: Mapping[str, Any]) -> None:
    """Refuses a value that is too large to write out. A list may be shared, as by a YAML alias."""
    unseen: list[Any] = [tree]
    size = 0
    while unseen and size <= MAX_BYTES:
        value = unseen.pop()
        if isinstance(value, Mapping | list | tuple):
            inner = [*value, *value.values()] if isinstance(value, Mapping) else value
            unseen.extend(inner)
            size += VALUE_BYTES * len(inner)
        elif isinstance(value, np.ndarray):
            size += VALUE_BYTES * value.size
        else:
            size += len(value) if isinstance(value, str) else 1
    if size > MAX_BYTES:
        raise ConfigError(f"config: size is past the limit of {MAX_BYTES // 1024} KiB")


def _plain(value: Any, keys: tuple[Any, ...] = ()) -> Any:
    """A Python value as YAML can hold it."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if len(keys) > MAX_DEPTH:
        raise ConfigError(f"{keys[0]}: nesting is past the limit of {MAX_DEPTH} levels")
    if isinstance(value, Mapping):
        return {key: _plain(inner, (*keys, key)) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner, (*keys, index)) for index, inner in enumerate(value)]
    if value is None or type(value) in (str, bool, int, float):
        return value
    key = ".".join(map(str, keys))
    if callable(value) and key.startswith(_NAMING_KEYS) and "kwargs" not in key:
        return path_of(value, key)
    raise ConfigError(f"{key}: should be text, a number or a list, not {reprlib.repr(value)}")


def read_overrides(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        yield from _read(overrides).items()
        return
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not (equals and text.strip()):
            raise ConfigError(
                f"{override!r} should be key=value, such as learner.lr=1e-3 or stop=null"
            )
        yield key.strip(), parse_yaml(text, key)


def flatten_keys(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A tree's values by dotted key, whether its sections are nested or dotted."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key in _SECTIONS and isinstance(value, dict):
            yield from flatten_keys(value, f"{key}.")
        else:
            yield key, value


def _flat(tree: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in flatten_keys(tree):
        if key in flat:
            raise ConfigError(f"{key}: repeated key")
        flat[key] = value
    return flat


def _settings(tree: Mapping[str, Any]) -> dict[str, Any]:
    """The tree's values by dotted key, which is also a way to write a key in a file."""
    settings: dict[str, Any] = {}
    # Single arguments come last, or the key that they belong to would replace them.
    for key, value in sorted(_flat(tree).items(), key=lambda item: item[0].startswith(FREE_KEYS)):
        if key not in _SECTIONS or value is not None:
            _override(settings, key, value)
    return settings


def _override(settings: dict[str, Any], key: str, value: Any) -> None:
    if key.startswith(FREE_KEYS):
        _set_entry(settings, key, value)
    elif key.endswith(".id") and (owner := key.removesuffix(".id")) in _PARTS:
        before = settings.get(owner)
        settings[owner] = (before if isinstance(before, dict) else {}) | {"id": value}
    elif key == "evaluation.env" and isinstance(value, dict):  # merged, as a section is
        for inner, inner_value in sorted(value.items(), key=lambda item: "." in str(item[0])):
            _set_entry(settings, f"{key}.{inner}", inner_value)
    elif key in _PARTS and isinstance(before := settings.get(key), dict) and value:
        # A part that is named again keeps its arguments.
        settings[key] = before if value == before.get("id") else value
    elif f"{key}.".startswith(f"{_CUSTOM}."):
        if value is not None:
            raise ConfigError(
                f"{_CUSTOM} is gone. Make the class a subclass of ApeX or R2D2, with the methods "
                "make_head, bootstrap_value and td_loss in place of head, value and loss, and name "
                "it as `algorithm`: see CHANGELOG.md."
            )
    elif key not in _FIELDS:
        raise ConfigError(f"{key}: unknown key.{_suggest_key(key)}")
    elif key in _SECTIONS and value is None:
        for inner in [name for name in settings if name.startswith(f"{key}.")]:
            del settings[inner]
    elif key in _SECTIONS and isinstance(value, dict):
        for inner, inner_value in flatten_keys(value, f"{key}."):
            _override(settings, inner, inner_value)
    elif key in _SECTIONS:
        example = next(name for name in _FIELDS if name.startswith(f"{key}."))
        raise ConfigError(f"{key}: should hold keys such as {example}, not {reprlib.repr(value)}")
    elif value is None and type(None) not in get_args(_FIELDS[key].annotation):
        settings.pop(key, None)  # it cannot be switched off, so clearing it restores the default
    else:
        settings[key] = value


def _set_entry(settings: dict[str, Any], key: str, value: Any) -> None:
    """Sets one entry of a mapping, or one argument of a part."""
    owner = next(one for one in (*_MAPPINGS, *_PARTS) if key.startswith(f"{one}."))
    if owner == "algorithm":
        settings.setdefault(owner, _FIELDS[owner].default)
    if owner in _PARTS and isinstance(settings.get(owner), str):
        settings[owner] = {"id": settings[owner]}
    rest = key.removeprefix(f"{owner}.")
    *parents, name = [owner, *([rest] if owner == "env.metrics" else rest.split("."))]
    holder = settings
    for parent in parents:
        inner = holder.get(parent, {})
        if not isinstance(inner, dict):
            raise ConfigError(f"{key}: {parent} holds no keys")
        holder[parent] = dict(inner)  # a copy, as a YAML alias may share it
        holder = holder[parent]
    # An algorithm's options know whether they can be null, and evaluation's null hides a value.
    if value is None and owner not in ("algorithm", "evaluation.env"):
        holder.pop(name, None)
    else:
        holder[name] = value


def _validate(settings: dict[str, Any], defaults: AlgorithmDefaults | None = None) -> Config:
    """`defaults` are the algorithm's, once they are among the settings."""
    sequences = defaults is not None and defaults.sequences
    name = settings.get("algorithm")
    if (name.get("id") if isinstance(name, dict) else name) == "r2d2":
        settings, sequences = R2D2_DEFAULTS | settings, True
    if "evaluation.every" in settings:  # or a role would take the interval for the user's own
        settings = {SCHEDULE: "budget"} | settings
    tree: dict[str, Any] = {"env": {}}
    for key, value in settings.items():
        *sections, name = key.split(".")
        holder = tree
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[name] = value
    try:
        config = Config.model_validate(tree, context=defaults)
    except ValidationError as error:
        raise ConfigError("\n".join(map(_explain, error.errors()))) from None
    if not sequences:
        return config
    if problems := "\n".join(sequence_problems(config)):
        raise ConfigError(problems)
    # A saved config states the stride, so that it does not depend on a later default.
    agent = config.agent.model_copy(update={"stride": config.agent.sequence_stride})
    return config.model_copy(update={"agent": agent})


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if not key or key in _SECTIONS:  # about several keys, which the text names
        return problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "string_pattern_mismatch":
        problem = problem | {"msg": f"should be {_FIELDS[key].description.split('. ')[0]}"}
    number = isinstance(problem["input"], str) and re.fullmatch(r"-?\d[\d_.e-]*", problem["input"])
    quoted = number and problem["type"] in ("int_type", "float_type")
    return explain(key, problem) + ". In quotes, a number is text." * bool(quoted)


def _suggest_key(key: str) -> str:
    """What an unknown key may stand for, or else the keys that its section has."""
    section, _, name = key.rpartition(".")
    if section in AGENT_PARTS and name == "kwargs":
        return f" Set one at a time, as {key}.NAME, or all as {section}: {{id: …, kwargs: {{…}}}}."
    initials = "".join(word[:1] for word in name.split("_"))
    if meant := [known for known in _FIELDS if _last(known) in (name, initials)]:
        nearest = [known for known in meant if known.rpartition(".")[0] == section]
        return f" Did you mean {' or '.join(nearest or meant)}?"
    if section in AGENT_PARTS:
        return f" Did you mean {section}.kwargs.{name}?"
    # By the last name alone: with their section in front, any two keys would look alike.
    names = difflib.get_close_matches(name.lower(), {*map(_last, _FIELDS)}, cutoff=_SIMILAR)
    meant = [known for known in _FIELDS if _last(known) in names]
    if nearest := difflib.get_close_matches(key.lower(), meant, 1, 0):
        return f" Did you mean {nearest[0]}?"
    while section and section not in _SECTIONS:
        section = section.rpartition(".")[0]
    names = [_last(known) for known in _FIELDS if known.rpartition(".")[0] == section]
    free = " The environment's own arguments go in env.kwargs." * (section == "env")
    return f" The keys {f'of {section}' if section else 'at the top'} are {', '.join(names)}.{free}"


def _last(key: str) -> str:
    return key.rpartition(".")[2]
