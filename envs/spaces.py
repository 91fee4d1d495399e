"""From Gymnasium's spaces to an `EnvSpec`, and back."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from ..configs.sets import SetConfig
from ..core.action_space import ActionLeaf, ActionSpace
from ..core.errors import BadValueError, ConfigError
from ..core.leaves import MASK, Leaf
from ..core.spec import WAY_OUT, EnvSpec
from ..core.trees import Path, Tree, place_name, subtree
from .contract import OLD_GYM, breach
from .masks import AUTO, FLAGS, FORMER, LATER, MASK_NAMES, NAMES
from .sets import sequence_leaves, with_sets

MAX_DIMENSIONS = 16_384
MAX_CHOICES = 2**20  # of all dimensions together
MAX_LISTED_INTEGERS = 64  # in a dimension of a `Box`. More are taken as a range, and rounded
ARRAY_SPACES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_UNBOUNDED = 1e15  # many environments write the largest float where they mean no bound
_WRAPPER = "a gymnasium.ActionWrapper in env.wrappers"
_ENCODE = "encode it as a Box or Discrete in a wrapper (env.wrappers)"
_log = logging.getLogger(__name__)


def parts_of(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A space and every space within its `Dict`s and `Tuple`s, each with its path."""
    yield path, space
    if _is_tree(space):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from parts_of(inner, (*path, key))


def arrays_of(space: Any) -> dict[Path, Any]:
    """The innermost spaces by path, without those of text."""
    return {path: one for path, one in parts_of(space) if not (_is_tree(one) or _is_text(one))}


def build(space: Any, leaf: Callable[[Path, Any], Any], path: Path = ()) -> Tree:
    """Dicts and tuples in the form of a space, of each `leaf(path, space)` that is not None."""
    if isinstance(space, spaces.Dict):
        parts = {key: build(one, leaf, (*path, key)) for key, one in space.items()}
        return {key: part for key, part in parts.items() if part is not None}
    if isinstance(space, spaces.Tuple):
        parts = (build(one, leaf, (*path, index)) for index, one in enumerate(space))
        return tuple(part for part in parts if part is not None)
    return leaf(path, space)


def as_space(tree: Tree) -> spaces.Space:
    """The space for dicts and tuples of spaces."""
    if isinstance(tree, dict):
        return spaces.Dict([(key, as_space(one)) for key, one in tree.items()])
    return spaces.Tuple(map(as_space, tree)) if isinstance(tree, tuple) else tree


def describe_spaces(
    env_id: str,
    observations: Any,
    actions: Any,
    mask: str | None = AUTO,
    scaled: bool = True,
    sets: Mapping[str, SetConfig] | None = None,
) -> EnvSpec:
    """The `EnvSpec` for an observation and an action space, or a ConfigError if unsupported.

    `mask` is the value of `env.mask`. Only a `MaskReader` finds one outside the observation.
    `scaled` is as in `describe_actions`, and `sets` is `env.sets`.
    """
    action_space = describe_actions(env_id, actions, scaled)
    if not (leaves := _observation_leaves(env_id, observations)):
        raise ConfigError(
            f"env.id: {env_id} has no numeric observation: {observations}. To learn from it, "
            f"{_ENCODE}."
        )
    spec = with_mask(EnvSpec.of(tuple(leaves), action_space), observations, mask)
    if spec.mask_source == "observation":
        example = {leaf.path: np.ones(leaf.shape, leaf.dtype) for leaf in spec.leaves}
        try:
            if not spec.action_tree and np.shape(example.get(spec.mask_key, 0)) != (spec.actions,):
                raise BadValueError(f"{spec.mask_name} should have the shape ({spec.actions},)")
            spec.read_mask(subtree(example, spec.mask_key))
        except BadValueError as error:
            raise ConfigError(f"env.mask: in {env_id}, {error}. {WAY_OUT}") from None
    return with_sets(spec, sets or {})


