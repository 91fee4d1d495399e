"""Checkpoints and snapshots on disk: atomic, checksummed, versioned, and kept in numbered series.

An archive is an uncompressed `.npz`, so each array has a CRC-32 and nothing is pickled. Its member
`header` is JSON with the format's version, the run's id, the arrays' names and other facts.
"""

import errno
import fnmatch
import functools
import json
import logging
import math
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib import format as npy

from ..core.errors import ConfigError
from ..core.experience import Arrays
from .files import atomic_file, lock_folder, patiently
from .upgrade import Format

Loaded = TypeVar("Loaded")
Value = TypeVar("Value")
# From a file that is missing, or from a seek to where damaged bytes point.
_OF_DAMAGE = (errno.ENOENT, errno.EISDIR, errno.EINVAL, errno.EOVERFLOW)
_MAX_DESCRIPTION = 1024  # bytes of Python that give an array's dtype and shape
_log = logging.getLogger(__name__)


class DamagedError(Exception):
    """A stored file is missing, or its contents are not those that were written."""


class Archive(NamedTuple):
    """The contents of one archive: JSON values (`facts`) and named arrays."""

    facts: dict[str, Any]
    arrays: Arrays


class ArchiveSeries:
    """A numbered series of archives, such as one role's checkpoints, of which `keep` are kept.

    This process holds a lock on the folder until `close`.
    """

    def __init__(self, folder: Path, kind: Format, run_id: str, keep: int) -> None:
        self.folder = folder
        self._kind, self._run_id, self._keep = kind, run_id, keep
        self._lock = lock_folder(folder)
        for draft in folder.glob(".*.tmp"):  # of a process that was killed while it wrote
            draft.unlink()

    def paths(self) -> list[Path]:
        """The series' files, newest first."""
        return series_paths(self.folder, self._kind.name)

    def add(self, archive: Archive) -> None:
        """Writes the next archive, and deletes the oldest only once it is whole on disk."""
        older = self.paths()
        number = int(older[0].stem[-9:]) + 1 if older else 1
        self.write(self.folder / f"{self._kind.name}-{number:09}.npz", archive)
        for path in older[self._keep - 1 :]:
            path.unlink()

    def newest(self, load: Callable[[Archive], Loaded]) -> Loaded | None:
        """Loads the newest archive that is whole, or returns None if there is none at all.

        Damaged newer ones are set aside. If all are damaged, it raises DamagedError.
        """
        loaded, damaged = newest_whole(self.folder, self._kind, lambda path: load(self.read(path)))
        for path, notice in damaged.items():
            _log.warning("%s", notice)
            path.rename(path.with_suffix(".damaged"))  # so it does not count as kept
        return loaded

    def write(self, path: Path, archive: Archive) -> None:
        """Writes one archive atomically, at any path. It is `add` that numbers and prunes."""
        write_archive(path, self._kind, self._run_id, archive)

    def read(self, path: Path, arrays: bool = True) -> Archive:
        """Reads one archive, checking its format and run. `arrays=False` reads only the facts."""
        return read_archive(path, self._kind, self._run_id, arrays)

    def close(self) -> None:
        self._lock.close()


def series_paths(folder: Path, stem: str) -> list[Path]:
    """The files of a series, newest first."""
    try:
        names = patiently(folder, os.listdir)  # `glob` would take an I/O error for an empty folder
    except OSError:
        return []
    names = fnmatch.filter(names, f"{stem}-{'[0-9]' * 9}.npz")
    return [folder / name for name in sorted(names, reverse=True)]


def newest_whole(
    folder: Path,
    kind: Format,
    load: Callable[[Path], Loaded],
    damage: tuple[type[Exception], ...] = (DamagedError,),
) -> tuple[Loaded | None, dict[Path, str]]:
    """What `load` makes of a series' newest whole file, and a notice for each newer one.

    That is None for a series without files. If all are damaged, it raises DamagedError.
    """
    faults: dict[Path, Exception] = {}
    for path in series_paths(folder, kind.name):
        try:
            loaded = load(path)
        except damage as error:
            faults[path] = error
        else:
            return loaded, {one: f"{faults[one]}. Falling back to {path.name}." for one in faults}
    if faults:
        raise DamagedError("; ".join(map(str, faults.values())))
    return None, {}


