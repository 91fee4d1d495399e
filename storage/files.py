"""Patient reads, atomic writes, whole lines, locks, and the folder of a user's own state."""

import contextlib
import fcntl
import json
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from ..core.errors import ConfigError, RunError
from ..processes.private_files import private

Read = TypeVar("Read")
_RETRY_SECONDS = (0.05, 0.5, 1.5)
_BLOCK_BYTES = 2**20
_LONGEST_LINE = 2**17
_SHARED_BASE = Path("/tmp")  # not TMPDIR, which differs between one user's jobs
_ANSWERS = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)


class UnreadableError(RunError):
    """The disk or the network does not deliver a file, whose contents may well be whole."""


class BusyError(ConfigError):
    """A folder cannot be locked, because a live process holds it."""


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~` as a shell does: where it names no home, it stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def patiently(path: Path, read: Callable[[Path], Read]) -> Read:
    """Calls `read(path)`, and again after an I/O error, such as a stale handle of NFS.

    An error that lasts is an UnreadableError. That of a missing or forbidden file is left as it is.
    """
    pauses = list(_RETRY_SECONDS)
    while True:
        try:
            return read(path)
        except _ANSWERS:
            raise
        except OSError as error:
            if not pauses:
                raise UnreadableError(
                    f"cannot read {path}: {error.strerror or error}. It is left as it is, so try "
                    "again. If the disk has lost it, delete it."
                ) from None
        time.sleep(pauses.pop(0))


def read_bytes(path: Path) -> bytes:
    """A stored file's contents, read `patiently`."""
    return patiently(path, Path.read_bytes)


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file, which replaces `path` once the block has ended without error.

    A reader, a crash or a full disk leaves the old file or the new one, and never a part.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    # The new name must be on disk before the caller removes an older file.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_atomic(path: Path, data: bytes) -> None:
    with atomic_file(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    """Writes indented JSON atomically. NaN and infinity are refused."""
    write_atomic(path, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def read_lines(path: Path, start: int = 0) -> Iterator[bytes]:
    """A file's lines with their ends, read a block at a time. From a `start`, the later ones."""

    def read(path: Path) -> list[bytes]:
        with path.open("rb") as file:
            file.seek(place)
            return file.readlines(_BLOCK_BYTES)

    place = start
    while lines := patiently(path, read):
        yield from lines[0 < start == place :]
        if not lines[-1].endswith(b"\n"):  # whose rest, if it comes, is no line of its own
            return
        place += sum(map(len, lines))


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


def lock_folder(folder: Path) -> BinaryIO:
    """Creates and locks a folder, or raises BusyError.

    The lock holds until the result is closed or the process ends, however it ends.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = private((folder / ".lock").open("ab"))
    except OSError as error:
        raise ConfigError(f"--run-dir: cannot write to {folder}: {error}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise BusyError(f"{folder} is in use by another process") from None
    return lock


def is_locked(folder: Path) -> bool:
    """Whether a live process holds a folder's lock. It needs no right to write."""
    try:
        with (folder / ".lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def state_folder() -> Path:
    """`$XDG_STATE_HOME/qtroupe`, or a folder in `/tmp` for a user who cannot have that.

    It keeps the user's own key and the record of their runs, and is created if need be. A folder
    that belongs to someone else is never used.
    """
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    usual = (base if base.is_absolute() else user_path("~/.local/state")) / "qtroupe"
    for folder in (usual, _SHARED_BASE / f"qtroupe-user-{os.geteuid()}"):
        with contextlib.suppress(OSError):
            if folder.is_absolute():  # `~` stays as it is for a user with no home
                folder.mkdir(0o700, parents=True, exist_ok=True)
                found = folder.resolve() if folder is usual else folder  # /tmp's link is anyone's
                if found.lstat().st_uid == os.geteuid() and not is_private(found):
                    found.chmod(0o700)
                if is_private(found):
                    return folder
    raise ConfigError(f"{usual} should be a folder for you alone. Set XDG_STATE_HOME to move it.")


def is_private(folder: Path) -> bool:
    """Whether it is a folder of this user's, and no link, that nobody else can enter."""
    try:
        facts = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(facts.st_mode) and facts.st_uid == os.geteuid() and not facts.st_mode & 0o77
