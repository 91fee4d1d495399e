"""An action space as plain data, and actions on their way between a run and its environment.

Inside a run, an action is a tree with one array for each array of the space. Categories are `int64`
indices from 0, and continuous values are `float32` from −1 to 1.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from .errors import BadValueError
from .trees import Tree, nest, part_at, place_name

_ROUNDING = 1e-4  # of a range's radius, by which an action may pass its bounds


@dataclass(frozen=True)
class ActionLeaf:
    """One array of an action. Each element has a start and a size, or else a low and a high.

    A `Box` with neither is handed on as it is, for policies that are not ours.
    """

    path: tuple[str | int, ...]
    kind: Literal["Discrete", "MultiDiscrete", "MultiBinary", "Box"]
    shape: tuple[int, ...]
    dtype: str  # the environment's
    starts: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    in_dict: tuple[bool, ...] = ()  # for each key of the path, since a `Dict` may have numbers

    @property
    def name(self) -> str:
        return place_name("action", self.path)

    @property
    def dimensions(self) -> int:
        return math.prod(self.shape)

    @property
    def run_dtype(self) -> str:
        """Its dtype inside a run."""
        return "int64" if self.sizes else "float32" if self.low else self.dtype

    @cached_property
    def start(self) -> np.ndarray:
        return np.reshape(self.starts, self.shape)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.reshape(self.low, self.shape), np.reshape(self.high, self.shape)

    @cached_property
    def middle_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.bounds
        return np.asarray((low + high) / 2), np.asarray((high - low) / 2)

    def of(self, action: Tree) -> Any:
        """This leaf of an action tree."""
        return part_at(action, self.path)

    def to_env(self, values: np.ndarray) -> np.ndarray:
        """A new array of `[..., *shape]` values that the environment's space contains."""
        if self.sizes:
            values = values + self.start
        elif self.low:
            middle, radius = self.middle_and_radius
            values = np.clip(middle + radius * values, *self.bounds)
            values = values if np.dtype(self.dtype).kind == "f" else np.rint(values)
        return np.array(values, self.dtype)

    def from_env(self, action: Tree, batch: tuple[int, ...], clip: bool = True) -> np.ndarray:
        """This leaf of a user's `[*batch, ...]` action. Categories may come out of their range.

        Continuous values beyond their bounds are clipped, or without `clip` are an error.
        """
        try:
            values = np.asarray(self.of(action))
        except (LookupError, TypeError, ValueError) as error:
            raise BadValueError(f"{self.name} is missing or is no array: {error!r}") from None
        kinds, word = ("iu", "integer") if self.sizes else ("iuf", "numeric")
        kinds += "b" * (self.kind == "MultiBinary" or self.dtype == "bool")
        if values.shape != batch + self.shape or values.dtype.kind not in kinds:
            wanted = f"{math.prod(batch)} {word} actions"
            wanted += f" of shape {self.shape}" * bool(self.shape)
            raise BadValueError(f"{self.name} is {values.dtype}{values.shape}, not {wanted}")
        if self.sizes:
            return values.astype(np.int64) - self.start
        if not np.isfinite(values).all():
            raise BadValueError(f"{self.name} is not finite")
        if self.low:
            middle, radius = self.middle_and_radius
            scaled = (values - middle) / np.where(radius, radius, 1)
            if not clip and (outside := abs(scaled) > 1 + _ROUNDING).any():
                low, high = (np.broadcast_to(one, values.shape)[outside][0] for one in self.bounds)
                raise BadValueError(
                    f"{self.name} is {values[outside][0]:g}, outside its space of {low:g} to "
                    f"{high:g}. Give it in those units, and clip it if it overshoots"
                )
            values = np.clip(scaled, -1, 1)
        return np.array(values, self.run_dtype)

    def none(self, batch: tuple[int, ...]) -> np.ndarray:
        """The previous action at an episode's start, as users give it."""
        if self.sizes:
            return np.full(batch + self.shape, self.start - 1)
        middle = self.middle_and_radius[0] if self.low else 0
        floats = self.dtype if np.dtype(self.dtype).kind == "f" else "float64"
        return np.full(batch + self.shape, middle, floats)


