"""Keeps our locks, pipes and sockets out of the forks that user code makes.

Python closes them at `exec`, but a worker of `multiprocessing` is a fork without one. It would keep
a run locked, and hide the death of its parent from whoever waits for that.
"""

import contextlib
import os
import socket
import tempfile
import weakref
from typing import IO, Any, BinaryIO, TypeVar

File = TypeVar("File", bound=IO[Any] | socket.socket)
_files: weakref.WeakSet[IO[Any] | socket.socket] = weakref.WeakSet()


def private(file: File) -> File:
    """Returns this file or socket, which from now on is the null device in any fork."""
    _files.add(file)
    return file


def scratch_file() -> BinaryIO:
    """A private file without a name or a buffer. Where it can, it lies in memory and on no disk."""
    if hasattr(os, "memfd_create"):
        return private(open(os.memfd_create("qtroupe"), "r+b", buffering=0))  # noqa: PTH123
    return private(tempfile.TemporaryFile(buffering=0))


def _let_go() -> None:
    # Not closed, since its object would later close whichever file had got the same number.
    with contextlib.suppress(OSError), open(os.devnull, "r+b") as nothing:  # noqa: PTH123
        for file in list(_files):
            with contextlib.suppress(OSError, ValueError):  # it is closed
                os.dup2(nothing.fileno(), file.fileno(), inheritable=False)
    _files.clear()


os.register_at_fork(after_in_child=_let_go)
