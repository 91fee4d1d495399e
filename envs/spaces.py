"""From Gymnasium's spaces to an `EnvSpec`."""

import logging
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from ..core.errors import ConfigError
from ..core.spec import MASK, EnvSpec, Leaf

_log = logging.getLogger(__name__)


def describe_spaces(env_id: str, observations: spaces.Space, actions: spaces.Space) -> EnvSpec:
    """The `EnvSpec` for an observation and an action space, or a ConfigError if unsupported.

    A mask in `info` does not show in the spaces, so the caller looks for that.
    """
    if not isinstance(actions, spaces.Discrete):
        kind = "continuous actions" if isinstance(actions, spaces.Box) else "compound actions"
        raise ConfigError(
            f"env.id: {env_id} has {kind}, {actions}. Q-learning needs discrete actions: "
            "the action space must be one Discrete."
        )
    leaves = tuple(_leaves(env_id, observations, ()))
    if not leaves:
        raise ConfigError(f"env.id: {env_id} has no numeric observation: {observations}")
    mask = observations.spaces.get(MASK) if isinstance(observations, spaces.Dict) else None
    if mask is not None and mask.shape != (actions.n,):
        raise ConfigError(
            f"env.id: {env_id} has {actions.n} actions, but its {MASK} has shape {mask.shape}"
        )
    return EnvSpec(
        leaves, int(actions.n), int(actions.start), None if mask is None else "observation"
    )


def _leaves(env_id: str, space: spaces.Space, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    """Yields a `Leaf` for each array of an observation space. Text and empty ones are skipped."""
    if isinstance(space, spaces.Dict):
        for key, inner in space.spaces.items():
            yield from _leaves(env_id, inner, (*path, key))
        return
    if isinstance(space, spaces.Tuple):
        for index, inner in enumerate(space.spaces):
            yield from _leaves(env_id, inner, (*path, index))
        return
    dtype = np.dtype(space.dtype)
    shape = tuple(int(side) for side in space.shape or ())
    leaf = Leaf(path, shape, dtype.name)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        starts = tuple(np.ravel(space.start).tolist())
        yield Leaf(path, shape, dtype.name, starts, tuple(np.ravel(sizes).tolist()))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        if 0 not in shape:
            yield leaf
    elif dtype.kind == "U":
        _log.info("%s of %s is text, and the network does not see it", leaf.name, env_id)
    else:
        raise ConfigError(
            f"env.id: {leaf.name} of {env_id} is a {type(space).__name__} space. Observations can "
            "be Box, Discrete, MultiDiscrete and MultiBinary, alone or in a Tuple or Dict."
        )
