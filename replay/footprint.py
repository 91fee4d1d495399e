"""The bytes that a shard needs: to work at all, and when it is full."""

import math

from ..configs.schema import Config
from ..core.experience import Column, Layout
from ..core.spec import MemoryHints
from ..protocol.packing import largest_packed
from .blocks import BLOB_OVERHEAD, GROWTH, block_columns, slot_bytes

INDEX_BYTES = 13  # of the tree and the queue, for each record that they have room for


def record_columns(layout: Layout) -> dict[str, Column]:
    own = dict.fromkeys(("#anchor", "#before", "#after", "#steps"), Column((), "int32"))
    own |= {"#blocks": Column((layout.depth,), "int32"), "#emptied": Column((), "int32")}
    return layout.records | own


def block_bytes(layout: Layout, compression: float = 1.0) -> float:
    """The bytes of one stored block. `compression` is packed ÷ raw bytes."""
    packed = sum(
        compression * largest_packed(layout.block_bytes(name)) + BLOB_OVERHEAD
        for name in layout.packed
    )
    return GROWTH * slot_bytes(block_columns(layout)) + packed


def reserve_bytes(config: Config, layout: Layout) -> int:
    """The newest blocks of every environment and one more chunk, if nothing compresses."""
    actors = config.actors
    blocks = actors.envs * (math.ceil(actors.count / config.replay.shards) * layout.depth + 1)
    records = actors.envs * (layout.block_length + layout.max_after)
    record_bytes = GROWTH * slot_bytes(record_columns(layout))
    return math.ceil(blocks * block_bytes(layout) + records * record_bytes)


def least_bytes(config: Config, layout: Layout) -> int:
    """The smallest `replay.max_bytes`: the reserve, as much to store in, and the index."""
    return 3 * reserve_bytes(config, layout) * config.replay.shards


def bytes_per_step(config: Config, layout: Layout, hints: MemoryHints) -> float:
    """Stored bytes for each environment step. An episode adds a row, and a part-filled record."""
    episode = min(hints.episode_steps or 1e9, config.env.max_episode_steps or 1e9)
    row = block_bytes(layout, hints.compression or 1) / layout.block_length
    record = GROWTH * slot_bytes(record_columns(layout))
    records = max(1, (episode + (layout.stride - 1) / 2) / layout.stride)
    return INDEX_BYTES + ((episode + 1) * row + records * record) / episode
