"""How a command prints its result."""

import json
import os
from collections.abc import Callable
from typing import Any


def printer(as_json: bool) -> Callable[[Any, Callable[[Any], str]], None]:
    """Keeps standard output for the function that it returns, which prints a command's result.

    All else goes to standard error, so what environments print, from C too, cannot get into it.
    """
    output = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    return lambda result, as_text: print(
        json.dumps(result) if as_json else as_text(result), file=output, flush=True
    )
