"""Finds what has no effect on an algorithm: keys that it ignores, and methods that nothing calls.

Python would accept a misspelt override, and silently never run it.
"""

import difflib
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from ..configs.loading import config_from_tree
from ..configs.schema import Config
from ..configs.settings import dotted_values
from ..core.algorithm_facts import AlgorithmDefaults
from ..core.spec import EnvSpec

_NEAR = 0.75  # difflib's ratio, from which a name counts as a misspelt hook
_CORE_SIZE_KEYS = ("agent.network.lstm", "agent.network.lstm_layers")
_SEQUENCE_KEYS = (
    *("agent.sequence_length", "agent.burn_in", "agent.stride", "agent.trace"),
    *("agent.network.core", *_CORE_SIZE_KEYS),
)
_EPSILON_KEYS = ("actors.epsilon", "actors.hold", "actors.redraw_epsilon")
_ENCODER_KEYS = tuple(
    f"agent.network.{name}"
    for name in ("conv", "egocentric", "focus_radius", "subtract_background")
)


def ignored_keys(
    config: Config, spec: EnvSpec, defaults: AlgorithmDefaults, unread: Collection[str] | None
) -> Iterator[str]:
    """One warning, if keys that differ from their defaults have no effect.

    `unread` are those of other algorithms. It is None where this one does not say what it reads.
    """
    name, given = config.algorithm.id, dotted_values(config)
    plain, bare = (
        dotted_values(config_from_tree(one | {"env.id": "?"})) for one in (defaults.settings, {})
    )
    # A team's transition has errors to mix too. Among the algorithm's own defaults, these keys
    # mean that it lacks `items = "sequences"`.
    of_sequences = [*_SEQUENCE_KEYS, *["agent.priority_eta"] * (spec.players == 1)]
    lacking = [key for key in of_sequences if not defaults.sequences and given[key] != bare[key]]
    off = () if unread is None else tuple(_switched_off(config, spec))
    idle = [key for key in given if key in (unread or ()) or key.startswith(off)]
    if keys := [
        key for key in given if key in lacking or (key in idle and given[key] != plain[key])
    ]:
        advice = ' Sequences and memory need algorithm=r2d2 or rdpg, or items = "sequences".'
        yield f"{name} ignores {', '.join(keys)}.{advice * bool(lacking)}"


def _switched_off(config: Config, spec: EnvSpec) -> Iterator[str]:
    """The starts of the keys that other keys, or the actions, leave without effect."""
    network = config.agent.network
    for is_off, keys in [
        (not config.agent.munchausen, ["agent.munchausen_temperature"]),
        (not spec.action_tree, ["agent.bins", "agent.joint_limit"]),
        (network.encoder, _ENCODER_KEYS),
        (not (network.core and network.core.built_in), _CORE_SIZE_KEYS),
        (network.output_scale, ["agent.network.scale_factor"]),
        (config.actors.exploration, _EPSILON_KEYS),
        (not config.learner.lr_decay_updates, ["learner.lr_final"]),
    ]:
        yield from keys if is_off else ()


def stray_names(cls: type) -> Iterator[tuple[str, str | None]]:
    """The public names of `cls` that are no hooks and seem unused, each with any hook like it."""
    classes = cls.__mro__[:-1]
    users = [one for one in classes if not one.__module__.startswith(("qtroupe.", "torch."))]
    ours = [one for one in classes if one.__module__.startswith("qtroupe.")]
    hooks = {name for one in ours for name in vars(one) if not name.startswith("_")}
    defined = dict.fromkeys(name for one in users for name in vars(one))
    modules = {one.__module__ for one in users} & sys.modules.keys()
    beside = [one for module in modules for one in vars(sys.modules[module]).values()]
    beside = [one for one in beside if callable(one) and getattr(one, "__module__", "") in modules]
    # Torch calls its own methods, but nothing calls an algorithm as a module.
    used = {*_names_in([*users, *beside])} | ({*dir(nn.Module)} - {"forward"})
    for name in [one for one in defined if not (one.startswith("_") or one in hooks)]:
        is_method = inspect.isroutine(getattr(cls, name))
        if name in used and (is_method or not hasattr(Tensor, name)):  # `item` is `items` misspelt
            continue
        near = difflib.get_close_matches(name, sorted(hooks - defined.keys()), 1, _NEAR)
        if near or is_method:
            yield name, near[0] if near else None


def _names_in(things: Iterable[Any]) -> Iterator[str]:
    """The names that these functions and classes mention, but for a function's own."""
    for thing in things:
        if isinstance(thing, CodeType):
            yield from (name for name in thing.co_names if name != thing.co_name)
            yield from _names_in(one for one in thing.co_consts if isinstance(one, CodeType))
        elif inspect.isclass(thing):
            yield from _names_in(one for one in vars(thing).values() if not inspect.isclass(one))
        else:  # perhaps a property, a cached one, or a decorated function
            function = getattr(thing, "fget", None) or getattr(thing, "func", thing)
            if inspect.isfunction(function := inspect.unwrap(function)):
                yield from _names_in([function.__code__])
