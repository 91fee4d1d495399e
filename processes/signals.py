"""Signal handlers that last for a block, and that the forks of user code do not inherit."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import children

Handlers = dict[signal.Signals, Any]
_replaced: list[Handlers] = []


@contextlib.contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Callable[..., None]) -> Iterator[Handlers]:
    """Gives these signals to `handler`, and yields who gets them back. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield {}
        return
    former: Handlers = {number: signal.signal(number, handler) for number in numbers}
    _replaced.append(former)
    try:
        yield former
    finally:
        del _replaced[-1:]
        _restore(former)


def _restore(handlers: Handlers) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


def _restore_in_fork() -> None:
    """Otherwise `multiprocessing` could not terminate a worker, and would wait for it for ever."""
    # Ctrl-C reaches a whole group, and a run may need these forks until it has saved.
    shielded = bool(_replaced) and children.is_owned()
    while _replaced:
        _restore(_replaced.pop())
    if shielded:
        signal.signal(signal.SIGINT, lambda *_: None)


os.register_at_fork(after_in_child=_restore_in_fork)
