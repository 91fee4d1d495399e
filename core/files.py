"""Atomic writes and format versions for everything that a run stores."""

import json
import os
from pathlib import Path
from typing import Any

from .errors import ConfigError


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~` as a shell does: where it names no home, it stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def write_atomic(path: Path, data: bytes) -> None:
    """A reader, or a crash, sees the old file or the new one and never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def check_format(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise ConfigError(
            f"{path} has format version {found}, and this qtroupe reads up to {newest}. "
            "Upgrade qtroupe to open it."
        )
