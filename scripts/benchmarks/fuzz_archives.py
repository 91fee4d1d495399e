"""The fuzz target for checkpoints and snapshots. An input is the bytes of an archive's file."""

import ast
import io
import json
import os
import random
import zipfile
from pathlib import Path

import numpy as np
from fuzz_values import Scramble, mutated

from qtroupe.core.errors import ConfigError
from qtroupe.storage.archive import DamagedError, read_archive
from qtroupe.storage.upgrade import CHECKPOINT

RUN_ID = "fuzz"
_NPY_PREFIX = 10  # magic, version, and the length of the text that describes the array
_METHODS = [zipfile.ZIP_STORED] * 30 + [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


class Target:
    def __init__(self, folder: Path) -> None:
        self._path = Path(f"/proc/self/fd/{os.memfd_create('archive')}")

    def run(self, data: bytes) -> str:
        """Reads an archive, and says how far that got."""
        self._path.write_bytes(data)
        try:
            facts, arrays = read_archive(self._path, CHECKPOINT, RUN_ID)
        except ConfigError:
            return "of another run or format"
        except DamagedError as error:
            return f"damaged ({type(error.__context__).__name__})"
        assert isinstance(facts, dict), "facts without names"
        for name, array in arrays.items():
            assert isinstance(name, str) and isinstance(array, np.ndarray), "no named array"
            assert array.dtype.kind in "biufc", f"an array of {array.dtype}"
        assert sum(array.nbytes for array in arrays.values()) <= len(data), "more than was stored"
        return "read"

    def mutate(self, data: bytes, rng: random.Random, scramble: Scramble) -> bytes | None:
        """Changes one member, and writes the zip again with true sizes and CRCs."""
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as source:
                members = {name: source.read(name) for name in source.namelist()}
            name = rng.choice(["header.npy", rng.choice(list(members))])
            change = rng.choice([_mutate_description, _mutate_json][: 1 + (name == "header.npy")])
            member = members[name]
            members[name] = (
                change(member, rng, scramble) if rng.random() < 0.9 else scramble(member)
            )
            with zipfile.ZipFile(result := io.BytesIO(), "w", rng.choice(_METHODS)) as sealed:
                for name, member in members.items():
                    sealed.writestr(zipfile.ZipInfo(name), member, sealed.compression)
        except Exception:  # it was no archive, in any of many ways
            return None
        return result.getvalue()


def _split(member: bytes) -> tuple[bytes, bytes]:
    """An .npy file's description of its array, and the array's bytes."""
    end = _NPY_PREFIX + int.from_bytes(member[_NPY_PREFIX - 2 : _NPY_PREFIX], "little")
    return member[_NPY_PREFIX:end], member[end:]


def _mutate_description(member: bytes, rng: random.Random, scramble: Scramble) -> bytes:
    text, data = _split(member)
    if rng.random() < 0.3:
        text = scramble(text)
    else:
        text = repr(mutated(ast.literal_eval(text.decode()), rng, scramble)).encode()
    return member[: _NPY_PREFIX - 2] + len(text).to_bytes(2, "little") + text + data


def _mutate_json(member: bytes, rng: random.Random, scramble: Scramble) -> bytes:
    text = _split(member)[1]
    if rng.random() < 0.3:
        text = scramble(text)
    else:
        text = json.dumps(mutated(json.loads(text), rng, scramble)).encode()
    np.save(result := io.BytesIO(), np.frombuffer(text, np.uint8))
    return result.getvalue()
