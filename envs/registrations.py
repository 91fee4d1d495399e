"""Finds an id that the calling script has registered otherwise than a new process would.

The roles import an environment's module afresh, so they know nothing of what a script did to it.
An inline run does see that, so it keeps a record for the commands that open it later.
"""

import dataclasses
import enum
import functools
import hashlib
import numbers
import re
import sys
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from ..configs.env import EnvConfig
from ..configs.import_paths import MAIN
from ..configs.schema import Config
from ..core.errors import ConfigError

Registrations = dict[str, dict[str, str]]  # by registry and id: each setting, as text

_REGISTRIES = {
    "gymnasium": ("registry",),
    "pettingzoo": ("parallel_registry", "aec_registry"),
}
_VECTOR = "vector_entry_point"
_SETTINGS = ("entry_point", _VECTOR, "max_episode_steps", "max_cycles")


def registrations_here(config: Config) -> Registrations:
    """What this process has registered under the config's ids. It imports nothing."""
    return _registered(config.env) | _registered(config.evaluation_env)


def _registered(env: EnvConfig) -> Registrations:
    module, _, name = env.id.rpartition(":")
    if callable(getattr(sys.modules.get(module), name, None)):
        return {}  # a factory comes before an id of its name
    found = {}
    for kind in _REGISTRIES.get(env.library, ()):
        registry = getattr(sys.modules.get(env.library), kind, {})
        versions = [one for key, one in registry.items() if key.rpartition("-v")[0] == name]
        one = registry.get(name) or max(versions, key=lambda one: one.version, default=None)
        if one:
            found[f"{env.id} {kind}"] = _settings(one)
    return found


def as_record(registrations: Registrations) -> Registrations:
    """Without what moves with the code, and without the text of arguments, which may be secret."""

    def brief(name: str, text: str) -> str:
        if name == "entry_point":
            return text.strip("'").rpartition(":")[2]
        if name == "id" or not re.search("['\"]", text):
            return text[:200]
        without_folders = re.sub(r"(?<![\w.])/[^'\"]*/", "", text)
        return f"a text with the hash {hashlib.sha256(without_folders.encode()).hexdigest()[:6]}"

    return {
        key: {name: brief(name, text) for name, text in settings.items() if name != _VECTOR}
        for key, settings in registrations.items()
    }


def refuse_changed_registration(env: EnvConfig, record: Registrations) -> None:
    """Raises ConfigError if an id now means another task than in an inline run's `record`."""
    stated = {f"kwargs.{name}" for name in env.kwargs}
    stated |= {"max_episode_steps"} if env.max_episode_steps else set()
    for key, now in (as_record(_registered(env)) if record else {}).items():
        if changes := _changes(record.get(key, now), now, "in training", "now", stated):
            raise ConfigError(
                f"env.id: the script that trained this agent had {env.id} registered otherwise: "
                f"{changes}. Register it as it was. To play the agent, you can also state those "
                "settings, as env.kwargs.NAME=… or env.max_episode_steps=…."
            )


def _changes(
    one: dict[str, str], other: dict[str, str], where: str, elsewhere: str, stated: set[str]
) -> str:
    return "; ".join(
        f"{name} is {one.get(name, 'not set'):.80} {where} and {other.get(name, 'not set'):.80} "
        + elsewhere
        for name in one | other
        if one.get(name) != other.get(name) and name not in stated
    )


def refuse_other_registrations(config: Config, callers: Registrations) -> None:
    """In a new process that has opened the environment: raises ConfigError if the `callers`, which
    `registrations_here` gave in the calling process, are for another task."""
    here = registrations_here(config)
    for key, theirs in callers.items():
        if changes := _changes(theirs, here.get(key, {}), "here", "there", set()):
            raise ConfigError(
                f"env.id: this script has registered {key.rpartition(' ')[0]} otherwise than the "
                f"run's own processes find it: {changes}. Leave the id as it was and "
                "set env.kwargs or env.max_episode_steps, or register a new id in a module."
            )


def _settings(registration: Any) -> dict[str, str]:
    settings = {name: getattr(registration, name, None) for name in _SETTINGS}
    settings["id"] = registration.id
    settings["additional_wrappers"] = [
        (one.entry_point, one.kwargs) for one in getattr(registration, "additional_wrappers", ())
    ]
    settings |= {f"kwargs.{name}": value for name, value in (registration.kwargs or {}).items()}
    return {name: _text(value) for name, value in settings.items()}


def _main_module() -> str:
    """The name under which another process imports the calling script."""
    main = sys.modules[MAIN]
    spec = getattr(main, "__spec__", None)
    return spec.name if spec else PurePath(getattr(main, "__file__", MAIN)).stem


def _text(value: Any, depth: int = 6) -> str:
    """A value as text that is the same in every process, as an address or a set's order is not."""
    if isinstance(value, str) and value.startswith(f"{MAIN}:"):
        return repr(_main_module() + value.removeprefix(MAIN))
    if value is None or isinstance(value, str | bytes | numbers.Number):
        return repr(value)
    if hasattr(value, "__qualname__"):
        return _text(f"{getattr(value, '__module__', '')}:{value.__qualname__}")
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return f"an array {hashlib.sha256(value.tobytes()).hexdigest()[:8]} of shape {value.shape}"
    if not depth:
        return "..."
    if isinstance(value, list | tuple):
        return f"[{', '.join(_text(one, depth - 1) for one in value)}]"
    if isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        return f"{{{', '.join(sorted(_text(one, depth - 1) for one in items))}}}"
    if isinstance(value, functools.partial):
        return _text((value.func, value.args, value.keywords), depth - 1)
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        return type(value).__name__ + _text(vars(value), depth - 1)
    return str(value) if isinstance(value, PurePath | enum.Enum) else type(value).__name__
