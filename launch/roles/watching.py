"""What ends a role's process when its main thread does not come back."""

import contextlib
import faulthandler
import logging
import math
import threading
from collections.abc import Callable, Iterator

from ...processes import own_process as children
from ...processes.watchdog import IMPORT_SECONDS, StuckError, Watchdog
from ...protocol.membership import Membership

_log = logging.getLogger(__name__)


class Deadline:
    """Ends a role that should stop, but is still inside a call.

    A role that `holds_state` gets none: it takes the time that it needs to finish and save.
    """

    def __init__(self, holds_state: bool) -> None:
        self._lifted = threading.Event()
        if holds_state:
            self.lift()

    def start(self, status: int) -> None:
        threading.Thread(target=self._enforce, args=[status], daemon=True).start()

    def lift(self) -> None:
        self._lifted.set()

    def _enforce(self, status: int) -> None:
        if not self._lifted.wait(children.EXIT_SECONDS):
            children.exit_now(status)


@contextlib.contextmanager
def watching(member: Membership, timeout: float, beat: Callable[[], None] | None) -> Iterator[None]:
    """Ends the process as crashed if a call in this block is stuck.

    `beat` is for the `Pulse` of a supervisor, which takes over where the watchdog cannot look.
    """
    if member.role == "replay":  # it runs no user code, and a slow disk is no reason to lose it
        timeout = math.inf

    def give_up(error: StuckError) -> None:
        _log.debug("%s", error)
        member.leave("crashed", str(error), saved=False)
        children.exit_now(1)

    def on_look() -> None:
        # Native code that holds the GIL stops every thread of ours, but not faulthandler's.
        if beat:
            beat()
        elif timeout < math.inf:
            limit = timeout if member.ready else max(timeout, IMPORT_SECONDS)
            faulthandler.dump_traceback_later(min(limit + 2, 1e9), exit=True, file=2)

    try:
        with Watchdog(timeout, give_up, on_look) as watchdog:
            member.long_call = lambda: watchdog.under_way
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()
