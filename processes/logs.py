"""Where a process's log goes."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from pathlib import Path

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
_run: ContextVar[object | None] = ContextVar("run", default=None)
_package, _log = logging.getLogger("qtroupe"), logging.getLogger(__name__)
_changing = threading.Lock()
_callers_settings: list[tuple[int, bool]] = []  # once for each open `logging_to`, of any thread


@contextlib.contextmanager
def separate_log() -> Iterator[None]:
    """Keeps this block's records and handlers apart from those of other runs in this process."""
    token = _run.set(object())
    try:
        yield
    finally:
        _run.reset(token)


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Sends qtroupe's log to `handler` within this block, and closes the handler afterwards."""
    if run := _run.get():
        handler.addFilter(lambda _: _run.get() is run)
    with _changing:
        _callers_settings.extend(_callers_settings[:1] or [(_package.level, _package.propagate)])
        _package.setLevel(logging.DEBUG)
        _package.propagate = False  # or a root logger that an environment sets up repeats it
        # A new list, since another thread may be going through the old one.
        _package.handlers = [*_package.handlers, handler]
    try:
        yield
    finally:
        with _changing:
            _package.handlers = [one for one in _package.handlers if one is not handler]
            level, propagate = _callers_settings.pop()
            if not _callers_settings:
                _package.setLevel(level)
                _package.propagate = propagate
        handler.close()


def in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    """Starts a daemon thread, whose records go to the log of the run that starts it."""
    thread = threading.Thread(target=copy_context().run, args=[function, *arguments], daemon=True)
    thread.start()
    return thread


def timestamped_handler(path: Path | None = None) -> logging.Handler:
    """A log handler that writes lines with the time, to a file or else to standard error."""
    handler = _FileLog(path) if path else logging.StreamHandler()
    handler.setFormatter(_FORMAT)
    return handler


def append_to_log(path: Path, text: bytes) -> None:
    """Opens the file anew each time, so that a log outlasts its deletion and a full disk."""
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(text)


class _FileLog(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._has_warned = path, False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            append_to_log(self._path, f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning("could not write to %s, and goes on without: %s", self._path, error)
