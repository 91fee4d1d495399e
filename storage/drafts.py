"""A command's output, all or nothing: it is written as hidden drafts, and then moved into place."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ..core.errors import ConfigError, RunError
from ..processes.interrupts import handling
from .files import user_path

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def check_output(option: str, path: Path, *suffixes: str) -> Path:
    """Checks an output path's suffix and folder, and returns it with `~` expanded.

    Call it before the work, which may take long.
    """
    path = user_path(path)
    try:
        fits = path.suffix.lower() in suffixes and path.parent.is_dir() and not path.is_dir()
    except OSError as error:
        raise ConfigError(f"{option}: cannot write {path}: {error.strerror}") from None
    if not fits:
        raise ConfigError(
            f"{option}: {path} should be a {' or '.join(suffixes)} file in a folder that exists"
        )
    if not os.access(path.parent, os.W_OK):
        raise ConfigError(f"{option}: cannot write {path}: its folder is read-only")
    return path


@contextlib.contextmanager
def drafts(*paths: Path, new: Collection[Path] = ()) -> Iterator[list[Path]]:
    """Yields a path to write in place of each of these, and publishes all when the block ends.

    After an error or an interrupt, nothing has changed. Those in `new` may not exist already.
    """
    for path in filter(os.path.lexists, new):
        raise ConfigError(f"cannot write {path}: File exists")
    with contextlib.ExitStack() as cleanup:
        # Libraries choose their format by the suffix.
        moves = {
            cleanup.enter_context(draft_folder(path)) / f"draft{path.suffix.lower()}": path
            for path in paths
        }
        with writing(*paths):
            yield list(moves)
            publish(moves, new)


@contextlib.contextmanager
def writing(*paths: Path) -> Iterator[None]:
    """Turns an OSError within this block into a RunError that names the output."""
    try:
        yield
    except OSError as error:
        names = ", ".join(map(str, paths[:3])) + "…" * (len(paths) > 3)
        raise RunError(f"could not write {names}: {error.strerror or error}") from None


@contextlib.contextmanager
def draft_folder(path: Path) -> Iterator[Path]:
    """A hidden folder on the file system that `path` will be on. It goes when the block ends."""
    home = next(filter(os.path.exists, path.absolute().parents))
    with contextlib.ExitStack() as cleanup:
        try:
            with signals_deferred():
                folder = tempfile.TemporaryDirectory(prefix=".qtroupe-draft-", dir=home)
                cleanup.callback(signals_deferred()(folder.cleanup))
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None
        yield Path(folder.name)


def publish(moves: Mapping[Path, Path], new: Collection[Path] = ()) -> None:
    """Moves each draft, a file or a folder, to its path. If one move fails, all are undone.

    Raises FileExistsError if a path in `new` is taken, even by a process that publishes right now.
    """
    with signals_deferred(), contextlib.ExitStack() as undo:
        for draft, path in moves.items():
            for folder in [one for one in reversed(path.parents) if not one.exists()]:
                folder.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, folder)
            if path in new and draft.is_dir():
                path.mkdir()
                undo.callback(_remove_if_empty, path)
            elif path in new:
                path.touch(exist_ok=False)
                undo.callback(path.unlink, missing_ok=True)
            elif len(moves) > 1 and (path.is_symlink() or path.is_file()):
                undo.callback(path.rename(draft.with_name(f"{draft.name}.former")).replace, path)
            undo.callback(draft.replace(path).replace, draft)
        undo.pop_all()


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Makes Ctrl-C, SIGTERM and SIGHUP take effect only when this short block has ended."""
    caught: list[int] = []
    try:
        with handling(_STOPS, lambda number, _: caught.append(number)):
            yield
    finally:
        for number in dict.fromkeys(caught):
            signal.raise_signal(number)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
