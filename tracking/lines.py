"""Reads and appends to the files of a run that grow line by line."""

import json
import os
from pathlib import Path
from typing import BinaryIO

from ..processes.private_files import private
from ..storage.files import patiently

_LONGEST_LINE = 2**17


def read_lines(path: Path, last_bytes: int | None = None) -> tuple[list[bytes], bool]:
    """A file's lines, or those in its `last_bytes`, and whether they are all of them."""

    def read(path: Path) -> tuple[list[bytes], bool]:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - last_bytes)) if last_bytes else 0
            return file.read().split(b"\n")[bool(start) :], not start

    return patiently(path, read)


def open_lines(path: Path) -> BinaryIO:
    """Opens a file of JSON lines for appending. Half a line at its end is dropped."""
    file = private(path.open("ab+", buffering=0))
    start = file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_LINE))
    whole, newline, rest = file.read().rpartition(b"\n")
    try:
        json.loads(rest)
    except (ValueError, RecursionError):
        file.truncate(start + len(whole + newline))
    else:  # some editors save no last newline
        file.write(b"\n")
    return file


def append_whole(file: BinaryIO, data: bytes) -> None:
    """Appends all of `data` or nothing, since a part would spoil the next entry too."""
    end = file.seek(0, os.SEEK_END)
    if file.write(data) != len(data):
        file.truncate(end)
        raise OSError("the disk is full")
