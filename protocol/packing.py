"""Compressed blocks of images: packed by actors, checked by replay, unpacked by the learner."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterable

import lz4.frame
import numpy as np
import zstandard
from numpy.lib.stride_tricks import sliding_window_view

from ..core.errors import BadValueError, RunError
from ..core.experience import Arrays, Batch, Layout, Packed
from .items import check_items, pack_items, unpack_items

_GROUP_BYTES = 2**20  # decoded at once, so that they are still in the cache when they are copied
_QUICK_LEVEL = 1
_THOROUGH_LEVEL = 7  # decodes an eighth faster, but is slow to encode all but simple screens
_LZ4_THOROUGH_LEVEL = 4
_LZ4_HEADER, _LZ4_END = 7, bytes(4)
_LZ4_STORED = 2**31  # marks a piece that did not compress


class Zstd:
    """The smaller of the two. It can also decode a part of a block, straight to where it goes."""

    simple_ratio = 0.1  # of packed to raw bytes, below which a thorough search is quick too

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._compressors = [zstandard.ZstdCompressor(n) for n in (_QUICK_LEVEL, _THOROUGH_LEVEL)]
        self._decompressor = zstandard.ZstdDecompressor()

    def compress(self, block: memoryview, thorough: bool) -> bytes:
        return self._compressors[thorough].compress(block)

    def check(self, blob: memoryview) -> None:
        """Raises BadValueError, worded to follow the block's name, if its header is wrong."""
        try:
            declared = zstandard.frame_content_size(blob)
        except zstandard.ZstdError:
            raise BadValueError("is not zstd") from None
        if declared != self._block_bytes:
            raise BadValueError(f"declares {declared} bytes, not {self._block_bytes}")

    def decode(self, blobs: np.ndarray, room: np.ndarray) -> np.ndarray:
        """The rows of blocks that lie back to back, in `room` or in an array like it."""
        self.decode_into(blobs, room)
        return room

    def decode_into(self, blobs: np.ndarray, *places: np.ndarray) -> None:
        """Fills the arrays one after the other."""
        reader = self._decompressor.stream_reader(blobs.data, read_across_frames=True)
        for place in places:
            room = place.reshape(-1).view(np.uint8).data
            while len(room):
                try:
                    count = reader.readinto(room)
                except zstandard.ZstdError as error:
                    raise BadValueError(str(error)) from None
                if not count:
                    raise BadValueError("it ends early")
                room = room[count:]


