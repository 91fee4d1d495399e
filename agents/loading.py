"""Finds the algorithm that a config names, checks its class, and builds it."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..configs.import_paths import ImportPath, find
from ..configs.loading import flatten_keys, with_defaults
from ..configs.options import Options, option_defaults, validate_options
from ..configs.schema import COMPOUND_DEFAULTS, Config
from ..core.algorithm_facts import AlgorithmDefaults
from ..core.errors import ConfigError
from ..core.spec import EnvSpec
from .algorithm import Algorithm
from .algorithms.dpg import DPG, RDPG
from .algorithms.novelty.novelty import Novelty
from .algorithms.q_learning import R2D2, ApeX
from .hooks import stray_names
from .networks.network import state_shape_of
from .shapes import blaming, describe
from .spec import AgentSpec

_BUILT_IN: dict[str, type[Algorithm]] = {
    "apex": ApeX,
    "r2d2": R2D2,
    "novelty": Novelty,
    "dpg": DPG,
    "rdpg": RDPG,
}
_REQUIRED = ("make_network", "explore", "decide", "loss")


def find_algorithm(path: ImportPath) -> type[Algorithm]:
    """The class, once it has all that the interface asks for."""
    if path.built_in:
        return _BUILT_IN[path.id]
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
    return None


def unused_methods(config: Config) -> Iterator[str]:
    """A warning for each method of the user's algorithm that nothing will ever call."""
    for name, _ in stray_names(find_algorithm(config.algorithm)):
        yield f"{config.algorithm.id} defines {name}, which is no hook, and nothing calls it."


def defaults_of(cls: type[Algorithm], spec: EnvSpec | None = None) -> AlgorithmDefaults:
    """Its own defaults, laid over those for the environment's kind of actions, if that is known."""
    settings = dict(COMPOUND_DEFAULTS) if spec and spec.action_tree else {}
    for base in reversed(cls.__mro__):
        settings |= dict(flatten_keys(vars(base).get("defaults", {})))
    return AlgorithmDefaults(settings, option_defaults(cls.Options), cls.items == "sequences")


def complete_config(config: Config, spec: EnvSpec | None = None) -> Config:
    """The config with its algorithm's defaults filled in, and its options checked."""
    cls = find_algorithm(config.algorithm)
    validate_options(cls.Options, config.algorithm.kwargs)
    return with_defaults(config, defaults_of(cls, spec))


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
