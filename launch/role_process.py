"""The thin process around a role: register, work until dismissed, and say how it ended."""

import contextlib
import logging
import os
import signal
import threading
import time
import traceback

from ..configs.loading import dump_config
from ..configs.schema import Config, StopConfig
from ..core.errors import ConfigError, RunError
from ..protocol.membership import Membership
from ..protocol.messages import Role, Welcome
from ..protocol.sockets import Transport
from .interrupts import Interrupts
from .logs import logging_to, stamped
from .plan import make_plan
from .run_folder import RunFolder
from .workers import Seat, Worker

WAIT_SECONDS = 0.02  # the longest that a role goes without looking at its orders
_EXIT_SECONDS = 7.0  # after an interrupt, for a role that is stuck in its environment
_log = logging.getLogger(__name__)


def run_role(
    role: Role, config: Config, folder: RunFolder | None, index: int | None, lifeline: int | None
) -> None:
    """`lifeline` is a pipe from the supervisor, which also keeps this process's log."""
    if lifeline is not None:
        threading.Thread(target=_exit_with_supervisor, args=[lifeline], daemon=True).start()
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(logging_to(stamped()))
        interrupts = cleanup.enter_context(Interrupts(_exit_soon))
        transport = cleanup.enter_context(Transport())
        membership = Membership(transport, config.cluster.coordinator, role, config.cluster.timeout)
        welcome = membership.register(dump_config(config), index, lambda: interrupts.caught)
        if welcome:
            if folder and lifeline is None:
                cleanup.enter_context(logging_to(stamped(folder.log_of(role, welcome.index))))
            _log.info("%s %d joined the run at %s", role, welcome.index, membership.coordinator)
            _take_part(config, membership, welcome, interrupts, cleanup)
        if interrupts.caught:
            raise KeyboardInterrupt
        if membership.orders.error:
            raise RunError(f"the run failed: {membership.orders.error}")
        _log.info("the run has ended")


def describe_error(error: BaseException) -> str:
    """Our own errors explain themselves. Any other is a bug, which needs its traceback."""
    if isinstance(error, ConfigError | RunError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()


def _take_part(
    config: Config,
    membership: Membership,
    welcome: Welcome,
    interrupts: Interrupts,
    cleanup: contextlib.ExitStack,
) -> None:
    membership.beat_in_background()
    seat, worker = None, None
    outcome, problem = "interrupted", None
    try:
        config = config.model_copy(update={"stop": StopConfig.model_validate(welcome.stop)})
        seat = Seat(make_plan(config, welcome.spec), membership, welcome, cleanup)
        while not (membership.dismissed or interrupts.caught):
            worker = worker or seat.connect()
            _work(worker if membership.orders.phase != "starting" else None)
        outcome = "interrupted" if interrupts.caught else "finished"
    except Exception as error:
        outcome = "misconfigured" if isinstance(error, ConfigError) else "failed"
        problem = describe_error(error)
        raise
    finally:
        membership.leave(outcome, problem, seat.last_weights() if seat else None)


def _work(worker: Worker | None) -> None:
    if worker:
        worker.step(WAIT_SECONDS)
    else:
        time.sleep(WAIT_SECONDS)


def _exit_soon() -> None:
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [130])
    timer.daemon = True
    timer.start()


def _exit_with_supervisor(lifeline: int) -> None:
    os.read(lifeline, 1)  # returns when the supervisor's end closes, however it died
    os.killpg(
        os.getpid(), signal.SIGKILL
    )  # our own group, with whatever the environments have started
