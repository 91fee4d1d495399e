"""What replay verifies before a request may touch the table."""

import numpy as np

from ..core.errors import BadValueError
from ..core.experience import Chunk, Layout, Span, check_array, check_columns
from ..protocol import packing
from ..protocol.codec import ProtocolError


def check_chunk(chunk: Chunk, layout: Layout, envs: int, source: str) -> None:
    blocks, records = chunk.streams.size, chunk.record_count
    try:
        check_array("streams", chunk.streams, (blocks,), "int64")
        check_array("block_numbers", chunk.block_numbers, (blocks,), "int64")
        check_array("spans", chunk.spans, (Span.FIELDS, records), "int64")
        if chunk.priorities is not None:
            _check_priorities(chunk.priorities, records)
        check_columns(chunk.rows, layout.plain_rows, blocks, layout.block_length)
        _check_packed(chunk, layout)
        check_columns(chunk.records, layout.records, records)
        _check_range("streams", chunk.streams, 0, envs - 1)
        if len(np.unique(chunk.streams)) != blocks:
            raise BadValueError("streams holds one environment twice")
        if records > blocks * (layout.block_length + layout.max_after):
            raise BadValueError(f"{records} records cannot end in {blocks} blocks")
        block, anchor, before, after, new_steps = chunk.spans
        _check_range("a record's block", block, 0, blocks - 1)
        _check_range("a record's rows before", before, 0, layout.max_before)
        _check_range("a record's rows after", after, 1, layout.max_after)
        _check_range("a record's last row", anchor + after, 0, layout.block_length - 1)
        _check_range("a record's new steps", new_steps, 1, layout.trained_steps)
    except BadValueError as error:
        raise ProtocolError(f"chunk from {source}: {error}") from None


def check_new_priorities(keys: np.ndarray, priorities: np.ndarray) -> None:
    try:
        check_array("keys", keys, (keys.size,), "int64")
        _check_priorities(priorities, keys.size)
    except BadValueError as error:
        raise ProtocolError(f"priorities from the learner: {error}") from None


def _check_packed(chunk: Chunk, layout: Layout) -> None:
    if tuple(chunk.packed) != layout.packed:
        raise BadValueError(f"packed columns are {list(chunk.packed)!s:.200}, not {layout.packed}")
    for name, packed in chunk.packed.items():
        check_array(name, packed.data, (packed.data.size,), "uint8")
        check_array(f"sizes of {name}", packed.sizes, chunk.streams.shape, "int64")
        packing.check_packed(name, packed, layout.block_bytes(name), layout.codec)
    if packing.checksum(chunk.packed.values()) != chunk.checksum:
        raise BadValueError("the checksum of its images is wrong")


def _check_priorities(priorities: np.ndarray, count: int) -> None:
    check_array("priority", priorities, (count,), "float32")
    if (priorities < 0).any():
        raise BadValueError("priority is negative")


def _check_range(name: str, values: np.ndarray, low: int, high: int) -> None:
    if values.size and (values.min() < low or values.max() > high):
        raise BadValueError(f"{name} is outside {low} to {high}")
