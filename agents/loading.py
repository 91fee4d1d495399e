"""Finds the algorithm that a config names, checks its class, and builds it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..configs.fields import Options, option_defaults, validate_options
from ..configs.import_paths import ImportPath, find
from ..configs.loading import with_defaults
from ..configs.schema import FIELDS, Config
from ..configs.settings import flatten_keys, suggest_key
from ..core.algorithm_facts import AlgorithmDefaults
from ..core.errors import ConfigError, suggest
from ..core.experience import Arrays
from ..core.spec import EnvSpec
from .algorithm import Algorithm
from .algorithms.dpg import DPG, RDPG
from .algorithms.novelty.novelty import Novelty
from .algorithms.q_learning import R2D2, ApeX
from .networks.network import state_shape_of
from .shapes import blaming, describe
from .spec import AgentSpec
from .tensors import export_weights
from .unused import ignored_keys, stray_names

BUILT_IN: dict[str, type[Algorithm]] = {
    "apex": ApeX,
    "r2d2": R2D2,
    "novelty": Novelty,
    "dpg": DPG,
    "rdpg": RDPG,
}
# The keys that belong to some algorithms, and mean nothing to the others.
ALGORITHM_KEYS = {key for cls in BUILT_IN.values() for key in cls.config_keys}
_REQUIRED = ("make_network", "explore", "decide", "loss")


def find_algorithm(path: ImportPath) -> type[Algorithm]:
    """The class, once it has all that the interface asks for."""
    if path.built_in and path.id not in BUILT_IN:
        raise ConfigError(
            f"algorithm: should be {', '.join(BUILT_IN)} or my_module:name (got {path.id!r})."
            f"{suggest(path.id, BUILT_IN)}"
        )
    if path.built_in:
        return BUILT_IN[path.id]
    with blaming("algorithm", path, "could not be imported"):
        found = find(path.id, "algorithm")
    problem = _problem_of(found)
    if problem:
        raise ConfigError(f"algorithm: {path.id} {problem}")
    return found  # pyright: ignore[reportReturnType]


def _problem_of(found: Any) -> str | None:
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        return "should be a subclass of qtroupe.agents.Algorithm"
    for name, hook in stray_names(found):
        if hook:
            return f"defines {name}, which is no hook. Did you mean {hook}?"
    if missing := [name for name in _REQUIRED if getattr(found, name) is getattr(Algorithm, name)]:
        return f"lacks the method {' and '.join(missing)}"
    if found.items not in ("transitions", "sequences"):
        return f'should have "transitions" or "sequences" as its items, not {found.items!r}'
    if not (isinstance(found.Options, type) and issubclass(found.Options, Options)):
        return "should declare its options as `class Options(Algorithm.Options)`"
    for key in [key for key in found.config_keys if key not in FIELDS]:
        return f"has {key} in its config_keys, which is no key.{suggest_key(key)}"
    return None


def algorithm_warnings(config: Config, spec: EnvSpec) -> Iterator[str]:
    """Names the keys that the algorithm ignores, and its methods that nothing will ever call."""
    cls = find_algorithm(config.algorithm)
    declares = "config_keys" in vars(cls) or cls in BUILT_IN.values()
    unread = ALGORITHM_KEYS - {*cls.config_keys} if declares else None
    yield from ignored_keys(config, spec, defaults_of(cls, config, spec), unread)
    for name, _ in stray_names(cls):
        yield f"{config.algorithm.id} defines {name}, which is no hook, and nothing calls it."


def defaults_of(
    cls: type[Algorithm], config: Config, spec: EnvSpec | None = None
) -> AlgorithmDefaults:
    """Those of each class over its parents'. Without a `spec`, only those that are constant."""
    settings: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        settings.update(flatten_keys(vars(base).get("defaults", {})))
        if spec and "defaults_for" in vars(base):
            with blaming("algorithm", config.algorithm, "failed in defaults_for"):
                settings.update(flatten_keys(base.defaults_for(spec, config)))
    return AlgorithmDefaults(settings, option_defaults(cls.Options), cls.items == "sequences")


def complete_config(config: Config, spec: EnvSpec | None = None) -> Config:
    """The config with its algorithm's defaults filled in, and its options checked."""
    cls = find_algorithm(config.algorithm)
    validate_options(cls.Options, config.algorithm.kwargs)
    return with_defaults(config, defaults_of(cls, config, spec))


def first_state(agent: AgentSpec) -> Arrays:
    """The weights and buffers with which a learner would start, always from the same seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return export_weights(build_algorithm(agent, learning=True))


def build_algorithm(agent: AgentSpec, learning: bool = False) -> Algorithm:
    """On the CPU. With `learning` it has the learner's modules too."""
    path = agent.config.algorithm
    cls = find_algorithm(path)
    with blaming("algorithm", path):
        algorithm = cls(agent)
        if not isinstance(algorithm.network, nn.Module):
            found = describe(algorithm.network)
            raise ConfigError(f"{cls.__name__}.make_network should give a module, not {found}")
        if learning:
            algorithm.setup_learner()
    if state_shape_of(algorithm.network) and cls.items != "sequences":
        raise ConfigError(f'algorithm: {path.id} has memory, so it needs items = "sequences"')
    return algorithm.train(learning)
