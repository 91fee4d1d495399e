"""The codecs for blocks of images. Each block is compressed by itself, and many decode at once."""

import functools
from typing import Protocol

import lz4.frame
import numpy as np
import zstandard

from ..core.errors import BadValueError

_QUICK_LEVEL = 1
_THOROUGH_LEVEL = 7  # decodes an eighth faster, but is slow to encode all but simple screens
_LZ4_THOROUGH_LEVEL = 4
_LZ4_HEADER, _LZ4_END = 7, bytes(4)
_LZ4_STORED = 2**31  # marks a piece that did not compress


class Codec(Protocol):
    """Compresses blocks of `block_bytes` each. An instance belongs to one thread."""

    simple_ratio: float  # of packed to raw bytes, below which a thorough search is quick too

    def __init__(self, block_bytes: int) -> None: ...

    def compress(self, block: memoryview, thorough: bool) -> bytes: ...

    def check(self, blob: memoryview) -> None:
        """Raises BadValueError, worded to follow the block's name, if its header is wrong."""

    def decode(self, blobs: np.ndarray, room: np.ndarray) -> np.ndarray:
        """The rows of blocks that lie back to back, in `room` or in an array like it."""
        ...


class Zstd:
    """The smaller of the two. It can also decode a part of a block, straight to where it goes."""

    simple_ratio = 0.1

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes

    def compress(self, block: memoryview, thorough: bool) -> bytes:
        return self._compressors[thorough].compress(block)

    def check(self, blob: memoryview) -> None:
        try:
            declared = zstandard.frame_content_size(blob)
        except zstandard.ZstdError:
            raise BadValueError("is not zstd") from None
        if declared != self._block_bytes:
            raise BadValueError(f"declares {declared} bytes, not {self._block_bytes}")

    def decode(self, blobs: np.ndarray, room: np.ndarray) -> np.ndarray:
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

    @functools.cached_property
    def _compressors(self) -> list[zstandard.ZstdCompressor]:
        return [zstandard.ZstdCompressor(level) for level in (_QUICK_LEVEL, _THOROUGH_LEVEL)]

    @functools.cached_property
    def _decompressor(self) -> zstandard.ZstdDecompressor:
        return zstandard.ZstdDecompressor()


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


CODECS: dict[str, type[Codec]] = {"zstd": Zstd, "lz4": Lz4}


def compress_all(codec: Codec, blocks: np.ndarray) -> list[bytes]:
    """Takes the time to search well only where that is quick, which the first block tells."""
    if not len(blocks):
        return []
    simple = len(codec.compress(blocks[0].data, False)) < codec.simple_ratio * blocks[0].nbytes
    return [codec.compress(block.data, simple) for block in blocks]


@functools.lru_cache(256)
def _lz4_header(size: int, size_class: int) -> bytes:
    context = lz4.frame.create_compression_context()
    return lz4.frame.compress_begin(context, size, block_size=size_class, block_linked=False)
