"""Finds an id that the calling script has registered otherwise than a new process would.

The roles import an environment's module afresh, so they know nothing of what a script did to it.
"""

import dataclasses
import enum
import functools
import hashlib
import numbers
import sys
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from ..configs.schema import Config
from ..core.errors import ConfigError

Registrations = dict[str, dict[str, str]]  # by registry and id: each setting, as text

_REGISTRIES = {
    "gymnasium": ("registry",),
    "pettingzoo": ("parallel_registry", "aec_registry"),
}
_SETTINGS = ("entry_point", "vector_entry_point", "max_episode_steps", "max_cycles")


def registrations_here(config: Config) -> Registrations:
    """What this process has registered under the config's ids. It imports nothing."""
    found = {}
    for env in (config.env, config.evaluation_env):
        module, _, name = env.id.rpartition(":")
        if callable(getattr(sys.modules.get(module), name, None)):
            continue  # a factory comes before an id of its name
        for kind in _REGISTRIES.get(env.library, ()):
            registry = getattr(sys.modules.get(env.library), kind, {})
            versions = [one for key, one in registry.items() if key.rpartition("-v")[0] == name]
            one = registry.get(name) or max(versions, key=lambda one: one.version, default=None)
            if one:
                found[f"{env.id} {kind}"] = _settings(one)
    return found


def refuse_other_registrations(config: Config, callers: Registrations) -> None:
    """In a new process that has opened the environment: raises ConfigError if the `callers`, which
    `registrations_here` gave in the calling process, are for another task."""
    here = registrations_here(config)
    for key, theirs in callers.items():
        ours = here.get(key, {})
        changes = [
            f"{name} is {theirs.get(name, 'not set'):.80} here and {ours.get(name, 'not set'):.80} "
            "there"
            for name in theirs | ours
            if theirs.get(name) != ours.get(name)
        ]
        if changes:
            raise ConfigError(
                f"env.id: this script has registered {key.rpartition(' ')[0]} otherwise than the "
                f"run's own processes find it: {'; '.join(changes)}. Leave the id as it was and "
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


def _text(value: Any, depth: int = 6) -> str:
    """A value as text that is the same in every process, as an address or a set's order is not."""
    if value is None or isinstance(value, str | bytes | numbers.Number):
        return repr(value)
    if hasattr(value, "__qualname__"):
        return repr(f"{getattr(value, '__module__', '')}:{value.__qualname__}")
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