class Lz4:
    """Decodes short blocks twice as fast, in half as many bytes again.

    A block is an LZ4 frame without its header and end, so any run of blocks makes one frame.
    """

    simple_ratio = 0.2

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        # LZ4's classes 4 to 7 are for pieces of up to 64 KiB, 256 KiB, 1 MiB and 4 MiB.
        self._size_class = next((n for n in (4, 5, 6) if block_bytes <= 4 ** (n + 4)), 7)

    def compress(self, block: memoryview, thorough: bool) -> bytes:
        frame = lz4.frame.compress(
            block,
            compression_level=_LZ4_THOROUGH_LEVEL * thorough,
            block_size=self._size_class,
            block_linked=False,
            store_size=False,
        )
        return frame[_LZ4_HEADER : -len(_LZ4_END)]

    def check(self, blob: memoryview) -> None:
        start = 0
        for _ in range(-(-self._block_bytes // 4 ** (self._size_class + 4))):
            start += 4 + int.from_bytes(blob[start : start + 4], "little") % _LZ4_STORED
        if start != len(blob):
            raise BadValueError("is not LZ4")

    def decode(self, blobs: np.ndarray, room: np.ndarray) -> np.ndarray:
        frame = b"".join([_lz4_header(room.nbytes, self._size_class), blobs.data, _LZ4_END])
        try:
            return np.frombuffer(lz4.frame.decompress(frame), room.dtype).reshape(room.shape)
        except (RuntimeError, ValueError) as error:
            raise BadValueError(str(error)) from None


# Each compresses blocks of `block_bytes`. An instance belongs to one thread.
CODECS: dict[str, type[Zstd | Lz4]] = {"zstd": Zstd, "lz4": Lz4}


@functools.lru_cache(256)
def _lz4_header(size: int, size_class: int) -> bytes:
    context = lz4.frame.create_compression_context()
    return lz4.frame.compress_begin(context, size, block_size=size_class, block_linked=False)


def pack(blocks: np.ndarray, codec: str = "zstd") -> Packed:
    """Compresses `[block, row, ...]` images, each block by itself."""
    blocks = np.ascontiguousarray(blocks)
    size = blocks[:1].nbytes
    coder = CODECS[codec](size)
    # It takes the time to search well only where that is quick, which the first block tells.
    simple = size > 0 and len(coder.compress(blocks[0].data, False)) < coder.simple_ratio * size
    return join([coder.compress(block.data, simple) for block in blocks])


def pack_column(rows: Arrays, name: str, layout: Layout) -> Packed:
    """Packs one of a table's `[block, row, ...]` columns, of images or of items."""
    return (
        pack_items(rows, name, layout) if name in layout.ragged else pack(rows[name], layout.codec)
    )


def check_columns(packed: dict[str, Packed], layout: Layout) -> None:
    """Raises BadValueError unless `pack_column` could have given these, for the same blocks."""
    for name, column in packed.items():
        if name in layout.ragged:
            check_items(packed, name, layout)
        else:
            check_packed(name, column, layout.block_bytes(name), layout.codec)


def pack_whole(frames: np.ndarray, codec: str) -> Packed:
    """Compresses an array quickly and as one block, for a reader that needs all of it once."""
    return join([CODECS[codec](frames.nbytes).compress(np.ascontiguousarray(frames).data, False)])


def unpack_whole(packed: Packed, room: np.ndarray, codec: str) -> np.ndarray:
    """The inverse of `pack_whole`, in `room` or in an array like it."""
    try:
        return CODECS[codec](room.nbytes).decode(packed.data, room)
    except BadValueError as error:
        raise RunError(f"an actor has sent damaged frames: {error}") from None


def join(blobs: list[bytes]) -> Packed:
    """Concatenates compressed blocks, and keeps their sizes."""
    sizes = np.fromiter(map(len, blobs), np.int64, len(blobs))
    return Packed(np.frombuffer(b"".join(blobs), np.uint8), sizes)


def split(packed: Packed) -> list[bytes]:
    """The compressed blocks, one by one: the inverse of `join`."""
    data = packed.data.data
    ends = itertools.accumulate(packed.sizes.tolist(), initial=0)
    return [bytes(data[start:end]) for start, end in itertools.pairwise(ends)]


def largest_packed(size: int) -> int:
    """An upper bound on the compressed size of `size` bytes, even if they do not compress."""
    return size + size // 256 + 64


def checksum(columns: Iterable[Packed]) -> int:
    """The CRC-32 of some columns' compressed data."""
    total = 0
    for packed in columns:
        total = zlib.crc32(packed.data.data, total)
    return total


def check_packed(name: str, packed: Packed, size: int, codec: str) -> None:
    """Raises BadValueError unless every block looks like `size` bytes in this codec.

    It reads only the blocks' headers.
    """
    sizes = packed.sizes
    if (sizes < 1).any() or (sizes > largest_packed(size)).any() or sizes.sum() != packed.data.size:
        raise BadValueError(f"the sizes of {name}'s blocks do not fit its data")
    check = CODECS[codec](size).check
    for start, end in itertools.pairwise([0, *sizes.cumsum().tolist()]):
        try:
            check(packed.data[start:end].data)
        except BadValueError as error:
            raise BadValueError(f"a block of {name} {error}") from None


class Unpacker:
    """Decompresses a batch's images, and arranges them as frame stacks.

    It decodes into arrays of its own, which the next call overwrites.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._codecs = {
            name: CODECS[layout.codec](layout.block_bytes(name))
            for name in layout.packed
            if name not in layout.ragged
        }
        self._frames: Arrays = {}
        self._scratch: Arrays = {}
        # A sequence's stacks overlap, so each frame is there once. A transition has two stacks.
        offsets, stack = np.array(layout.offsets), layout.stack
        self._overlap = bool((np.diff(offsets) == 1).all())
        if self._overlap:
            self._offsets, self._lags = np.arange(-layout.max_before, layout.max_after + 1), 0
        else:
            self._offsets = offsets.repeat(stack)
            self._lags = np.tile(np.arange(stack)[::-1], len(offsets))

    def unpack(self, batch: Batch) -> Batch:
        """Returns the batch with its packed columns decoded, among its `rows`.

        Stacks are views, and cost no copy.
        """
        ragged = self._layout.ragged
        rows = {
            one: self.stack(self.decode(batch, one)) for one in batch.packed if one not in ragged
        }
        rows |= {name: unpack_items(batch, name, self._layout) for name in ragged}
        return dataclasses.replace(batch, rows=batch.rows | rows, packed={}, anchors=None)

    def stack(self, frames: np.ndarray) -> np.ndarray:
        """Views `[batch, frame, player, ...]` as `[time, batch, player, stack, ...]`.

        Without frame stacking, there is no stack axis.
        """
        stack = self._layout.stack
        if stack > 1:
            windows = sliding_window_view(frames, stack, 1, writeable=True)  # for torch's sake
            frames = np.moveaxis(windows[:, :: 1 if self._overlap else stack], -1, 3)
        return frames.swapaxes(0, 1)

    def decode(self, batch: Batch, name: str) -> np.ndarray:
        """Decodes one packed column to `[batch, frame, player, ...]`.

        Frames from before an episode's start are zeros.
        """
        layout, items = self._layout, len(batch.keys)
        shape, dtype = layout.rows[name]
        group = max(1, _GROUP_BYTES // (layout.depth * layout.block_bytes(name)))
        if name not in self._frames or len(self._frames[name]) < items:
            self._frames[name] = np.empty((items, len(self._offsets), *shape), dtype)
            rows = group * layout.depth * layout.block_length
            self._scratch[name] = np.zeros((rows, *shape), dtype)
        frames = self._frames[name][:items]
        try:
            if self._overlap and group == 1 and isinstance(codec := self._codecs[name], Zstd):
                self._decode_in_place(batch, name, frames, codec)
            else:
                self._decode_in_groups(batch, name, frames, group)
        except BadValueError as error:
            raise RunError(f"replay holds a damaged block of {name}: {error}") from None
        return frames

    def _decode_in_place(self, batch: Batch, name: str, frames: np.ndarray, codec: Zstd) -> None:
        """Decodes each item straight into `frames`.

        A copy would slow long sequences down by half.
        """
        assert batch.anchors is not None
        packed, anchor = batch.packed[name], self._layout.max_before
        parts = np.split(packed.data, packed.sizes.cumsum()[:-1])
        spans = zip(
            batch.anchors.tolist(), batch.before.tolist(), batch.after.tolist(), strict=True
        )
        for data, own, (row, before, after) in zip(parts, frames, spans, strict=True):
            first, end = anchor - before, anchor + after + 1
            codec.decode_into(data, self._scratch[name][: row - before], own[first:end])
            own[:first], own[end:] = 0, own[end - 1]

    def _decode_in_groups(self, batch: Batch, name: str, frames: np.ndarray, group: int) -> None:
        """Decodes `group` items at a time into scratch memory, and copies their frames out."""
        assert batch.anchors is not None
        packed, scratch, length = batch.packed[name], self._scratch[name], self._layout.block_length
        counts = ((batch.anchors + batch.after) // length + 1) * length
        row_ends, byte_ends = (np.append(0, part.cumsum()) for part in (counts, packed.sizes))
        firsts = np.arange(len(counts)) // group * group
        anchors = row_ends[:-1] - row_ends[firsts] + batch.anchors
        offsets = np.minimum(self._offsets, batch.after[:, None]) - self._lags
        rows, decode = anchors[:, None] + offsets, self._codecs[name].decode

        for start in range(0, len(counts), group):
            end = min(start + group, len(counts))
            data = packed.data[byte_ends[start] : byte_ends[end]]
            decoded = decode(data, scratch[: row_ends[end] - row_ends[start]])
            decoded.take(rows[start:end], 0, frames[start:end], "clip")  # "raise" would copy twice
        frames[offsets < -batch.before[:, None]] = 0
