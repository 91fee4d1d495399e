"""What a command checks before it starts to make a file."""

import importlib.util
import os
from pathlib import Path

from ..core.errors import ConfigError
from ..storage.files import user_path


def require_extra(command: str, extra: str, *modules: str) -> None:
    """Raises a ConfigError that names the extra to install, if one of the modules is missing."""
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise ConfigError(f"{command} needs {missing[0]}. Install the extra qtroupe[{extra}].")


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
