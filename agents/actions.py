"""Operations on actions and their masks. Each takes NumPy arrays or torch tensors.

A mask is `[..., action]` booleans that are True for the legal actions, or None if all are legal.
"""

from typing import Any

import numpy as np

from ..core.action_space import ActionSpace
from ..core.trees import Tree, map_tree, nest

Array = Any  # a NumPy array or a torch tensor; naming the second would import torch

_ILLEGAL_LOGIT = -1e9
_TINY = 1e-30


def at_action(values: Array, action: Array) -> Array:
    """Picks from `[..., action, *rest]` values those of the `[...]` actions: `[..., *rest]`."""
    axis = action.ndim
    if values.shape[:axis] != action.shape:
        raise ValueError(
            f"at_action: values of shape {list(values.shape)} should begin with the actions' "
            f"shape, {list(action.shape)}"
        )
    index = action[(..., *[None] * (values.ndim - axis))]
    if isinstance(values, np.ndarray):
        return np.take_along_axis(values, index, axis).squeeze(axis)
    if values.ndim > axis + 1:
        index = index.expand(*action.shape, 1, *values.shape[axis + 1 :])
    return values.gather(axis, index).squeeze(axis)


def greedy(scores: Array, mask: Array | None) -> Array:
    """The legal action with the highest of `[..., action]` scores, or 0 where none is legal."""
    return _where_legal(scores, mask, -np.inf).argmax(-1)


def mask_logits(logits: Array, mask: Array | None) -> Array:
    """Logits whose softmax is 0 for illegal actions. They stay finite, so no NaN can follow."""
    return _where_legal(logits, mask, _ILLEGAL_LOGIT)


def join_action(space: ActionSpace, action: Tree) -> Array:
    """An action's arrays as one `[..., dimension]` vector, in the order of the space."""
    parts = []
    for leaf in space.leaves:
        values = leaf.of(action)
        parts.append(
            values.reshape(*values.shape[: values.ndim - len(leaf.shape)], leaf.dimensions)
        )
    return concatenate(parts)


def split_action(space: ActionSpace, vector: Array) -> Tree:
    """The action that `join_action` makes this `[..., dimension]` vector of."""
    arrays, end = {}, 0
    for leaf in space.leaves:
        start, end = end, end + leaf.dimensions
        arrays[leaf.path] = vector[..., start:end].reshape((*vector.shape[:-1], *leaf.shape))
    return nest(arrays)


def draw_action(space: ActionSpace, action: Tree, probabilities: Array, noise: Array) -> Tree:
    """The action with each categorical choice drawn from `[..., flag]` probabilities instead.

    `noise` has their shape, and is exponentially distributed.
    """
    scores = probabilities / (noise + _TINY)
    if space.is_discrete:
        return scores.argmax(-1)
    spans = zip(space.offsets.tolist(), space.sizes.tolist(), strict=True)
    picks = [scores[..., start : start + size].argmax(-1)[..., None] for start, size in spans]
    drawn = split_action(space.categorical, concatenate(picks))
    return space.build(lambda leaf: leaf.of(drawn if leaf.sizes else action))


def select_action(where: np.ndarray, chosen: Tree, otherwise: Tree) -> Tree:
    """For each of the `[...]` rows, the whole action from one NumPy tree or from the other."""

    def select(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.where(where[(..., *[None] * (one.ndim - where.ndim))], one, other)

    return map_tree(select, chosen, otherwise)


def concatenate(parts: list[Array]) -> Array:
    """Along the last axis."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts, -1)
    import torch

    return torch.cat(parts, -1)


def _where_legal(values: Array, mask: Array | None, otherwise: float) -> Array:
    if mask is None:
        return values
    if isinstance(values, np.ndarray):
        return np.where(mask, values, otherwise)
    return values.where(mask, otherwise)