@dataclass(frozen=True)
class ActionSpace:
    """One player's actions. A mask has a flag for each choice of each categorical dimension.

    Masks may be longer than `flags`, and what follows those is not read here.
    """

    leaves: tuple[ActionLeaf, ...]

    @classmethod
    def discrete(cls, count: int, start: int = 0) -> Self:
        return cls((ActionLeaf((), "Discrete", (), "int64", (start,), (count,)),))

    @cached_property
    def is_discrete(self) -> bool:
        """Whether it is one `Discrete`, whose actions are plain indices."""
        return self.leaves[0].kind == "Discrete" and not self.leaves[0].path

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of choices in each categorical dimension."""
        return np.array([size for leaf in self.leaves for size in leaf.sizes], np.int64)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each categorical dimension's flags begin in a mask."""
        return self.sizes.cumsum() - self.sizes

    @cached_property
    def flags(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def dimensions(self) -> int:
        return sum(leaf.dimensions for leaf in self.leaves)

    @cached_property
    def categorical(self) -> "ActionSpace":
        """Its categorical arrays alone. There may be none."""
        return ActionSpace(tuple(leaf for leaf in self.leaves if leaf.sizes))

    @cached_property
    def continuous(self) -> "ActionSpace":
        """The others."""
        return ActionSpace(tuple(leaf for leaf in self.leaves if not leaf.sizes))

    def build(self, make: Callable[[ActionLeaf], Any]) -> Tree:
        """An action of a run, with `make(leaf)` for each array."""
        return nest({leaf.path: make(leaf) for leaf in self.leaves})

    def build_for_env(self, make: Callable[[ActionLeaf], Any]) -> Tree:
        """The same, in just the dicts and tuples that the environment's space has."""
        return _in_containers([(leaf, make(leaf)) for leaf in self.leaves], 0)

    def to_env(self, action: Tree) -> Tree:
        """A batch of actions, as a vector environment takes it."""
        return self.build_for_env(lambda leaf: leaf.to_env(leaf.of(action)))

    def each_for_env(self, action: Tree) -> list[Any]:
        """What `env.step` takes, for each row of a `[batch, ...]` action."""
        if self.is_discrete:
            return (action + self.leaves[0].starts[0]).tolist()
        columns = [_rows(leaf, leaf.to_env(leaf.of(action))) for leaf in self.leaves]
        if not self.leaves[0].path:
            return columns[0]
        rows = zip(*columns, strict=True)
        return [_in_containers(list(zip(self.leaves, row, strict=True)), 0) for row in rows]

    def from_env(self, action: Tree, batch: tuple[int, ...], clip: bool = True) -> Tree:
        return self.build(lambda leaf: leaf.from_env(action, batch, clip))

    def none(self, batch: tuple[int, ...]) -> Tree:
        """The previous action at an episode's start, as users give it: one less than the first
        category, and the middle of a range."""
        return self.build_for_env(lambda leaf: leaf.none(batch))

    def indices(self, action: Tree) -> np.ndarray:
        """`[..., dimension]`: the action's choice in each categorical dimension."""
        shape = self.leaves[0].of(action).shape
        leading = shape[: len(shape) - len(self.leaves[0].shape)]
        parts = [
            one.of(action).reshape(*leading, one.dimensions) for one in self.categorical.leaves
        ]
        return np.concatenate(parts, -1) if parts else np.zeros((*leading, 0), np.int64)

    def allows(self, action: Tree, mask: np.ndarray | None) -> np.ndarray:
        """`[...]`: whether each category of the action is in its range, and legal."""
        indices = self.indices(action)
        allowed = (indices >= 0) & (indices < self.sizes)
        if mask is not None:
            allowed &= np.take_along_axis(mask, self.offsets + indices * allowed, -1)
        return np.asarray(allowed.all(-1))

    def random(
        self, mask: np.ndarray | None, leading: tuple[int, ...], rng: np.random.Generator | None
    ) -> Tree:
        """Uniform draws among the legal actions. A dimension with none gets its first choice.

        Without `rng`, it is each dimension's first legal choice, and the middle of each range.
        """
        chosen = {}
        if self.flags:
            legal = np.ones((*leading, self.flags), bool) if mask is None else mask
            legal = legal[..., : self.flags]
            counts = np.add.reduceat(legal, self.offsets, -1, np.int64)
            ranks = counts.cumsum().reshape(counts.shape) - counts
            ranks += rng.integers(counts.clip(1)) if rng else 0
            places = np.append(np.flatnonzero(legal), 0)[ranks] % self.flags
            indices = np.where(counts, places - self.offsets, 0)
            ends = np.cumsum([leaf.dimensions for leaf in self.categorical.leaves])[:-1]
            chosen = dict(zip(self.categorical.leaves, np.split(indices, ends, -1), strict=True))

        def make(leaf: ActionLeaf) -> np.ndarray:
            shape = leading + leaf.shape
            if leaf.sizes:
                return chosen[leaf].reshape(shape).astype(leaf.run_dtype)
            return (rng.uniform(-1, 1, shape) if rng else np.zeros(shape)).astype(leaf.run_dtype)

        return self.build(make)


def _rows(leaf: ActionLeaf, values: np.ndarray) -> list[Any]:
    if leaf.kind == "Discrete":
        return values.tolist()
    return list(values) if leaf.shape else [np.array(one) for one in values]


def _in_containers(values: Sequence[tuple[ActionLeaf, Any]], depth: int) -> Tree:
    first, value = values[0]
    if depth == len(first.path):
        return value
    groups = itertools.groupby(values, lambda pair: pair[0].path[depth])
    parts = {key: _in_containers(list(group), depth + 1) for key, group in groups}
    return parts if first.in_dict[depth] else tuple(parts.values())
