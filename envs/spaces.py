"""From Gymnasium's spaces to an `EnvSpec`."""

import logging
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from ..core.errors import BadValueError, ConfigError
from ..core.spec import WAY_OUT, EnvSpec, Leaf
from ..core.trees import subtree
from .action_spaces import describe_actions
from .contract import plain_key, require_space
from .masks import AUTO, with_mask
from .trees import Path, is_text

_ENCODE = "encode it as a Box or Discrete in a wrapper (env.wrappers)"
_log = logging.getLogger(__name__)


def describe_spaces(
    env_id: str,
    observations: spaces.Space,
    actions: spaces.Space,
    mask: str | None = AUTO,
    scaled: bool = True,
) -> EnvSpec:
    """The `EnvSpec` for an observation and an action space, or a ConfigError if unsupported.

    `mask` is the value of `env.mask`. Only a `MaskReader` finds one outside the observation.
    `scaled` is as in `describe_actions`.
    """
    action_space = describe_actions(env_id, actions, scaled)
    leaves = tuple(_leaves(env_id, observations, ()))
    if not leaves:
        raise ConfigError(
            f"env.id: {env_id} has no numeric observation: {observations}. To learn from it, "
            f"{_ENCODE}."
        )
    spec = with_mask(EnvSpec.of(leaves, action_space), observations, mask)
    if spec.mask_source == "observation":
        _check_mask_space(env_id, spec)
    return spec


def _check_mask_space(env_id: str, spec: EnvSpec) -> None:
    """Raises ConfigError unless the observation's mask has a form that fits the actions."""
    if not spec.action_tree:
        shape = next((leaf.shape for leaf in spec.leaves if leaf.path == spec.mask_key), (0,))
        if shape != (spec.actions,):
            raise ConfigError(
                f"env.mask: {env_id} has {spec.actions} actions, but its {spec.mask_name} has "
                f"shape {shape}. {WAY_OUT}"
            )
        return
    example = {leaf.path: np.ones(leaf.shape, leaf.dtype) for leaf in spec.leaves}
    try:
        spec.read_mask(subtree(example, spec.mask_key))
    except BadValueError as error:
        raise ConfigError(f"env.mask: in {env_id}, {error}. {WAY_OUT}") from None


def _leaves(env_id: str, space: spaces.Space, path: Path) -> Iterator[Leaf]:
    """Yields a `Leaf` for each array of an observation space. Text and empty ones are skipped."""
    name = Leaf(path, (), "").name
    require_space(env_id, f"the space of {name}", space)
    if isinstance(space, spaces.Dict):
        for key, inner in space.spaces.items():
            yield from _leaves(env_id, inner, (*path, plain_key(env_id, name, key)))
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
