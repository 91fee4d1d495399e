"""Checks on what a user's code returns, with errors that name the code and the fault."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..configs.import_paths import ImportPath, import_for
from ..core.errors import ConfigError
from ..processes.user_code import OwnDirectory

_OUR_FOLDERS = (
    *("actors", "agents", "configs", "core", "evaluation", "games"),
    *("launch", "learner", "processes", "roles", "storage", "tools"),
)
_LIBRARIES = {"contextlib.py", "importlib", "pydantic", "torch"}


def check_shape(source: str, result: Any, *shapes: tuple[int, ...], axes: str = "") -> Any:
    """Returns `result` if it is an array or a tensor with one of the shapes."""
    if getattr(result, "shape", None) not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(map(tuple, shapes)))
        meaning = f" ({axes})" if axes else ""
        raise ConfigError(
            f"{source} should give a tensor of shape {wanted}{meaning}, not {describe(result)}"
        )
    return result


def check_leading(source: str, columns: Any, leading: tuple[int, ...], axes: str) -> None:
    """Checks that `columns` is a dict of arrays or tensors whose shapes begin with `leading`."""
    if not isinstance(columns, dict):
        raise ConfigError(f"{source} should give a dict of named tensors, not {describe(columns)}")
    for name, column in columns.items():
        if getattr(column, "shape", ())[: len(leading)] != leading:
            raise ConfigError(
                f"{source}: the shape of {name} should begin with {list(leading)} ({axes}), "
                f"and it is {describe(column)}"
            )


def check_pair(source: str, result: Any) -> None:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ConfigError(f"{source} should give (outputs, state), not {describe(result)}")


def state_shape_of(network: object) -> tuple[int, ...] | None:
    """The shape of one player's recurrent state, or None for a network without memory."""
    shape = getattr(network, "state_shape", None)
    return tuple(shape) if shape else None


def describe(result: Any) -> str:
    return str(list(result.shape)) if hasattr(result, "shape") else type(result).__name__


class _LocatedError(ConfigError):
    """An error that shows the user's part of its traceback already."""


@contextlib.contextmanager
def blaming(key: str, path: ImportPath, failure: str = "could not be built") -> Iterator[None]:
    """Turns an exception into a `ConfigError` that names the setting and the user's lines."""
    try:
        if not path.built_in:
            import_for(key, path.id, path.module)
        # A part starts where importing its module led, and its own moves concern no other.
        with OwnDirectory(path.module), OwnDirectory(path.id):
            yield
    except _LocatedError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = traceback.format_list([one for one in frames if _is_users(one.filename)])
        reason = f"{key}: {path.id} {failure}: {type(error).__name__}: {error}"
        reason = str(error) if isinstance(error, ConfigError) else reason
        raise _LocatedError(f"{reason}\n{''.join(lines)}".rstrip()) from error


def _is_users(filename: str) -> bool:
    """Whether a frame is worth showing: any but those of qtroupe and of the libraries below it."""
    file, package = Path(filename), Path(__file__).parents[1]
    ours = any(package / name in file.parents for name in _OUR_FOLDERS)
    return not (ours or _LIBRARIES.intersection(file.parts) or filename.startswith("<frozen"))
