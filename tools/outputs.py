"""Checks and safe writing for the files that commands make from finished runs."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import ConfigError, RunError
from ..core.files import user_path


def require_extra(command: str, extra: str, *modules: str) -> None:
    """Raises a ConfigError that names the extra to install, if one of the modules is missing."""
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise ConfigError(f"{command} needs {missing[0]}. Install the extra qtroupe[{extra}].")


def check_output(option: str, path: Path, *suffixes: str) -> Path:
    """Checks an output path's suffix and folder, and returns it with `~` expanded.

    Call it before the work, which may take long.
    """
    path = user_path(path)
    if path.suffix.lower() not in suffixes or not path.parent.is_dir() or path.is_dir():
        raise ConfigError(
            f"{option}: {path} should be a {' or '.join(suffixes)} file in a folder that exists"
        )
    return path


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path, whose file replaces `path` once the block has ended without error.

    It is `atomic_file` for libraries that want a name: an earlier file stands until the new one is
    whole.
    """
    draft = path.absolute().with_name(f".draft-{os.getpid()}{path.suffix.lower()}")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        raise RunError(f"could not write {path}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)
