"""Messages and archives that declare more than they hold get our own errors, at little cost."""

import contextlib
import io
import json
import struct
import tracemalloc
import zipfile

import msgpack
import numpy as np
import pytest

from qtroupe.protocol import codec
from qtroupe.storage.archive import Archive, ArchiveSeries, DamagedError
from qtroupe.storage.upgrade import SNAPSHOT

PREFIX = struct.pack("<2sHQ", b"QT", codec.VERSION, 7)
NESTED_LISTS = b"\xdc\xea\x60" * 500 + bytes(60_000)  # each declares 60,000 items


def array(described):
    return msgpack.packb(["Done", {"a": msgpack.ExtType(1, described)}])


@contextlib.contextmanager
def refused_cheaply(error, reason):
    tracemalloc.start()
    try:
        with pytest.raises(error, match=reason):
            yield
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (NESTED_LISTS, "incomplete input"),
        (array(NESTED_LISTS), "described in"),
        (array(msgpack.packb([0, "<f4", [2**63] * 1000, 0])), "described in"),
        (array(b"\x94" + b"\x91" * 1000 + bytes(4)), "described in"),
    ],
    ids=["lists", "lists in an array", "many axes", "deep index"],
)
def test_a_forged_message(body, reason):
    with refused_cheaply(codec.ProtocolError, reason):
        codec.decode([PREFIX + body, bytes(4)])


def npy(shape, data, dtype="|u1"):
    file, description = io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, description)
    return file.getvalue() + data


@pytest.fixture
def series(tmp_path):
    with contextlib.closing(ArchiveSeries(tmp_path, SNAPSHOT, "run", 2)) as series:
        yield series


@pytest.mark.parametrize(
    ("header", "member", "compression", "reason"),
    [
        ({}, npy((2**50,), b"x"), 0, "1 bytes for shape"),
        ({}, npy((2**24,), bytes(2**24)), zipfile.ZIP_DEFLATED, "compressed"),
        ({}, npy((2**30,), b"", "|S0"), 0, "bytes for shape"),
        ({}, b"no array", 0, "magic string"),
        ({"facts": 3}, npy((1,), b"x"), 0, "no names"),
        ({"arrays": [3]}, npy((1,), b"x"), 0, "no names"),
    ],
    ids=["shape", "bomb", "text", "bytes", "facts", "names"],
)
def test_a_forged_archive(series, header, member, compression, reason):
    text = json.dumps({"format": 1, "run_id": "run", "arrays": ["a"], "facts": {}} | header)
    with zipfile.ZipFile(path := series.folder / "forged.npz", "w") as file:
        file.writestr("header.npy", npy((len(text),), text.encode()))
        file.writestr("arr_0.npy", member, compression)
    with refused_cheaply(DamagedError, reason):
        series.read(path)


def test_a_flipped_bit_that_shortens_an_array_does_not_get_past_the_checksum(series):
    series.add(Archive({}, {"a": np.arange(30_000)}))
    (path,) = series.paths()
    path.write_bytes(path.read_bytes().replace(b"(30000,)", b"(10000,)"))
    with pytest.raises(DamagedError):
        series.read(path)
