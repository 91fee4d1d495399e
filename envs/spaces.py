"""From Gymnasium's spaces to an `EnvSpec`."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from ..core.errors import ConfigError
from ..core.spec import WAY_OUT, EnvSpec, Leaf
from .contract import OLD_GYM, breach
from .masks import AUTO, with_mask
from .trees import Path, is_text

_ENCODE = "encode it as a Box or Discrete in a wrapper (env.wrappers)"
_log = logging.getLogger(__name__)


def describe_spaces(
    env_id: str, observations: spaces.Space, actions: spaces.Space, mask: str | None = AUTO
) -> EnvSpec:
    """The `EnvSpec` for an observation and an action space, or a ConfigError if unsupported.

    `mask` is the value of `env.mask`. Only a `MaskReader` finds one outside the observation.
    """
    _require_space(env_id, "the action space", actions)
    count, start = describe_actions(env_id, actions)
    leaves = tuple(_leaves(env_id, observations, ()))
    if not leaves:
        raise ConfigError(
            f"env.id: {env_id} has no numeric observation: {observations}. To learn from it, "
            f"{_ENCODE}."
        )
    spec = with_mask(EnvSpec(leaves, count, start), observations, mask)
    if spec.mask_source == "observation":
        shape = next((leaf.shape for leaf in leaves if leaf.path == spec.mask_key), (0,))
        if shape != (count,):
            raise ConfigError(
                f"env.mask: {env_id} has {count} actions, but its {spec.mask_name} has shape "
                f"{shape}. {WAY_OUT}"
            )
    return spec


def describe_actions(env_id: str, actions: spaces.Space) -> tuple[int, int]:
    """The number of actions, and the first one."""
    if not isinstance(actions, spaces.Discrete):
        kind = "continuous actions" if isinstance(actions, spaces.Box) else "compound actions"
        raise ConfigError(
            f"env.id: {env_id} has {kind}, {actions}. Q-learning needs discrete actions: "
            "the action space must be one Discrete. A gymnasium.ActionWrapper in env.wrappers can "
            "number the choices."
        )
    return int(actions.n), int(actions.start)


def _require_space(env_id: str, name: str, space: Any) -> None:
    if not isinstance(space, spaces.Space):
        kind = f"{type(space).__module__}.{type(space).__name__}".removeprefix("builtins.")
        fix = OLD_GYM if kind.startswith("gym.") else "Set it to one of gymnasium.spaces."
        raise breach(env_id, f"{name} is a {kind}, and no space of Gymnasium", fix)


def _leaves(env_id: str, space: spaces.Space, path: Path) -> Iterator[Leaf]:
    """Yields a `Leaf` for each array of an observation space. Text and empty ones are skipped."""
    name = Leaf(path, (), "").name
    _require_space(env_id, f"the space of {name}", space)
    if isinstance(space, spaces.Dict):
        for key, inner in space.spaces.items():
            yield from _leaves(env_id, inner, (*path, _plain_key(env_id, name, key)))
        return
    if isinstance(space, spaces.Tuple):
        for index, inner in enumerate(space.spaces):
            yield from _leaves(env_id, inner, (*path, index))
        return
    dtype = np.dtype(space.dtype)
    shape = tuple(int(side) for side in space.shape or ())
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        starts = tuple(np.ravel(space.start).tolist())
        yield Leaf(path, shape, dtype.name, starts, tuple(np.ravel(sizes).tolist()))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        if 0 in shape:
            _log.info("%s of %s is empty, and is left out", name, env_id)
        else:
            yield Leaf(path, shape, dtype.name)
    elif is_text(space):
        fix = {"fix": f"If the task depends on it, {_ENCODE}."}
        _log.info("%s of %s is text, and the network does not see it", name, env_id, extra=fix)
    else:
        in_dict = path and isinstance(path[0], str)
        raise ConfigError(
            f"env.id: {name} of {env_id} is a {type(space).__name__} space. Observations can be "
            "Box, Discrete, MultiDiscrete and MultiBinary, alone or in a Tuple or Dict. "
            + (f"List the fields other than {path[0]} in env.fields, or " if in_dict else "So ")
            + f"{_ENCODE}."
        )


def _plain_key(env_id: str, name: str, key: Any) -> str | int:
    """A `Dict`'s key as it is stored: that of an enum or of NumPy, as the value that it equals."""
    if isinstance(key, str):
        return "".join(key)
    if isinstance(key, int | np.integer):
        return int(key)
    raise ConfigError(
        f"env.id: {name} of {env_id} has the key {key!r}. Keys should be text or whole numbers, so "
        "rename it, or do that in a wrapper (env.wrappers)."
    )
