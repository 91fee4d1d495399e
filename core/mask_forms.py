"""The forms that a mask of legal actions takes, each read as one row of flags.

Gymnasium's form is what `space.sample(mask=…)` takes. sb3-contrib's has all flags in a row already.
A third lists the legal choices themselves.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .action_space import ActionLeaf, ActionSpace
from .errors import BadValueError


def read_flags(name: str, mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    """An array with one flag for each choice, as booleans of this shape."""
    mask = as_numbers(name, mask)
    if mask.shape != shape:
        if mask.squeeze().shape != tuple(side for side in shape if side != 1):
            raise BadValueError(f"{name} has shape {mask.shape}, not {shape}: one flag per action")
        mask = mask.reshape(shape)
    if mask.dtype.kind == "f" and not (mask >= 0).all():  # such as one to add to logits
        raise BadValueError(f"{name} holds {mask.min()}, not 1 if legal and else 0")
    return mask.astype(bool)


def as_numbers(name: str, mask: Any) -> np.ndarray:
    try:
        mask = np.asarray(sorted(mask) if isinstance(mask, set) else mask)
    except ValueError:  # rows of several lengths
        mask = np.asarray(None)
    if mask.dtype.kind not in "biuf":
        raise BadValueError(f"{name} should hold one flag per action")
    return mask


def read_compound_mask(
    name: str, space: ActionSpace, mask: Any, batch: tuple[int, ...]
) -> np.ndarray:
    """`[*batch, flags]` booleans, with a legal choice in every dimension or in none.

    A dimension without one keeps its first choice, as in Gymnasium, unless no other can act either.
    """
    if not space.leaves[0].path:
        flags = _read_leaf(name, space.leaves[0], mask, batch)
    elif isinstance(mask, Mapping) or _has_parts(mask, batch):
        parts = [_read_part(name, leaf, mask, batch) for leaf in space.leaves if leaf.sizes]
        flags = np.concatenate(parts, -1)
    else:
        flags = _read_rows(name, mask, batch, space.sizes)
    has_choice = np.logical_or.reduceat(flags, space.offsets, -1)
    can_act = has_choice.any(-1, keepdims=True) | (space.dimensions > len(space.sizes))
    flags[..., space.offsets] |= ~has_choice & can_act
    return flags


def read_listed(name: str, space: ActionSpace, given: Any) -> np.ndarray | None:
    """The flags for a list of the legal choices in each dimension. None for any other form."""
    leaves = [leaf for leaf in space.leaves if leaf.sizes]
    try:
        parts = [row for leaf in leaves for row in _dimensions(leaf.of(given), len(leaf.shape))]
        rows = [as_numbers(name, row) for row in parts]
    except (LookupError, TypeError, BadValueError):
        return None
    choices = [
        range(start, start + size)
        for leaf in leaves
        for start, size in zip(leaf.starts, leaf.sizes, strict=True)
    ]
    if len(rows) != len(choices) or not all(map(_is_list, rows, choices)):
        return None
    flags = np.zeros(space.flags, bool)
    for row, own, offset in zip(rows, choices, space.offsets.tolist(), strict=True):
        if not all(one in own for one in row.tolist()):
            raise BadValueError(f"{name} lists {given}, and not all are choices (see env.mask)")
        flags[offset + row.astype(np.int64) - own.start] = True
    return flags


def _is_list(row: np.ndarray, choices: range) -> bool:
    """Whether the row lists choices. A 0 or 1 for each is flags, unless that lists them all."""
    if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
        return False
    values = row.tolist()
    if len(values) == len(choices) and set(values) <= {0, 1}:
        return row.itemsize > 1 and values == list(choices)  # bytes are flags
    return len(values) == len(set(values)) or not set(values) <= {0, 1}


def _has_parts(mask: Any, batch: tuple[int, ...]) -> bool:
    """Whether it is a sequence of masks. In a batch, a list is the batch's own axis."""
    if isinstance(mask, np.ndarray):
        return mask.dtype == object and not batch
    sequence = isinstance(mask, tuple) or (isinstance(mask, list) and not batch)
    return sequence and not all(map(np.isscalar, mask))


def _read_part(name: str, leaf: ActionLeaf, mask: Any, batch: tuple[int, ...]) -> np.ndarray:
    for key in leaf.path:
        if mask is None:
            break
        name += f"[{key!r}]"
        try:
            mask = mask[key]
        except (LookupError, TypeError):
            raise BadValueError(f"{name} is missing. Make it None if all are legal") from None
    return _read_leaf(name, leaf, mask, batch)


def _read_leaf(name: str, leaf: ActionLeaf, mask: Any, batch: tuple[int, ...]) -> np.ndarray:
    if mask is None:
        return np.ones((*batch, sum(leaf.sizes)), bool)
    if leaf.kind == "MultiBinary":
        if (values := as_numbers(name, mask)).shape == batch + leaf.shape:
            return _read_switches(name, values, batch)
    elif leaf.shape and _has_parts(mask, batch):
        rows = _dimensions(mask, len(leaf.shape))
        if len(rows) != leaf.dimensions:
            raise BadValueError(
                f"{name} has {len(rows)} parts, and {leaf.name} has {leaf.dimensions} dimensions"
            )
        parts = [
            read_flags(f"part {index} of {name}", row, (*batch, size))
            for index, (row, size) in enumerate(zip(rows, leaf.sizes, strict=True))
        ]
        return np.concatenate(parts, -1)
    return _read_rows(name, mask, batch, np.array(leaf.sizes), leaf.shape)


def _dimensions(mask: Any, depth: int) -> list[Any]:
    """Each dimension's flags, from sequences that are nested as deep as the space has axes."""
    if depth == 0 or not isinstance(mask, tuple | list | np.ndarray):
        return [mask]
    return [row for part in mask for row in _dimensions(part, depth - 1)]


def _read_rows(
    name: str, mask: Any, batch: tuple[int, ...], sizes: np.ndarray, shape: tuple[int, ...] = ()
) -> np.ndarray:
    """From one row of all flags, or a row for each dimension if those are equally long."""
    values, flat = as_numbers(name, mask), (*batch, int(sizes.sum()))
    tables = [(*batch, *axes, sizes[0]) for axes in (shape or sizes.shape, sizes.shape)]
    if values.shape in tables and (sizes == sizes[0]).all():
        values = values.reshape(flat)
    return read_flags(name, values, flat)


def _read_switches(name: str, values: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    """Gymnasium's mask for `MultiBinary`: 0 or 1 fixes a switch, and 2 leaves it free."""
    if values.dtype == bool or not np.isin(values, (0, 1, 2)).all():
        raise BadValueError(
            f"{name} should hold 0 (off), 1 (on) or 2 (either) for each switch, or else two "
            "flags for each"
        )
    return np.stack([values != 1, values != 0], -1).reshape(*batch, -1)
