"""The arrays of an observation, how each is read and checked, and the sets that they form."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from .errors import BadValueError
from .trees import Path, part_at, place_name

MASK = "action_mask"
FLOAT32_MAX = float(np.finfo(np.float32).max)
IMAGE_MIN_SIDE = 5
MaskSource = Literal["observation", "info", "method"]


def check_finite(name: str, values: np.ndarray) -> None:
    """Refuses NaN, and values beyond float32, in which networks compute."""
    narrow = np.asarray(values).itemsize <= 4  # then this is the same, and far quicker
    fits = np.isfinite(values) if narrow else np.abs(values) <= np.float64(FLOAT32_MAX)
    if not fits.all():
        bad = np.asarray(values)[~fits].flat[0]
        raise BadValueError(f"{name} is {'NaN' if np.isnan(bad) else bad}, not a finite float32")


@dataclass(frozen=True)
class Timestamp:
    """Where a leaf holds the time since 1970."""

    index: int  # among its elements, in C order
    per_second: int  # 1 for seconds, and 1000 for milliseconds


@dataclass(frozen=True)
class InSequence:
    """Where a leaf's values are in a `Sequence`, from which it is read as a padded table."""

    path: Path  # of the `Sequence`
    inner: Path  # within an item
    stacked: bool
    counts: bool = False  # so that the leaf has only a flag for each row that holds an item
    beside: tuple[Path, ...] = ()  # for flags, the item's other arrays

    def items(self, held: Any) -> Any:
        """The values in one `Sequence`, with an entry for each item."""
        if not self.stacked:
            return [part_at(item, self.inner) for item in held]
        values = part_at(held, self.inner)
        for other in self.beside:
            if (count := len(part_at(held, other))) != len(values):
                raise BadValueError(f"its arrays have {len(values)} and {count} items")
        return values


