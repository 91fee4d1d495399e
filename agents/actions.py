"""Operations on discrete actions and their masks. Each takes NumPy arrays or torch tensors.

A mask is `[..., action]` booleans that are True for the legal actions, or None if all are legal.
"""

from typing import Any

import numpy as np

Array = Any  # a NumPy array or a torch tensor; naming the second would import torch

_ILLEGAL_LOGIT = -1e9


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


def random_actions(
    mask: np.ndarray | None, shape: tuple[int, ...], rng: np.random.Generator
) -> Any:
    """Uniform draws among the legal actions. `shape` is `[..., action]`, as a mask's."""
    return greedy(rng.random(shape), mask)


def _where_legal(values: Array, mask: Array | None, otherwise: float) -> Array:
    if mask is None:
        return values
    if isinstance(values, np.ndarray):
        return np.where(mask, values, otherwise)
    return values.where(mask, otherwise)
