"""Where a process's log goes."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s")


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Sends qtroupe's log to `handler` within this block, and closes the handler afterwards."""
    logger = logging.getLogger("qtroupe")
    former = logger.level, logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # some environments set up the root logger, which would repeat it all
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(former[0])
        logger.propagate = former[1]
        handler.close()


def timestamped_handler(path: Path | None = None, level: int = logging.DEBUG) -> logging.Handler:
    """A log handler that writes lines with the time, to a file or else to standard error."""
    handler = logging.FileHandler(path, encoding="utf-8") if path else logging.StreamHandler()
    handler.setFormatter(_FORMAT)
    handler.setLevel(level)
    return handler
