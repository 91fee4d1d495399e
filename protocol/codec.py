"""Messages as frames: a fixed prefix with a msgpack header, then each array's raw bytes."""

import dataclasses
import math
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np
from pydantic import ValidationError

from .messages import KINDS, Message

VERSION = 4
MAX_MESSAGE_BYTES = 2**30
MAX_HEADER_BYTES = 2**22

_MAGIC = b"QT"
_PREFIX = struct.Struct("<2sHQ")  # magic, version, request id: the same in every version
_ARRAY = 1  # msgpack extension type
_FINGERPRINT_BYTES = 256
_MAX_DESCRIPTION_BYTES = 256  # of one array's frame, dtype, shape and fingerprint
_SMALL_HEADER_BYTES = 2048
_DTYPES = {
    dtype.str: dtype for dtype in (np.dtype(code).newbyteorder("<") for code in "?bBhHiIlLefd")
}

Frame = bytes | memoryview | np.ndarray


class ProtocolError(ValueError):
    """Bytes that are no valid message, or a request that its server refuses."""


class SupersededError(ProtocolError):
    """A request from a process whose slot has gone to a newer one."""


def encode(message: Message, request_id: int) -> list[Frame]:
    """Turns a message into a header frame, and one frame for each of its arrays.

    Contiguous arrays are not copied, so they must not change until they have been sent.
    """
    arrays: list[np.ndarray] = []

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            described = msgpack.packb(
                [len(arrays) - 1, value.dtype.str, value.shape, _fingerprint(arrays[-1])]
            )
            return msgpack.ExtType(_ARRAY, described)
        if isinstance(value, Message):
            return value.__dict__
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    body: Any = msgpack.packb(
        [type(message).__name__, message], default=plain, unicode_errors="backslashreplace"
    )
    header = _PREFIX.pack(_MAGIC, VERSION, request_id) + body
    _check_size(len(header), len(header) + sum(map(len, arrays)))
    return [header, *arrays]


def request_id_of(header: Frame) -> int:
    """The request id in a header frame, or 0 if the frame is too short.

    It is read apart from the rest, so that a refusal reaches the request that it refuses.
    """
    return _PREFIX.unpack_from(header)[2] if len(header) >= _PREFIX.size else 0  # pyright: ignore


def decode(frames: Sequence[Frame]) -> Message:
    """Turns frames into a validated message, or raises ProtocolError.

    Arrays in the result are views of the frames.
    """
    if not frames:
        raise ProtocolError("malformed message: no header")
    header, *payloads = [memoryview(frame) for frame in frames]  # pyright: ignore
    _check_size(header.nbytes, header.nbytes + sum(frame.nbytes for frame in payloads))
    if header.nbytes < _PREFIX.size or header[: len(_MAGIC)] != _MAGIC:
        raise ProtocolError("malformed message: this is not the qtroupe protocol")
    if (version := _PREFIX.unpack_from(header)[1]) != VERSION:
        raise ProtocolError(f"protocol version {version} was sent to a role that speaks {VERSION}")
    unread = dict(enumerate(payloads))

    def array(code: int, described: bytes) -> np.ndarray:
        if len(described) > _MAX_DESCRIPTION_BYTES:
            raise ValueError(f"an array is described in {len(described):,} bytes")
        index, dtype, shape, fingerprint = msgpack.unpackb(described)
        if code != _ARRAY or dtype not in _DTYPES or index not in unread:
            raise ValueError(f"array {index!r} has no frame of its own, or is not numeric")
        frame = unread.pop(index)
        if min(shape, default=0) < 0 or any(type(side) is not int for side in shape):
            raise ValueError(f"array {index} has no valid shape")
        if math.prod(shape) * _DTYPES[dtype].itemsize != frame.nbytes:
            raise ValueError(f"array {index} has {frame.nbytes} bytes for shape {shape} of {dtype}")
        if fingerprint != _fingerprint(np.frombuffer(frame, np.uint8)):
            raise ValueError(f"array {index} came with the bytes of another")
        return np.frombuffer(frame, _DTYPES[dtype]).reshape(shape)

    try:
        if header.nbytes > _SMALL_HEADER_BYTES:
            _check_complete(header[_PREFIX.size :])
        kind, fields = msgpack.unpackb(header[_PREFIX.size :], ext_hook=array)
        if kind not in KINDS:
            raise ValueError(f"unknown kind {kind!r}")
        if unread:
            raise ValueError(f"{len(unread)} frames belong to no array")
        return KINDS[kind].model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise ProtocolError(f"malformed {error.title}: {field:.200}: {first['msg']}") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise ProtocolError(f"malformed message: {str(error) or repr(error):.200}") from None


def _check_complete(body: memoryview) -> None:
    """Walks through msgpack without building anything.

    Unpacking allocates each list at its declared length, so nested ones that are cut short could
    take 8,000 times the size of the header.
    """
    walker = msgpack.Unpacker(max_buffer_size=len(body))
    walker.feed(body)
    try:
        walker.skip()
    except msgpack.OutOfData:
        raise ValueError("incomplete input") from None


def _fingerprint(data: np.ndarray) -> int:
    """A CRC of a sample of an array's bytes.

    It tells frames of equal size apart, at a cost that does not grow with them.
    """
    return zlib.crc32(data[:: len(data) // _FINGERPRINT_BYTES | 1].tobytes())


def _check_size(header: int, total: int) -> None:
    if header > MAX_HEADER_BYTES:
        raise ProtocolError(f"oversized header: {header:,} bytes, above {MAX_HEADER_BYTES:,}")
    if total > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"oversized message: {total:,} bytes, above {MAX_MESSAGE_BYTES:,}")
