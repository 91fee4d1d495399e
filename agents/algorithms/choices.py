"""An action space as Q-learning sees it: a finite list of choices, with one Q-value for each.

`Box` dimensions are cut into bins. A small space has a choice for each joint action. A large one
has a branch for each dimension, and an action's value is the mean of its choices' values, as in
DecQN (Seyde et al. 2023) and BDQ (Tavakoli et al. 2018). All methods take arrays or tensors.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...configs.agent import AgentConfig
from ...core.action_space import ActionLeaf, ActionSpace
from ...core.trees import Tree
from ..actions import Array, at_action, concatenate, join_action, split_action

_MAX_BASIS = 1024  # choices of all dimensions, up to which a product with their patterns is cheap
_FINE_BINS = range(11, 42, 2)  # odd, so that the middle of a range is among them


class Choices:
    """A `Discrete` space, whose actions are its choices."""

    def __init__(self, space: ActionSpace) -> None:
        self.space = space
        self.count = space.flags
        """The number of Q-values."""
        self.interacts = False
        """Whether a Q-value is that of several dimensions' choices together."""

    def split(self, q: Array, mask: Array | None) -> tuple[Array, Array | None]:
        """`[..., count]` Q-values and the environment's mask, with a last axis to choose along."""
        return q, mask

    def join(self, values: Array) -> Array:
        """The `[..., count]` form of values that are laid out as `split` gives them."""
        return values

    def indices(self, action: Tree) -> Array:
        """An action's places along that axis."""
        return action

    def action(self, indices: Array) -> Tree:
        return indices

    def combine(self, values: Array) -> Array:
        """The `[...]` value of whole actions, from those of their choices."""
        return values

    def spread(self, values: Array) -> Array:
        """Values of the choices that were made, laid out to broadcast against `[..., count]`."""
        return values[..., None]

    def value_of(self, q: Array, action: Tree) -> Array:
        """The `[...]` values of these actions, from `[..., count]` Q-values."""
        return self.combine(at_action(self.split(q, None)[0], self.indices(action)))

    def state_value(self, rule: Callable[..., Array], q: Array, other: Array, mask: Array) -> Array:
        """The `[...]` values that a rule such as `double_q_value` gives to two sets of Q-values."""
        q, mask = self.split(q, mask)
        return self.combine(rule(q, self.split(other, None)[0], mask))

    def basis(self) -> np.ndarray | None:
        """`[term, count]` patterns by which similar choices share what they learn, if any do."""
        return None


class _Dimensions(Choices):
    """What the joint and the branching form share: each dimension's choices, in order."""

    def __init__(self, space: ActionSpace, bins: int) -> None:
        super().__init__(space)
        self.bins, self._tensors = bins, {}
        self._levels = np.linspace(-1, 1, bins, dtype=np.float32)
        self.sizes = dimension_sizes(space, bins)
        self._binned = np.array(
            [not one.sizes for one in space.leaves for _ in range(one.dimensions)]
        )
        # Where each dimension's flags begin in a mask, if it has any.
        self._offsets = np.zeros(len(self.sizes), np.int64)
        self._offsets[~self._binned] = space.offsets

    def indices(self, action: Tree) -> Array:
        """`[..., dimension]` choices. A continuous value takes its nearest bin."""

        def digits(leaf: ActionLeaf) -> Array:
            values = leaf.of(action)
            if leaf.sizes:
                return values
            nearest = ((values + 1) * ((self.bins - 1) / 2)).round()
            return nearest.astype(np.int64) if isinstance(values, np.ndarray) else nearest.long()

        return join_action(self.space, self.space.build(digits))

    def action(self, indices: Array) -> Tree:
        parts, levels = split_action(self.space, indices), self._table("_levels", indices)
        return self.space.build(lambda one: one.of(parts) if one.sizes else levels[one.of(parts)])

    def _flags(self, mask: Array) -> Array:
        """The mask with a last flag for all bins: whether the player is in the game."""
        return concatenate([mask[..., : self.space.flags], mask.any(-1)[..., None]])

    def _flag_places(self, digits: np.ndarray) -> np.ndarray:
        """Where `_flags` has each of `[..., dimension]` choices."""
        return np.where(self._binned, self.space.flags, self._offsets + digits)

    def _patterns(self, dimension: int) -> np.ndarray:
        """`[term, choice]` for one dimension. Bins get polynomials, the rougher the fainter."""
        size = self.sizes[dimension]
        if not self._binned[dimension]:
            return np.eye(size)
        powers = np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, size), size - 1)
        orthogonal = np.linalg.qr(powers)[0].T[1:]
        orthogonal *= np.sign(orthogonal[:, -1:])  # which LAPACK leaves open
        return orthogonal * math.sqrt(size) / np.arange(1, size)[:, None]

    def _table(self, name: str, like: Array) -> Any:
        """One of its arrays, as a tensor on the same device if `like` is one."""
        if isinstance(like, np.ndarray):
            return getattr(self, name)
        if (key := (name, like.device)) not in self._tensors:
            import torch  # which an actor with remote inference never needs

            with torch.inference_mode(False):
                self._tensors[key] = torch.tensor(getattr(self, name), device=like.device)
        return self._tensors[key]


