"""Items come back from a table as they went in, and damaged blocks of them are refused."""

import dataclasses

import numpy as np
import pytest

from qtroupe.core.experience import Chunk, Column, Layout, Packed
from qtroupe.protocol import packing
from qtroupe.protocol.codec import ProtocolError
from qtroupe.replay.blocks import Streams
from qtroupe.replay.server import check_chunk
from qtroupe.replay.table import Table

LENGTH, BLOCKS, FURTHER = 4, 6, 3


def layout_of(offsets=(0, 3), players=1, room=9):
    rows = {
        "present": Column((players, room), "bool"),
        "items": Column((players, room, 2, 3), "float32"),
        "kinds": Column((players, room), "int16"),
        "mask": Column((players, FURTHER + room), "bool"),
    }
    ragged = dict.fromkeys(rows, "present")
    return Layout(rows, {"row": Column((), "int64")}, offsets, LENGTH, 1, (*rows,), ragged=ragged)


def stream_of(layout, most=9):
    """`[row, player, ...]` columns with up to `most` items, and room for 16."""
    rng, shape = np.random.default_rng(0), (LENGTH * BLOCKS, layout.rows["mask"].shape[0], 16)
    present = np.arange(16) < rng.integers(most + 1, size=(*shape[:2], 1))
    legal = np.concatenate([np.ones((*shape[:2], FURTHER), bool), present], -1)
    return {
        "present": present,
        "items": rng.integers(3, size=(*shape, 2, 3)).astype("f") * present[..., None, None],
        "kinds": rng.integers(-2, 2, shape, "int16") * present,
        "mask": legal & (rng.random(legal.shape) < 0.5),
    }


def chunk_of(layout, stream, block):
    """The block with a record that ends at each row, and reaches back by a random span."""
    rng, ends = np.random.default_rng(block), np.arange(not block, LENGTH) + block * LENGTH
    after = np.minimum(rng.integers(1, layout.max_after + 1, len(ends)), ends)
    before = np.minimum(rng.integers(layout.max_before + 1, size=len(ends)), ends - after)
    spans = np.stack([0 * ends, ends - after - block * LENGTH, before, after, ends**0])
    rows = {name: one[None, block * LENGTH :][:, :LENGTH] for name, one in stream.items()}
    packed = {name: packing.pack_column(rows, name, layout) for name in layout.packed}
    numbers, checksum = np.array([block]), packing.checksum(packed.values())
    return Chunk(0 * numbers, numbers, {}, spans, None, {"row": ends - after}, packed, checksum)


def filled(layout, stream):
    table, streams = Table(layout, 100, 0, 0, np.random.default_rng(0)), Streams(1, layout.depth)
    for block in range(BLOCKS):
        check_chunk(chunk := chunk_of(layout, stream, block), layout, 1, "test")
        table.insert(streams, chunk)
    return table


@pytest.mark.parametrize("offsets", [(0, 3), tuple(range(-3, 7))], ids=["transition", "sequence"])
@pytest.mark.parametrize("players", [1, 3])
@pytest.mark.parametrize("most", [0, 9])
def test_sampled_rows_are_the_streams_own(offsets, players, most):
    layout = layout_of(offsets, players)
    stream = stream_of(layout, most)
    stacked = filled(layout, stream).sample(3, 30)
    for batch in map(packing.Unpacker(layout).unpack, map(stacked.at, range(3))):
        times = batch.records["row"] + np.array(offsets)[:, None].clip(-batch.before, batch.after)
        width = max(1, stream["present"][times].sum(-1).max())
        for name, column in stream.items():
            wanted = column[times][:, :, :, : width + FURTHER * (name == "mask")]
            np.testing.assert_array_equal(batch.rows[name], wanted, strict=True)


def test_stored_bytes_follow_the_items_and_not_the_room():
    def size(room, most):
        return filled(layout := layout_of(room=room), stream_of(layout, most)).bytes

    assert size(9, 2) < size(9, 9) == size(1000, 9)


def with_marks(packed, moves):
    """Changes entries' first bytes, at these steps from the second row's."""
    data = packed.data.copy().reshape(-1, 25)
    second = np.flatnonzero(data[:, 0])[1]
    for step, mark in moves.items():
        data[second + step, 0] = mark
    return Packed(data.ravel(), packed.sizes)


def whole(data):
    return Packed(data, np.array([data.size]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda one: whole(one.data[:-1]), "sizes of items's blocks"),
        (lambda one: whole(one.data[:0]), "sizes of items's blocks"),
        (lambda one: Packed(one.data[:-25], one.sizes), "sizes of items's blocks"),
        (lambda one: Packed(one.data, -one.sizes), "sizes of items's blocks"),
        (lambda one: with_marks(one, {0: 0}), "does not hold 4 rows"),
        (lambda one: with_marks(one, {1: 1}), "does not hold 4 rows"),
        (lambda one: whole(np.roll(one.data, -25)), "does not hold 4 rows"),
        (lambda one: whole(np.append(one.data, np.zeros(250, "u1"))), "up to 9 items"),
        (lambda one: with_marks(one, {0: 0, 1: 1}), "another number of items than present"),
        (lambda one: whole(np.append(one.data[:-1], ~one.data[-1:])), "checksum"),
    ],
)
def test_a_damaged_block_is_refused(damage, cause):
    layout = layout_of()
    chunk = chunk_of(layout, stream_of(layout), 0)
    damaged = chunk.packed | {"items": damage(chunk.packed["items"])}
    with pytest.raises(ProtocolError, match=cause):
        check_chunk(dataclasses.replace(chunk, packed=damaged), layout, 1, "test")
