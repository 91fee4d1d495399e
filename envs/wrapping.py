"""The user's wrappers, and the choice of an observation's fields."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from ..configs.schema import EnvConfig
from ..core.errors import ConfigError, suggest
from ..core.spec import EnvSpec
from .action_spaces import maskable_actions
from .making import blame_config
from .masks import observation_mask
from .rewards import metered
from .wrappers import Adapting, find_adapting

Wrap = Callable[[Any], Any]


class Metering:
    """Meters the rewards of an environment's copies. Only the first one's wrappers are tried."""

    def __init__(self, spec: EnvSpec) -> None:
        self._spec = spec
        self._adapting: list[Adapting] | None = None

    def __call__(self, env: gym.Env, stages: list[gym.Env]) -> gym.Env:
        if self._adapting is None:
            self._adapting = find_adapting(env, skipped=(gym.ObservationWrapper,))
        return metered(env, stages, self._adapting, self._spec)


def wrapping(config: EnvConfig, metering: Metering | None = None) -> Wrap:
    """Returns a function that applies `env.wrappers` and then `env.fields` to an environment.

    The wrappers are imported here and now, so that a pool's workers get even those of a notebook.
    """
    wrappers = [one.bind("env.wrappers") for one in config.wrappers]
    return functools.partial(_wrap, config, wrappers, metering)


def refuse_wrapping(config: EnvConfig, reason: str) -> None:
    """Raises ConfigError with this reason if `env.wrappers` or `env.fields` is set."""
    for key in ("wrappers", "fields"):
        if getattr(config, key):
            raise ConfigError(f"env.{key}: {reason}")


def _wrap(config: EnvConfig, wrappers: list[Wrap], metering: Metering | None, env: Any) -> Any:
    stages = [env]
    for part, wrapper in zip(config.wrappers, wrappers, strict=True):
        with blame_config(part.id, part.kwargs, "the kwargs in env.wrappers"):
            env = wrapper(env)
        if not hasattr(env, "step"):
            raise ConfigError(f"env.wrappers: {part.id} should return an environment")
        stages.append(env)
    env = _select_fields(config, env)
    return metering(env, stages) if metering else env


def _select_fields(config: EnvConfig, env: Any) -> Any:
    if config.fields is None:
        return env
    space = env.observation_space
    if not isinstance(space, gym.spaces.Dict):
        raise ConfigError(f"env.fields: the observation of {config.id} is no Dict, but {space}")
    for name in config.fields:
        if name not in space.spaces:
            raise ConfigError(
                f"env.fields: {name} is not among {list(space)}.{suggest(name, space)}"
            )
    mask = observation_mask(space, maskable_actions(env.action_space), config.mask)
    kept = [key for key in space if key in config.fields or (key,) == mask]
    return gym.wrappers.FilterObservation(env, kept)