class JointChoices(_Dimensions):
    """One Q-value for each combination of the dimensions' choices, the last changing fastest."""

    def __init__(self, space: ActionSpace, bins: int) -> None:
        super().__init__(space, bins)
        self.count = math.prod(self.sizes)
        self.interacts = len(self.sizes) > 1
        self._strides = self.count // np.cumprod(self.sizes)
        self._all_digits = np.arange(self.count)[:, None] // self._strides % self.sizes
        self._places = self._flag_places(self._all_digits)

    def split(self, q: Array, mask: Array | None) -> tuple[Array, Array | None]:
        if mask is None:
            return q, None
        return q, self._flags(mask)[..., self._table("_places", mask)].all(-1)

    def indices(self, action: Tree) -> Array:
        digits = super().indices(action)
        return (digits * self._table("_strides", digits)).sum(-1)

    def action(self, indices: Array) -> Tree:
        return super().action(self._table("_all_digits", indices)[indices])

    def basis(self) -> np.ndarray | None:
        if sum(self.sizes) > _MAX_BASIS or not (self.interacts or self._binned.any()):
            return None
        terms = [self._patterns(i)[:, digits] for i, digits in enumerate(self._all_digits.T)]
        return np.concatenate(terms)


class BranchingChoices(_Dimensions):
    """One Q-value for each choice of each dimension, in a row. `split` gives a branch to each."""

    def __init__(self, space: ActionSpace, bins: int) -> None:
        super().__init__(space, bins)
        self.count, sizes = sum(self.sizes), np.array(self.sizes)
        digits = np.arange(sizes.max())[:, None]
        self._real = (digits < sizes).T  # [branch, choice]: False where a short branch is padded
        digits = np.minimum(digits, sizes - 1)
        self._outputs = (sizes.cumsum() - sizes + digits).T
        self._places = self._flag_places(digits).T
        self._even, self._kept = bool(self._real.all()), np.flatnonzero(self._real)
        self._branches = np.repeat(np.arange(len(sizes)), sizes)

    def split(self, q: Array, mask: Array | None) -> tuple[Array, Array | None]:
        legal = None if mask is None else self._flags(mask)[..., self._table("_places", mask)]
        if self._even:
            return q.reshape(*q.shape[:-1], *self._real.shape), legal
        q, real = q[..., self._table("_outputs", q)], self._table("_real", q)
        if legal is not None:
            return q, legal & real
        return q, np.broadcast_to(real, q.shape) if isinstance(q, np.ndarray) else real.expand_as(q)

    def join(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-2], -1)[..., self._table("_kept", values)]

    def combine(self, values: Array) -> Array:
        return values.mean(-1)

    def spread(self, values: Array) -> Array:
        return values[..., self._table("_branches", values)]

    def basis(self) -> np.ndarray | None:
        if self.count > _MAX_BASIS or not self._binned.any():
            return None
        places = np.split(np.eye(self.count), np.cumsum(self.sizes)[:-1])  # each [choice, count]
        return np.concatenate([self._patterns(i) @ own for i, own in enumerate(places)])


def dimension_sizes(space: ActionSpace, bins: int) -> list[int]:
    return [size for leaf in space.leaves for size in leaf.sizes or [bins] * leaf.dimensions]


def finest_bins(space: ActionSpace, config: AgentConfig) -> int | None:
    """The most bins with which continuous actions keep the exact form, of the user's or else
    of those that are fine enough. None if there are no such actions, or no such bins."""
    if all(leaf.sizes for leaf in space.leaves):
        return None
    tried = [config.bins] if "bins" in config.model_fields_set else _FINE_BINS
    return max((one for one in tried if _is_exact(space, one, config)), default=None)


def _is_exact(space: ActionSpace, bins: int, config: AgentConfig) -> bool:
    sizes = dimension_sizes(space, bins)
    return len(sizes) == 1 or math.prod(sizes) <= config.joint_limit


def make_choices(space: ActionSpace, config: AgentConfig) -> Choices:
    """The exact form where `agent.joint_limit` allows it, and else the branching one."""
    if space.is_discrete:
        return Choices(space)
    exact = _is_exact(space, config.bins, config)
    return (JointChoices if exact else BranchingChoices)(space, config.bins)