@dataclass(frozen=True)
class Leaf:
    """One array of an observation. Categorical leaves have a start and a size for each element."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    dtype: str
    starts: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    stack: int = 1  # frames that the network sees at once
    timestamp: Timestamp | None = field(default=None, compare=False)
    in_set: bool = False  # with a row for each item. Its starts and sizes are then those of a row.
    sequence: InSequence | None = field(default=None, compare=False)

    @cached_property
    def item(self) -> "Leaf":
        """One row of a set's table."""
        return replace(self, shape=self.shape[1:], in_set=False, sequence=None)

    @property
    def seen_shape(self) -> tuple[int, ...]:
        """The shape in which the network gets it. A stack has its oldest frame first."""
        return self.shape if self.stack == 1 else (self.stack, *self.shape)

    @cached_property
    def height_axis(self) -> int | None:
        """Where an image's height is, with its width next. None if the leaf is no image."""
        shape = self.shape
        if self.sizes or self.in_set:
            return None
        if len(shape) == 2 and self.dtype in ("uint8", "bool"):
            axis = 0
        elif len(shape) in (3, 4):
            # The squarest pair of neighbours, and the larger of two equally square ones.
            pairs = [(shape[axis], shape[axis + 1]) for axis in range(len(shape) - 1)]
            axis = pairs.index(
                max(pairs, key=lambda p: (min(p) >= IMAGE_MIN_SIDE, min(p) / max(p), min(p)))
            )
        else:
            return None
        return axis if min(shape[axis : axis + 2]) >= IMAGE_MIN_SIDE else None

    @property
    def shorter_side(self) -> int:
        """Of an image."""
        return min(self.shape[self.height_axis :][:2])

    @cached_property
    def name(self) -> str:
        return place_name("observation", self.path)

    @cached_property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(self.dtype)

    @cached_property
    def blank(self) -> np.ndarray:
        """A valid value for where there is none: zeros, or each category's first."""
        if not self.starts:
            return np.zeros((), self.dtype)
        return np.reshape(self.starts, self.shape[self.in_set :])

    def example(self, count: int) -> np.ndarray:
        """`[count, *seen_shape]` blank values."""
        return np.full((count, *self.seen_shape), self.blank, self.dtype)

    def read(self, observation: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """This leaf of an observation, in its declared shape and dtype. May share its memory."""
        if self.sequence:
            return self._read_sequence(self.sequence, observation, batch)
        plain = type(observation) is np.ndarray and not (batch or self.path)
        if plain and observation.shape == self.shape and observation.dtype is self.numpy_dtype:
            return observation  # the usual case, once for every step
        try:
            for key in self.path:
                observation = observation[key]
            value = np.asarray(observation)
        except (LookupError, TypeError, ValueError) as error:
            raise BadValueError(f"{self.name} is missing or is no array: {error!r}") from None
        return self._fit(value, batch + self.shape)

    def _fit(self, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if value.shape != shape:
            if value.squeeze().shape != tuple(side for side in shape if side != 1):
                raise BadValueError(f"{self.name} has shape {value.shape}; its space says {shape}")
            value = value.reshape(shape)
        return value if value.dtype == self.numpy_dtype else self._cast(value)

    def _read_sequence(
        self, place: InSequence, observation: Any, batch: tuple[int, ...]
    ) -> np.ndarray:
        """A vector environment has a tuple in place of the `Sequence`, with one for each copy."""
        name = place_name("observation", place.path)
        table = np.zeros(batch + self.shape, self.dtype)
        try:
            held = part_at(observation, place.path)
            each = [np.asarray(place.items(one)) for one in (held if batch else [held])]
            tables = list(zip(table if batch else [table], each, map(len, each), strict=True))
        except (LookupError, TypeError, ValueError) as error:
            raise BadValueError(f"{name} is not the Sequence of its space: {error!r}") from None
        if self.starts:
            table[...] = self.blank
        for rows, values, count in tables:
            if count > len(rows):
                raise BadValueError(
                    f"{name} has {count:,} items, and there is room for {len(rows):,}. Raise its "
                    "max_items in env.sets, or if it is picked from, the number of actions."
                )
            if count:
                rows[:count] = True if place.counts else self._fit(values, rows[:count].shape)
        return table

    def read_stack(self, observation: Any, batch: tuple[int, ...]) -> np.ndarray | None:
        """The leaf's frames, if the observation comes with them stacked already."""
        try:
            stack = self.read(observation, (*batch, self.stack)) if self.stack > 1 else None
        except BadValueError:
            return None
        if stack is not None:
            self.check(stack)
        return stack

    def _cast(self, value: np.ndarray) -> np.ndarray:
        if value.dtype.kind not in "biuf":
            raise BadValueError(f"{self.name} holds {value.dtype} values, not numbers")
        check_finite(self.name, value)
        with np.errstate(invalid="ignore", over="ignore"):
            cast = value.astype(self.numpy_dtype)
        if cast.dtype.kind != "f" and (cast != value).any():
            raise BadValueError(f"{self.name} holds values that do not fit its dtype, {self.dtype}")
        return cast

    def check(self, values: np.ndarray) -> None:
        """Checks `[..., *shape]` values for what would poison or crash a network."""
        if self.sizes:
            outside = (values < self.blank) | (values >= self._ends)
            if outside.any():
                raise BadValueError(f"{self.name} is {values[outside].flat[0]}, outside its space")
        elif values.dtype.kind == "f":
            check_finite(self.name, values)

    @cached_property
    def _ends(self) -> np.ndarray:
        return self.blank + np.reshape(self.sizes, self.blank.shape)


@dataclass(frozen=True)
class ItemSet:
    """Leaves whose rows are items, in no order and in a number that varies."""

    name: str  # as in `env.sets`
    paths: tuple[Path, ...]  # of its leaves
    flags: Path | None = None  # of a leaf that says which rows hold an item
    padding: float = 0.0  # without flags, a row of nothing but this value holds none
    pick: bool = False  # whether the first actions are its rows
    # Whether the environment's mask has forbidden the rows without an item. If it then allows one,
    # the defaults have misjudged that row.
    masked: bool = field(default=False, compare=False)

    @property
    def column(self) -> str:
        """The name of the flags that say which of the agent's rows hold an item."""
        return f"present[{self.name!r}]"