def describe_actions(env_id: str, space: Any, scaled: bool = True) -> ActionSpace:
    """The `ActionSpace` for a space, or a ConfigError if no agent can act in it.

    Unless it is `scaled`, a `Box` needs no bounds, and its values are handed on as they are.
    """
    if isinstance(space, spaces.Discrete):
        return ActionSpace.discrete(int(space.n), int(space.start))
    parts, leaves = dict(_checked_parts(env_id, "action", space)), []
    for path, one in parts.items():
        about = f"env.id: {place_name('action', path)} of {env_id}"
        if not one.spaces if _is_tree(one) else 0 in (one.shape or ()):
            raise ConfigError(f"{about} is empty: {one}. Leave it out, or do that in {_WRAPPER}.")
        if not _is_tree(one):
            in_dict = (isinstance(parts[path[:depth]], spaces.Dict) for depth in range(len(path)))
            leaves.append(_action_leaf(about, one, scaled, path, tuple(in_dict)))
    described = ActionSpace(tuple(leaves))
    if described.dimensions > MAX_DIMENSIONS:
        raise ConfigError(
            f"env.id: the actions of {env_id} have {described.dimensions:,} dimensions, and the "
            f"limit is {MAX_DIMENSIONS:,}"
        )
    if (choices := sum(sum(leaf.sizes) for leaf in leaves)) > MAX_CHOICES:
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
    """The space that `describe_actions` described."""
    return as_space(space.build_for_env(_leaf_space))


def with_mask(spec: EnvSpec, observations: spaces.Space, choice: str | None) -> EnvSpec:
    """The spec with what the observation space and the `choice` of `env.mask` say of its mask."""
    if not spec.action_space.flags:
        if choice not in (None, AUTO, FORMER):
            raise ConfigError("env.mask: continuous actions have no mask, so leave this key out")
        return spec
    spec = dataclasses.replace(spec, detects_masks=choice in (AUTO, LATER))
    if path := observation_mask(observations, spec.action_space, choice):
        return dataclasses.replace(spec, mask_source="observation", mask_key=path)
    if choice in (None, AUTO, FORMER):
        return spec
    source, _, key = choice.removesuffix(FLAGS).partition(".")
    if source == "observation":
        raise ConfigError(f"env.mask: there is no {choice} in {observations}")
    place = {"mask_source": "method" if source == "env" else "info", "mask_key": (key or MASK,)}
    return dataclasses.replace(spec, **place, mask_is_flags=choice.endswith(FLAGS))


def observation_mask(space: Any, actions: ActionSpace | None, choice: str | None) -> Path | None:
    """The path of the mask for these `actions` in an observation space, if there is one."""
    if actions is None:
        return None
    # Where an action has several dimensions, its mask may be a Tuple or a Dict.
    parts = arrays_of(space) if actions.is_discrete else dict(parts_of(space))
    if choice not in (AUTO, LATER):
        wanted = f"observation.{MASK}" if choice == FORMER else choice
        return next((p for p in parts if ".".join(map(str, ("observation", *p))) == wanted), None)
    # Beside `obs`, `mask` is Tianshou's form. Elsewhere the word can mean anything.
    beside_obs = ("mask",) * any(path[:1] == ("obs",) for path in parts)
    for name in (*NAMES, *beside_obs):
        for path in sorted(parts, key=len):
            if path[-1:] == (name,) and (name in MASK_NAMES or _holds(parts[path], actions.flags)):
                return path
    return None


def _is_tree(space: Any) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def _is_text(space: Any) -> bool:
    return np.dtype(getattr(space, "dtype", None)).kind == "U"


def _holds(space: Any, flags: int) -> bool:
    """Whether a space is a row of just so many flags."""
    binary = isinstance(space, spaces.Box) and (space.low == 0).all() and (space.high == 1).all()
    return bool(binary or isinstance(space, spaces.MultiBinary)) and space.shape == (flags,)


def _checked_parts(env_id: str, root: str, space: Any) -> Iterator[tuple[Path, Any]]:
    """`parts_of`, which must all be Gymnasium's. An enum's or NumPy's key becomes its value."""
    for path, one in parts_of(space):
        if path and not isinstance(path[-1], str | int | np.integer):
            raise ConfigError(
                f"env.id: {place_name(root, path[:-1])} of {env_id} has the key {path[-1]!r}. Keys "
                "should be text or whole numbers, so rename it, or do that in a wrapper "
                "(env.wrappers)."
            )
        if not isinstance(one, spaces.Space):
            kind = f"{type(one).__module__}.{type(one).__name__}".removeprefix("builtins.")
            cause = f"the {place_name(root, path)} space is a {kind}, and no space of Gymnasium"
            fix = OLD_GYM if kind.startswith("gym.") else "Set it to one of gymnasium.spaces."
            raise breach(env_id, cause, fix)
        yield tuple("".join(key) if isinstance(key, str) else int(key) for key in path), one


