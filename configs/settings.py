"""Settings: plain values by dotted key. How one is set, and how they become a checked `Config`."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from pydantic import ValidationError

from ..core.errors import ConfigError
from .fields import explain
from .schema import AGENT_PARTS, FIELDS, SECTIONS, Config

Settings = dict[str, Any]
Pairs = list[tuple[str, Any]]  # keys and values, which are set in turn

EXTENDS = "extends"
PARTS = (*AGENT_PARTS, "start.demonstrations")
_MAPPINGS = ("env.kwargs", "env.metrics", "env.sets", "evaluation.env")
# The starts of keys that set one entry of a mapping, or one argument of a part.
ENTRY_KEYS = (*(f"{key}." for key in _MAPPINGS), *(f"{key}.kwargs." for key in PARTS))
REMOVED = "agent.custom"  # which copies of older runs' configs state as null
_REFUSALS = {
    EXTENDS: "belongs at the top of your own file. It is no override, and no key of a stored run.",
    REMOVED: "is gone. Make the class a subclass of ApeX or R2D2, with the methods make_head, "
    "bootstrap_value and td_loss in place of head, value and loss, and name it as `algorithm`: "
    "see CHANGELOG.md.",
}
_SIMILAR = 0.8  # by difflib's ratio: about one wrong letter in five


def flatten_keys(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A tree's values by dotted key, whether its sections are nested or dotted."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key in SECTIONS and isinstance(value, dict):
            yield from flatten_keys(value, f"{key}.")
        else:
            yield key, value


def pairs_of(tree: Mapping[str, Any]) -> Pairs:
    """What a file sets. Its order is free, so sections are cleared first and entries set last."""
    found: Settings = {}
    for key, value in flatten_keys(tree):
        if key in found:
            raise ConfigError(f"{key}: repeated key")
        found[key] = value
    return sorted(
        found.items(), key=lambda one: one[0].startswith(ENTRY_KEYS) - (one[0] in SECTIONS)
    )


def settings_of(tree: Mapping[str, Any]) -> Settings:
    return apply_pairs({}, pairs_of(tree))


def dotted_values(config: Config, only_given: bool = False) -> Settings:
    return dict(flatten_keys(config.model_dump(exclude_unset=only_given)))


def apply_pairs(settings: Settings, pairs: Iterable[tuple[str, Any]]) -> Settings:
    """A copy of the settings, with each of the pairs set in turn."""
    settings = dict(settings)
    for key, value in pairs:
        _set(settings, key, value)
    return settings


def yielding(recorded: Settings, own: Pairs) -> Settings:
    """A run's settings, without a `replay.max_ratio` that would blur the user's new ratio."""
    return (
        recorded | {"replay.max_ratio": None}
        if "replay.ratio" in apply_pairs({}, own)
        else recorded
    )


def merging_pairs(key: str, value: Any, below: Any) -> Iterator[tuple[str, Any]]:
    """The pairs that set `key` to `value`, but keep the other entries of `below`."""
    if key in PARTS and isinstance(value, dict) and value.keys() <= {"id", "kwargs"}:
        name, below = value.get("id"), below if isinstance(below, dict) else {"id": below}
        if name in (None, below.get("id")) and isinstance(value.get("kwargs"), dict):
            yield from [(key, name)] if name else []
            for argument, inner in value["kwargs"].items():
                former = below.get("kwargs", {}).get(argument)
                yield from merging_pairs(f"{key}.kwargs.{argument}", inner, former)
            return
    elif below and isinstance(below, dict) and _has_dottable_names(key, value):
        for name, inner in value.items():
            yield from merging_pairs(f"{key}.{name}", inner, below.get(name))
        return
    yield key, value


def _has_dottable_names(key: str, value: Any) -> bool:
    """A name that is no text, or has a dot of its own, cannot be part of a dotted key."""
    return isinstance(value, dict) and all(
        isinstance(name, str) and (key == "env.metrics" or "." not in name) for name in value
    )


def validate(settings: Settings) -> Config:
    """The config of the settings, or a ConfigError that names each value that is wrong."""
    tree: dict[str, Any] = {"env": {}}
    for key, value in settings.items():
        *sections, name = key.split(".")
        holder = tree
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[name] = value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise ConfigError(explain(error, fields=FIELDS)) from None


def _set(settings: Settings, key: str, value: Any) -> None:
    if key.startswith(ENTRY_KEYS):
        _set_entry(settings, key, value)
    elif key.endswith(".id") and (part := key.removesuffix(".id")) in PARTS:
        before = settings.get(part)
        settings[part] = (before if isinstance(before, dict) else {}) | {"id": value}
    elif key == "evaluation.env" and isinstance(value, dict):  # merged, as a section is
        for inner, inner_value in sorted(value.items(), key=lambda item: "." in str(item[0])):
            _set_entry(settings, f"{key}.{inner}", inner_value)
    elif key in PARTS and isinstance(before := settings.get(key), dict) and value:
        # A part that is named again keeps its arguments.
        settings[key] = before if value == before.get("id") else value
    elif key in SECTIONS:
        _set_section(settings, key, value)
    elif (refused := ".".join(key.split(".")[:2])) in _REFUSALS:
        if value is not None:
            raise ConfigError(f"{refused} {_REFUSALS[refused]}")
    elif key not in FIELDS:
        raise ConfigError(f"{key}: unknown key.{suggest_key(key)}")
    elif value is None and type(None) not in get_args(FIELDS[key].annotation):
        settings.pop(key, None)  # it cannot be switched off, so clearing it restores the default
    else:
        settings[key] = value


def _set_section(settings: Settings, section: str, value: Any) -> None:
    keys = [key for key in FIELDS if key.startswith(f"{section}.")]
    if value is None:
        for key in keys:
            settings.pop(key, None)
    elif isinstance(value, dict):
        for key, inner in flatten_keys(value, f"{section}."):
            _set(settings, key, inner)
    else:
        found = reprlib.repr(value)
        raise ConfigError(f"{section}: should hold keys such as {keys[0]}, not {found}")


def _set_entry(settings: Settings, key: str, value: Any) -> None:
    """Sets one entry of a mapping, or one argument of a part."""
    owner = next(one for one in (*_MAPPINGS, *PARTS) if key.startswith(f"{one}."))
    if owner == "algorithm":
        settings.setdefault(owner, FIELDS[owner].default)
    if owner in PARTS and isinstance(settings.get(owner), str):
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


def suggest_key(key: str) -> str:
    """What an unknown key may stand for, or else the keys that its section has."""
    section, _, name = key.rpartition(".")
    if section in AGENT_PARTS and name == "kwargs":
        return f" Set one at a time, as {key}.NAME, or all as {section}: {{id: …, kwargs: {{…}}}}."
    keys, initials = [EXTENDS, *FIELDS], "".join(word[:1] for word in name.split("_"))
    if meant := [known for known in keys if _last(known) in (name, initials)]:
        nearest = [known for known in meant if known.rpartition(".")[0] == section]
        return f" Did you mean {' or '.join(nearest or meant)}?"
    if section in AGENT_PARTS:
        return f" Did you mean {section}.kwargs.{name}?"
    # By the last name alone: with their section in front, any two keys would look alike.
    names = difflib.get_close_matches(name.lower(), {*map(_last, keys)}, cutoff=_SIMILAR)
    meant = [known for known in keys if _last(known) in names]
    if nearest := difflib.get_close_matches(key.lower(), meant, 1, 0):
        return f" Did you mean {nearest[0]}?"
    while section and section not in SECTIONS:
        section = section.rpartition(".")[0]
    names = [_last(known) for known in keys if known.rpartition(".")[0] == section]
    free = " The environment's own arguments go in env.kwargs." * (section == "env")
    return f" The keys {f'of {section}' if section else 'at the top'} are {', '.join(names)}.{free}"


def _last(key: str) -> str:
    return key.rpartition(".")[2]
