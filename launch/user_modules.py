"""Where `my_module` in `my_module:MyEnv-v0` is looked for."""

import os
import sys
from pathlib import Path


def find_user_modules() -> None:
    """Makes modules in the working directory importable.

    It comes last on the path, so that a user's `random.py` shadows nothing.
    """
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def child_environment() -> dict[str, str]:
    """The variables for a process that should find the same modules, such as a script's own."""
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"}