def write_archive(path: Path, kind: Format, run_id: str, archive: Archive) -> None:
    """Writes one archive atomically."""
    header = {"format": kind.number, "run_id": run_id, "arrays": list(archive.arrays)}
    text = json.dumps(header | {"facts": archive.facts}).encode()
    with atomic_file(path) as file:
        np.savez(file, *archive.arrays.values(), header=np.frombuffer(text, np.uint8))


def read_archive(path: Path, kind: Format, run_id: str, arrays: bool = True) -> Archive:
    """Reads one archive of this run in today's form, and takes no lock."""

    def parse(header: dict[str, Any], members: zipfile.ZipFile) -> Archive:
        kind.check(path, header)
        if header["run_id"] != run_id:
            raise ConfigError(f"--run-dir: {path} belongs to another run")
        if not (isinstance(header["facts"], dict) and {*map(type, header["arrays"])} <= {str}):
            raise ValueError("its facts or arrays have no names")
        names = enumerate(header["arrays"] if arrays else [])
        stored = {name: _read_array(members, f"arr_{index}") for index, name in names}
        upgraded = kind.upgrade(header | {"arrays": stored})
        return Archive(upgraded["facts"], upgraded["arrays"])

    return patiently(path, functools.partial(_read, parse))


def run_id_of(path: Path) -> str:
    """The run that wrote an archive of any format. Raises DamagedError if the file is cut."""
    return patiently(path, functools.partial(_read, lambda header, _: str(header["run_id"])))


def _read_array(members: zipfile.ZipFile, name: str) -> np.ndarray:
    """Reads one member, into no more memory than it has bytes.

    `np.load` would allocate whatever a damaged shape asks for, and where that is too little, stop
    short of the member's end, which is where its CRC-32 is checked.
    """
    entry = members.getinfo(f"{name}.npy")
    if entry.compress_type != zipfile.ZIP_STORED or entry.compress_size != entry.file_size:
        raise ValueError(f"{name} is compressed")
    with members.open(entry) as member:
        if npy.read_magic(member) != (1, 0):
            raise ValueError(f"{name} has an unknown version")
        shape, _, dtype = npy.read_array_header_1_0(member, _MAX_DESCRIPTION)
        stored = entry.file_size - member.tell()
        if dtype.kind not in "biufc" or math.prod(shape) * dtype.itemsize != stored:
            raise ValueError(f"{name} has {stored} bytes for shape {shape} of {dtype}")
        member.seek(0)
        return npy.read_array(member)


def _read(parse: Callable[[dict[str, Any], zipfile.ZipFile], Loaded], path: Path) -> Loaded:
    """Gives `parse` an archive's header and members. Any error but one of I/O is damage."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as members:
            if sum(one.compress_size for one in members.infolist()) > file.seek(0, os.SEEK_END):
                raise ValueError("its arrays are larger than the file")
            return parse(json.loads(_read_array(members, "header").tobytes()), members)
    except (ConfigError, MemoryError):
        raise
    except Exception as error:  # zipfile and NumPy raise many kinds for bad bytes
        # zipfile reports an I/O error in the table of contents as a bad file.
        cause = error.__context__ if isinstance(error, zipfile.BadZipFile) else error
        if isinstance(cause, OSError) and cause.errno not in _OF_DAMAGE:
            raise cause from None
        raise DamagedError(f"{path} is damaged ({error})") from None


def add_prefix(prefix: str, arrays: dict[str, Value]) -> dict[str, Value]:
    """Puts `prefix/` before each name, so that several groups of arrays fit in one archive."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def strip_prefix(prefix: str, arrays: dict[str, Value]) -> dict[str, Value]:
    """Selects the names that start with `prefix/`, and strips it: the inverse of `add_prefix`."""
    start = f"{prefix}/"
    return {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}
