"""The standard output and error of a supervised role, which are its log."""

import io
import sys
from typing import Any


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def drop_unwritable_output() -> None:
    """Keeps a full disk from turning a `print` of the user's into an error that ends the run."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            _Forgiving(number, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
        )
        for number in (1, 2)
    )
