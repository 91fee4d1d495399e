"""Checks on what a user's code returns, with errors that name the code and the fault."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError
from ..core.import_paths import ImportPath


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


def describe(result: Any) -> str:
    return str(list(result.shape)) if hasattr(result, "shape") else type(result).__name__


@contextlib.contextmanager
def blaming(key: str, path: ImportPath, failure: str = "could not be built") -> Iterator[None]:
    """Turns an exception into a `ConfigError` that names the setting, with its traceback."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = traceback.format_list([one for one in frames if _is_users(one.filename)])
        reason = f"{type(error).__name__}: {error}"
        raise ConfigError(
            f"{key}: {path.id} {failure}: {reason}\n{''.join(lines)}".rstrip()
        ) from error


def _is_users(filename: str) -> bool:
    """Whether a frame is worth showing: any but those of qtroupe and of torch."""
    folders = Path(filename).parents
    package = Path(__file__).parents[1]
    ours = any(package / name in folders for name in ("actors", "agents", "launch", "learner"))
    return not (ours or "torch" in Path(filename).parts or filename == contextlib.__file__)
