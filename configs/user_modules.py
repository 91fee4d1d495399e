"""Where `my_module` in `my_module:MyEnv-v0` is looked for."""

import os
import sys
from pathlib import Path

from .import_paths import STRANGERS_FOLDER


def find_user_modules() -> None:
    """Makes modules in the working directory importable, unless it is a stranger's run.

    It comes last on the path, so that a user's `random.py` shadows nothing.
    """
    if str(Path.cwd()) not in (*sys.path, os.environ.get(STRANGERS_FOLDER)):
        sys.path.append(str(Path.cwd()))
