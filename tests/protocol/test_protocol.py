import struct
import time

import msgpack
import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from qtroupe.core.experience import Version, Weights
from qtroupe.protocol import codec, sockets
from qtroupe.protocol.codec import ProtocolError
from qtroupe.protocol.messages import Done, GetWeights, NewWeights, Refused
from qtroupe.protocol.sockets import Client, Server


def carrying(*values):
    named = {str(index): value for index, value in enumerate(values)}
    return NewWeights(weights=Weights(Version("a", 1), 2, named))


def wire(message):
    return [bytes(frame) for frame in codec.encode(message, 7)]


def header(kind, fields, version=codec.VERSION):
    return struct.pack("<2sHQ", b"QT", version, 7) + msgpack.packb([kind, fields])


def with_array(description):
    array = msgpack.ExtType(1, msgpack.packb([*description, 0]))
    return header(
        "NewWeights", {"weights": {"version": ["a", 1], "env_steps": 0, "arrays": {"w": array}}}
    )


dtypes = st.sampled_from(["?", "u1", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8"])
shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=4)


@given(st.lists(arrays.arrays(dtypes, shapes), max_size=4), st.booleans())
def test_arrays_arrive_as_they_were(sent, transposed):
    sent = [array.T if transposed else array for array in sent]
    got = codec.decode(wire(carrying(*sent))).weights
    assert got.version == Version("a", 1)
    for ours, theirs in zip(sent, got.arrays.values(), strict=True):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (
            theirs.dtype,
            theirs.shape,
            theirs.tobytes(),
        )


def test_the_codec_copies_no_array():
    array = np.arange(12.0).reshape(3, 4)
    frames = codec.encode(carrying(array), 1)
    assert np.shares_memory(frames[1], array)
    assert np.shares_memory(codec.decode(frames).weights.arrays["0"], array)


BAD = {
    "not the qtroupe protocol": [b"GET / HTTP/1.1\r\n\r\n"],
    "protocol version 2 was sent to a role that speaks 4": [header("Done", {}, version=2)],
    "unknown kind 'Launch'": [header("Launch", {})],
    "malformed GetWeights: have": [header("GetWeights", {"have": 3})],
    "malformed Done: extra": [header("Done", {"extra": 1})],
    "incomplete input": [header("GetWeights", {"have": None})[:-3]],
    "1 frames belong to no array": [header("Done", {}), b"stray"],
    "has no frame of its own": [with_array([1, "<f4", [1]]), bytes(4)],
    "is not numeric": [with_array([0, "|O", [1]]), bytes(8)],
    "has 4 bytes for shape": [with_array([0, "<f4", [10**12]]), bytes(4)],
    "came with the bytes of another": [
        wire(carrying(np.ones(2), np.zeros(2)))[i] for i in (0, 2, 1)
    ],
    "no valid shape": [with_array([0, "<f4", [-1, -1]]), bytes(4)],
    "oversized message: 10,": wire(carrying(np.zeros(10_000, np.uint8))),
    "oversized header": [bytes(codec.MAX_HEADER_BYTES + 1)],
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_message_is_refused_with_its_reason_and_the_server_goes_on(
    transport, address, reason, monkeypatch
):
    server = Server(transport, address)
    raw = transport.socket(zmq.DEALER)
    raw.rcvtimeo = 10_000
    raw.connect(address)
    monkeypatch.setattr(codec, "MAX_MESSAGE_BYTES", 5000)
    replies = []
    for frames in (BAD[reason], wire(GetWeights(have=None))):
        raw.send_multipart(frames)
        server.serve(lambda message, request: Done(), 10)
        replies.append(codec.decode(raw.recv_multipart()))
    assert isinstance(replies[0], Refused) and reason in replies[0].reason
    assert replies[1] == Done() and server.refused == 1


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_header_is_refused_or_is_still_a_message(damage):
    first, *rest = wire(carrying(np.ones((2, 3), np.float32), np.ones(2, bool)))
    first = bytearray(first)
    for place, byte in damage:
        first[place % len(first)] = byte
    try:
        assert isinstance(codec.decode([bytes(first), *rest]), NewWeights)
    except ProtocolError as error:
        assert "malformed" in str(error) or "version" in str(error)


def test_a_wait_ends_at_its_deadline(transport, address):
    started = time.monotonic()
    assert Client(transport, address, "nobody").call(Done(), Done, 0.2) is None
    assert time.monotonic() - started >= 0.2


def test_requests_to_an_absent_server_queue_up_to_a_bound(transport, address):
    client = Client(transport, address, "late")
    for _ in range(1000):
        client.send(Done())
    server, seen = Server(transport, address), []
    server.serve(lambda message, request: seen.append(request.id), 10)
    server.serve(lambda message, request: seen.append(request.id), 0.3)
    assert 1 <= len(seen) <= sockets.QUEUE_LIMIT
