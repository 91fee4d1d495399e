"""Where `my_module` in `my_module:MyEnv-v0` is looked for."""

import sys
from pathlib import Path


def find_user_modules() -> None:
    """Makes modules in the working directory importable.

    It comes last on the path, so that a user's `random.py` shadows nothing.
    """
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
