"""Blocks of ragged columns, which hold only the items that are there.

A block has an entry for each item of each row and player: a byte that is 1 for the row's first, and
then the item's bytes. An empty set has one blank entry.
"""

import numpy as np

from ..core.errors import BadValueError
from ..core.experience import Arrays, Batch, Column, Layout, Packed, count_bytes


def _entry(column: Column) -> np.dtype:
    size = count_bytes({"": Column(column.shape[2:], column.dtype)})
    return np.dtype([("first", "u1"), ("item", f"V{size}")])


def pack_items(rows: Arrays, name: str, layout: Layout) -> Packed:
    """Packs one of the `[block, row, player, item, ...]` columns."""
    blocks, present, entry = rows[name], rows[layout.ragged[name]], _entry(layout.rows[name])
    width = blocks.shape[3]
    # A mask has further actions before its items.
    lengths = np.count_nonzero(present, -1).clip(1) + width - present.shape[3]
    items = blocks[np.arange(width) < lengths[..., None]]
    entries = np.zeros(len(items), entry)
    entries["item"] = items.reshape(-1).view(entry["item"])
    entries["first"][lengths.cumsum() - lengths.ravel()] = 1
    return Packed(entries.view(np.uint8), lengths.sum((1, 2)) * entry.itemsize)


def check_items(packed: dict[str, Packed], name: str, layout: Layout) -> None:
    """Raises BadValueError unless each row of a column has as many items as its set's flags."""
    lengths, flags = _lengths(packed[name], name, layout), layout.ragged[name]
    further = layout.rows[name].shape[1] - layout.rows[flags].shape[1]
    if name != flags and (lengths - further != _lengths(packed[flags], flags, layout)).any():
        raise BadValueError(f"a row of {name} has another number of items than {flags}")


def _lengths(packed: Packed, name: str, layout: Layout) -> np.ndarray:
    """The entries of each row, if each block has whole ones, for just its rows."""
    column, sizes = layout.rows[name], packed.sizes
    size, (players, room) = _entry(column).itemsize, column.shape[:2]
    whole = (sizes > 0) & (sizes <= packed.data.size) & (sizes % size == 0)
    if not whole.all() or sizes.sum() != packed.data.size:
        raise BadValueError(f"the sizes of {name}'s blocks do not fit its data")
    starts, rows = np.flatnonzero(packed.data[::size]), layout.block_length * players
    fits = len(starts) == rows * len(sizes) and (starts[::rows] * size == sizes.cumsum() - sizes)
    lengths = np.diff(starts, append=packed.data.size // size)
    if not np.all(fits) or (lengths > room).any():
        raise BadValueError(f"a block of {name} does not hold {rows} rows of up to {room} items")
    return lengths


def unpack_items(batch: Batch, name: str, layout: Layout) -> np.ndarray:
    """The `[time, batch, player, item, ...]` column, as long as its longest row."""
    assert batch.anchors is not None
    (shape, dtype), length = layout.rows[name], layout.block_length
    entries = batch.packed[name].data.view(_entry(layout.rows[name]))
    starts = np.append(np.flatnonzero(entries["first"] != 0), len(entries))
    counts = ((batch.anchors + batch.after) // length + 1) * length
    offsets = np.array(layout.offsets)[:, None].clip(-batch.before, batch.after)
    rows = counts.cumsum() - counts + batch.anchors + offsets
    rows = rows[..., None] * shape[0] + np.arange(shape[0])
    first, end = starts[rows][..., None], starts[rows + 1][..., None]
    places = first + np.arange((end - first).max())
    column, filled = np.zeros(places.shape, entries.dtype["item"]), places < end
    column[filled] = entries["item"][places[filled]]
    return column.view(dtype).reshape(*places.shape, *shape[2:])