def _observation_leaves(env_id: str, space: Any, within: Path | None = None) -> list[Leaf]:
    """The leaves of an observation, or of one item `within` the `Sequence` at this path."""
    leaves: list[Leaf] = []
    for path, one in _checked_parts(env_id, "observation", space):
        if isinstance(one, spaces.Sequence) and within is None:
            item = _observation_leaves(env_id, one.feature_space, path)
            leaves += sequence_leaves(path, one.stack, item) if item else []
        elif not _is_tree(one):
            leaves += filter(None, [_observation_leaf(env_id, (within or ()) + path, one)])
    return leaves


def _observation_leaf(env_id: str, path: Path, space: Any) -> Leaf | None:
    """The `Leaf` for one array of an observation. None for text and for an empty array."""
    name, dtype = place_name("observation", path), np.dtype(space.dtype).name
    if _is_text(space):
        fix = {"fix": f"If the task depends on it, {_ENCODE}."}
        _log.info("%s of %s is text, and the network does not see it", name, env_id, extra=fix)
        return None
    if not isinstance(space, ARRAY_SPACES):
        in_dict = path and isinstance(path[0], str)
        raise ConfigError(
            f"env.id: {name} of {env_id} is a {type(space).__name__} space. Observations can be "
            "Box, Discrete, MultiDiscrete and MultiBinary, alone, in a Tuple or Dict, or in one "
            "Sequence. "
            + (f"List the fields other than {path[0]} in env.fields, or " if in_dict else "So ")
            + f"{_ENCODE}."
        )
    shape = tuple(map(int, space.shape or ()))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return Leaf(path, shape, dtype, _each(space.start, shape), _each(sizes, shape))
    if 0 in shape:
        _log.info("%s of %s is empty, and is left out", name, env_id)
    return None if 0 in shape else Leaf(path, shape, dtype)


def _action_leaf(
    about: str, space: Any, scaled: bool, path: Path, in_dict: tuple[bool, ...]
) -> ActionLeaf:
    """One array of an action, with the starts and sizes or else the bounds of its elements."""
    if isinstance(space, spaces.Discrete):
        kind, values = "Discrete", {"starts": space.start, "sizes": space.n}
    elif isinstance(space, spaces.MultiDiscrete):
        kind, values = "MultiDiscrete", {"starts": space.start, "sizes": space.nvec}
    elif isinstance(space, spaces.MultiBinary):
        kind, values = "MultiBinary", {"starts": 0, "sizes": 2}
    elif isinstance(space, spaces.Box):
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        kind, values = "Box", {"low": low, "high": high} if scaled else {}
        bounded = space.is_bounded() and max(abs(low).max(), abs(high).max()) < _UNBOUNDED
        if bounded and space.dtype.kind != "f" and (high - low).max() < MAX_LISTED_INTEGERS:
            values = {"starts": low.astype(int), "sizes": (high - low + 1).astype(int)}
        elif scaled and not bounded:
            raise ConfigError(
                f"{about} is unbounded: {space}. An agent must know the range to explore, so give "
                f"the Box finite bounds, or set a bounded action_space in {_WRAPPER}."
            )
    else:
        raise ConfigError(
            f"{about} is a {type(space).__name__} space. Actions can be Discrete, MultiDiscrete, "
            "MultiBinary and Box, alone or in a Tuple or Dict. So give it one of those forms in "
            f"{_WRAPPER}."
        )
    shape = tuple(map(int, space.shape or ()))
    each = {name: _each(one, shape) for name, one in values.items()}
    return ActionLeaf(path, kind, shape, np.dtype(space.dtype).name, in_dict=in_dict, **each)


def _each(values: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """One plain number for each element of an array of this shape."""
    return tuple(np.broadcast_to(values, shape).ravel().tolist())


def _leaf_space(leaf: ActionLeaf) -> spaces.Space:
    dtype: Any = np.dtype(leaf.dtype)
    if leaf.kind == "Discrete":
        return spaces.Discrete(leaf.sizes[0], start=leaf.starts[0])
    if leaf.kind == "MultiDiscrete":
        return spaces.MultiDiscrete(np.reshape(leaf.sizes, leaf.shape), dtype, start=leaf.start)
    if leaf.kind == "MultiBinary":
        return spaces.MultiBinary(leaf.shape[0] if len(leaf.shape) == 1 else leaf.shape)
    if leaf.sizes:
        low, high = leaf.start, leaf.start + np.reshape(leaf.sizes, leaf.shape) - 1
    else:
        low, high = leaf.bounds
    return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), leaf.shape, dtype)
