"""From Gymnasium's action spaces to an `ActionSpace`, and back."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from ..core.action_space import ActionLeaf, ActionSpace
from ..core.errors import ConfigError
from ..core.trees import Tree
from .contract import plain_key, require_space

MAX_DIMENSIONS = 16_384
MAX_CHOICES = 2**20  # of all dimensions together
MAX_LISTED_INTEGERS = 64  # in a dimension of a `Box`. More are taken as a range, and rounded
_UNBOUNDED = 1e15  # many environments write the largest float where they mean no bound
_WRAPPER = "a gymnasium.ActionWrapper in env.wrappers"


def describe_actions(env_id: str, space: Any, scaled: bool = True) -> ActionSpace:
    """Raises ConfigError for a space that no agent can act in.

    Unless it is `scaled`, a `Box` needs no bounds, and its values are handed on as they are.
    """
    require_space(env_id, "the action space", space)
    if isinstance(space, spaces.Discrete):
        return ActionSpace.discrete(int(space.n), int(space.start))
    described = ActionSpace(tuple(_leaves(env_id, space, ActionLeaf((), "Box", (), ""), scaled)))
    if described.dimensions > MAX_DIMENSIONS:
        raise ConfigError(
            f"env.id: the actions of {env_id} have {described.dimensions:,} dimensions, and the "
            f"limit is {MAX_DIMENSIONS:,}"
        )
    if (choices := sum(sum(leaf.sizes) for leaf in described.leaves)) > MAX_CHOICES:
        raise ConfigError(
            f"env.id: the actions of {env_id} have {choices:,} choices in all, and the limit is "
            f"{MAX_CHOICES:,}. Give a wide range as a Box."
        )
    return described


def maskable_actions(space: Any) -> ActionSpace | None:
    """The space, if it has any categories that a mask could forbid."""
    try:
        described = describe_actions("", space, scaled=False)
    except ConfigError:
        return None
    return described if described.flags else None


def gymnasium_space(space: ActionSpace) -> spaces.Space:
    """The space that was described."""
    return _nested(space.build_for_env(_leaf_space))


def _leaves(env_id: str, space: Any, place: ActionLeaf, scaled: bool) -> Iterator[ActionLeaf]:
    require_space(env_id, f"the space of {place.name}", space)
    about = f"env.id: {place.name} of {env_id}"
    named = isinstance(space, spaces.Dict)
    tree = named or isinstance(space, spaces.Tuple)
    if (tree and not space.spaces) or 0 in (space.shape or ()):
        raise ConfigError(f"{about} is empty: {space}. Leave it out, or do that in {_WRAPPER}.")
    if tree:
        for key, inner in space.spaces.items() if named else enumerate(space.spaces):
            path = (*place.path, plain_key(env_id, place.name, key))
            within = dataclasses.replace(place, path=path, in_dict=(*place.in_dict, named))
            yield from _leaves(env_id, inner, within, scaled)
        return
    fields = _fields(about, space, scaled)
    shape = tuple(int(side) for side in space.shape or ())
    flat = {name: tuple(np.broadcast_to(one, shape).ravel().tolist()) for name, one in fields[1]}
    dtype = np.dtype(space.dtype).name
    yield dataclasses.replace(place, kind=fields[0], shape=shape, dtype=dtype, **flat)


def _fields(about: str, space: Any, scaled: bool) -> tuple[Any, list[tuple[str, Any]]]:
    """The kind of an array's space, and the starts and sizes or the bounds of its elements."""
    if isinstance(space, spaces.Discrete):
        return "Discrete", [("starts", space.start), ("sizes", space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return "MultiDiscrete", [("starts", space.start), ("sizes", space.nvec)]
    if isinstance(space, spaces.MultiBinary):
        return "MultiBinary", [("starts", 0), ("sizes", 2)]
    if not isinstance(space, spaces.Box):
        raise ConfigError(
            f"{about} is a {type(space).__name__} space. Actions can be Discrete, MultiDiscrete, "
            "MultiBinary and Box, alone or in a Tuple or Dict. So give it one of those forms in "
            f"{_WRAPPER}."
        )
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    bounded = space.is_bounded() and max(abs(low).max(), abs(high).max()) < _UNBOUNDED
    if bounded and space.dtype.kind != "f" and (high - low).max() < MAX_LISTED_INTEGERS:
        return "Box", [("starts", low.astype(int)), ("sizes", (high - low + 1).astype(int))]
    if scaled and not bounded:
        raise ConfigError(
            f"{about} is unbounded: {space}. An agent must know the range to explore, so give the "
            f"Box finite bounds, or set a bounded action_space in {_WRAPPER}."
        )
    return "Box", [("low", low), ("high", high)] * scaled


def _leaf_space(leaf: ActionLeaf) -> spaces.Space:
    dtype: Any = np.dtype(leaf.dtype)
    sizes = np.reshape(leaf.sizes, leaf.shape) if leaf.sizes else None
    if sizes is None:
        low, high = (one.astype(dtype) for one in leaf.bounds)
        return spaces.Box(low, high, leaf.shape, dtype)
    if leaf.kind == "Discrete":
        return spaces.Discrete(leaf.sizes[0], start=leaf.starts[0])
    if leaf.kind == "MultiDiscrete":
        return spaces.MultiDiscrete(sizes, dtype, start=leaf.start)
    if leaf.kind == "MultiBinary":
        return spaces.MultiBinary(leaf.shape[0] if len(leaf.shape) == 1 else leaf.shape)
    low, high = (np.asarray(one, dtype) for one in (leaf.start, leaf.start + sizes - 1))
    return spaces.Box(low, high, leaf.shape, dtype)


def _nested(tree: Tree) -> spaces.Space:
    if isinstance(tree, dict):
        return spaces.Dict([(key, _nested(one)) for key, one in tree.items()])
    return spaces.Tuple(map(_nested, tree)) if isinstance(tree, tuple) else tree
