"""The signals that ask for a run's end or its pause, handled so that nothing stops half-way."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from .own_process import is_owned

Handlers = dict[signal.Signals, Any]
# Schedulers signal a process both directly and through its parent or group.
_DUPLICATE_SECONDS = {signal.SIGINT: 0.1, signal.SIGTERM: 1.0}
_TIDY_SECONDS = 2.0  # after a KeyboardInterrupt, for which a key that is held down raises no other
_entered: list["Interrupts"] = []
_replaced: list[Handlers] = []


class Interrupts:
    """A context manager that catches SIGINT, SIGTERM and, unless `nohup` has it ignored, SIGHUP.

    The first signal sets `caught`, for loops to check. A later SIGINT or a second SIGTERM raises
    KeyboardInterrupt at once. SIGHUP never insists, since a closing terminal sends several.
    Nor does SIGTERM in a Slurm job, which gets it as a warning, at its limit, and then SIGKILL.
    """

    def __init__(self, on_first: Callable[[], None] = lambda: None) -> None:
        self.caught = False
        self._caught_at: dict[int, float] = {}
        self._on_first, self._at_once = on_first, False
        self._calm_until = -math.inf
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
        numbers = [*_DUPLICATE_SECONDS, *[signal.SIGHUP] * hangs_up]
        self._later_handlers = self._cleanup.enter_context(handling(numbers, self._catch))
        _entered.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _entered.remove(self)
        for outer in _entered if self.caught else ():  # to which a duplicate must be no news
            outer.caught, outer._caught_at = True, self._caught_at
            outer._calm_until = self._calm_until
        self._cleanup.close()

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Makes even the first signal raise KeyboardInterrupt, in a block with nothing to save."""
        self._at_once = True
        try:
            if self.caught:
                raise KeyboardInterrupt
            yield
        finally:
            self._at_once = False

    def settle(self) -> None:
        """Lets no further signal raise, since all that is left is to say what was saved."""
        self._calm_until = math.inf

    def ignore_for_good(self) -> None:
        """For a process about to exit, whose status a late signal would replace."""
        self.settle()
        self._later_handlers.update(dict.fromkeys(self._later_handlers, signal.SIG_IGN))

    def _catch(self, number: int, _: object) -> None:
        now, first = time.monotonic(), not self.caught
        self.caught = True
        self._caught_at.setdefault(number, now)
        if first and not self._at_once:
            self._on_first()
            return
        times = self._caught_at
        since = min(times.values()) if number == signal.SIGINT else times[number]
        by_slurm = number == signal.SIGTERM and "SLURM_JOB_ID" in os.environ
        patience = None if by_slurm else _DUPLICATE_SECONDS.get(signal.Signals(number))
        if now > self._calm_until and (first or (patience and now - since > patience)):
            self._calm_until = now + _TIDY_SECONDS
            raise KeyboardInterrupt


@contextlib.contextmanager
def pausing(
    groups: Callable[[], list[int]],
    by: signal.Signals = signal.SIGSTOP,
    on_continue: Callable[[float], None] = lambda _: None,
) -> Iterator[None]:
    """Passes Ctrl-Z on to these process groups, and continues them when this process goes on.

    `on_continue` gets the length of the pause.
    """

    def send(number: signal.Signals) -> None:
        for group in groups():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)

    def pause(*_: object) -> None:
        started = time.monotonic()
        send(by)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        try:
            signal.raise_signal(signal.SIGTSTP)  # returns after `fg`, `bg` or SIGCONT
        finally:
            signal.signal(signal.SIGTSTP, pause)
            send(signal.SIGCONT)
            on_continue(time.monotonic() - started)

    stoppable = signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL
    with handling([signal.SIGTSTP] * stoppable, pause):
        yield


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
    shielded = bool(_replaced) and is_owned()
    while _replaced:
        _restore(_replaced.pop())
    if shielded:
        signal.signal(signal.SIGINT, lambda *_: None)


os.register_at_fork(after_in_child=_restore_in_fork)
