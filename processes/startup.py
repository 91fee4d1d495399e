"""Makes a command's large imports quicker."""

import contextlib
import gc
from collections.abc import Iterator

from .spares import has_job


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector within this block, and exempts what exists at its end.

    What is imported lives for ever, so collecting it, now or at exit, only costs time.
    """
    gc.disable()
    try:
        yield
    finally:
        if not has_job():  # its imports are exempt already, and its exit looks for open files
            gc.freeze()
        gc.enable()
