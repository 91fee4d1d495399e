"""One reset and one step of an environment, for what its spaces do not show."""

import contextlib
import dataclasses
import logging
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from ..configs.schema import EnvConfig
from ..core.errors import BadValueError, ConfigError
from ..core.spec import MASK, WAY_OUT, EnvSpec
from .contract import RESET, STEP, check_observation, check_outcome, check_returned, note_undeclared
from .masks import (
    AUTO,
    FORMER,
    MASK_NAMES,
    NAMES,
    MaskReader,
    likely_masks,
    refuse_unread_masks,
    rival_mask,
    row_of,
    vector_method,
)
from .precision import with_precision
from .spaces import describe_spaces

_log = logging.getLogger(__name__)


def describe_vector(config: EnvConfig, env: VectorEnv) -> EnvSpec:
    spaces = env.single_observation_space, env.single_action_space
    return describe_spaces(config.id, *spaces, config.mask)


def try_first_step(
    config: EnvConfig, env: Any, seed: int, stored: EnvSpec | None = None
) -> EnvSpec:
    """The spec of an environment, or of a vector of one, with the mask that it turns out to give.

    Raises ConfigError if it breaks Gymnasium's contract, or has a mask that cannot be used.
    `stored` is the spec of an agent that exists.
    """
    name, vector = config.id, isinstance(env, VectorEnv)
    if vector:
        spec = describe_vector(config, env)
    else:
        spec = describe_spaces(name, env.observation_space, env.action_space, config.mask)

    check_returned(name, returned := env.reset(seed=seed, options=None), RESET)
    reader = MaskReader(_first_of(env, spec) if vector else env, spec)
    keys, rivals = set(), []

    def look(observation: Any, info: Any, last: bool) -> np.ndarray | None:
        if config.on_error == "stop":  # or else a bad value is no reason to end the run
            check_observation(name, spec, observation, (1,) * vector)
        keys.update(info)
        info = _first_info(info, spec) if vector else info
        try:
            mask = reader.read(observation, info, last)
        except BadValueError as error:
            raise ConfigError(f"env.mask: in {name}, {error}. {WAY_OUT}") from None
        if mask is not None and not last and spec.detects_masks:
            rivals.append(rival_mask(reader, info, mask))
        return mask

    mask = look(returned[0], returned[1], False)
    if not vector:
        _note_unseen(config, env, returned[0])
    space = spec.action_space
    action = space.first_legal(None if mask is None else mask[None], (1,))
    action = space.to_env(action) if vector else space.each_for_env(action)[0]
    check_returned(name, returned := env.step(action), STEP)
    check_outcome(name, *returned[1:4])
    look(returned[0], returned[4], bool(returned[2] or returned[3]))

    found = reader.spec
    if found.mask_source:
        _note_mask(name, found, next(filter(None, rivals), None))
    elif config.mask in (AUTO, FORMER) and MASK in keys and space.flags:
        # It is None until some action is illegal.
        found = dataclasses.replace(spec, mask_source="info")
    elif spec.detects_masks:
        refuse_unread_masks(name, env, space)
        for place in dict.fromkeys(likely_masks(env, returned[0], returned[4], spec.actions)):
            fix = {"fix": f"If it marks the legal actions, set env.mask={place}."}
            _log.info("%s of %s is not used as a mask", place, name, extra=fix)
    return found if vector else with_precision(env, found, returned[0], seed, stored)


def _note_mask(env_id: str, spec: EnvSpec, rival: str | None) -> None:
    """Logs a choice that may be wrong. Only the key `action_mask` may overrule a `rival`."""
    if rival and (spec.mask_source == "method" or spec.mask_key != (MASK,)):
        raise ConfigError(f"env.mask: in {env_id}, {rival}. {WAY_OUT}")
    if rival:
        fix = {"fix": "Name the right one in env.mask."}
        _log.warning("in %s, %s, and the first is used", env_id, rival, extra=fix)
    elif spec.detects_masks and spec.mask_key[-1] not in MASK_NAMES:
        _log.info("%s is taken for the legal actions. If not, set env.mask=null", spec.mask_name)


def _first_info(info: dict[str, Any], spec: EnvSpec) -> dict[str, Any]:
    """The first environment's part of a vector's `info`, which may also hold anything else."""
    first = {}
    for key, values in info.items():
        with contextlib.suppress(TypeError, LookupError):
            first[key] = row_of(values, 0) if spec.action_tree else values[0]
    return first


def _first_of(env: VectorEnv, spec: EnvSpec) -> Any:
    """The methods for masks that a vector has, as those of its first environment."""
    names = NAMES if spec.detects_masks else [str(spec.mask_key[0])]
    methods = {name: ask for name in names if (ask := vector_method(env, name))}
    going = np.zeros(1, bool)
    return SimpleNamespace(**{name: lambda ask=ask: ask(going)[0] for name, ask in methods.items()})


def _note_unseen(config: EnvConfig, env: Any, observation: Any) -> None:
    space = env.observation_space
    note_undeclared(config.id, space, observation)
    if config.fields and isinstance(env, gym.wrappers.FilterObservation):
        whole: Any = env.env.observation_space
        if dropped := [str(key) for key in whole if key not in env.filter_keys]:
            _log.info("env.fields leaves out %s", ", ".join(dropped))
