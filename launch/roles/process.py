"""The thin process around a role: register, work until dismissed, save, and say how it ended."""

import contextlib
import logging
import os
import signal
import threading
import time
import traceback
from pathlib import Path

from ...configs.loading import dump_config
from ...configs.schema import Config, StopConfig
from ...core.errors import ConfigError, CrashError, RunError
from ...core.files import BusyError
from ...protocol.membership import Membership
from ...protocol.messages import Orders, Outcome, Role, Welcome
from ...tracking.run_folder import RunFolder
from ..addresses import open_transport
from ..interrupts import Interrupts
from ..logs import logging_to, timestamped_handler
from ..memory import check_fits, process_bytes
from ..plan import make_plan
from ..startup import gc_paused
from .learner_runner import torchrun_rank
from .runner import RoleContext, RoleRunner
from .runners import RUNNERS

WAIT_SECONDS = 0.02  # the longest that a role goes without looking at its orders
_EXIT_SECONDS = 7.0  # for a role that should stop, but is stuck in its environment or a collective
_ORDERS_SECONDS = 1.0
_NICENESS = 5
_log = logging.getLogger(__name__)


class _Deadline:
    """Ends the process if its main thread does not come back."""

    def __init__(self) -> None:
        self._lifted = threading.Event()

    def start(self, status: int) -> None:
        threading.Thread(target=self._enforce, args=[status], daemon=True).start()

    def lift(self) -> None:
        """Saving takes as long as it takes. A second signal skips it."""
        self._lifted.set()

    def _enforce(self, status: int) -> None:
        if not self._lifted.wait(_EXIT_SECONDS):
            os._exit(status)


def run_role(
    role: Role, config: Config, folder: RunFolder | None, index: int | None, lifeline: int | None
) -> None:
    """Takes part in a run. `lifeline` is a pipe from a supervisor, which also keeps the log."""
    if lifeline is not None:
        threading.Thread(target=_exit_with_supervisor, args=[lifeline], daemon=True).start()
        if role != "learner":  # so that the others share a CPU with one another, not with it
            os.nice(_NICENESS)
    elif role == "learner" and index is None:
        index = torchrun_rank(config.learner.count)
    deadline = _Deadline()
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(logging_to(timestamped_handler()))
        interrupts = cleanup.enter_context(Interrupts(lambda: deadline.start(130)))
        transport = cleanup.enter_context(open_transport(config.cluster))
        member = Membership(transport, config.cluster.coordinator, role, config.cluster.timeout)
        cleanup.enter_context(logging_to(member.notices))
        welcome = member.register(
            dump_config(config, only_given=True), index, lambda: interrupts.caught
        )
        if welcome:
            member.beat_in_background(on_end=lambda: deadline.start(_status(member.orders)))
            folder = folder or RunFolder(Path("runs", welcome.run_id))
            if lifeline is None:
                cleanup.enter_context(
                    logging_to(timestamped_handler(folder.log_of(role, welcome.index)))
                )
            _log.info("%s %d joined the run at %s", role, welcome.index, member.coordinator)
            config = config.model_copy(update={"stop": StopConfig.model_validate(welcome.stop)})
            _take_part(config, member, welcome, folder, interrupts, deadline, cleanup)
        if member.orders.error and not interrupts.caught:
            raise RunError(f"the run cannot go on: {member.orders.error}")
        if interrupts.caught or member.orders.interrupted:
            raise KeyboardInterrupt
        _log.info("the run has ended")


def describe_error(error: BaseException) -> str:
    """An error as text: ours explain themselves, and any other gets its traceback."""
    if isinstance(error, ConfigError | RunError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()


def _take_part(
    config: Config,
    member: Membership,
    welcome: Welcome,
    folder: RunFolder,
    interrupts: Interrupts,
    deadline: _Deadline,
    cleanup: contextlib.ExitStack,
) -> None:
    runner = loop = failure = None
    worked = False
    try:
        plan = make_plan(config, welcome.facts)
        check_fits(plan, {member.role: process_bytes(plan)[member.role]}, welcome.resumed)
        with gc_paused():
            runner = RUNNERS[member.role](RoleContext(plan, member, welcome, folder, cleanup))
        while not (member.dismissed or interrupts.caught):
            loop = loop or runner.connect()
            if loop and member.orders.phase != "starting":
                worked = True
                loop.step(WAIT_SECONDS)
            else:
                time.sleep(WAIT_SECONDS)
    except CrashError as error:
        # At a run's end, another learner may hear of it first.
        time.sleep(_ORDERS_SECONDS)
        failure = None if member.dismissed or interrupts.caught else error
    except Exception as error:
        failure = error
    deadline.lift()
    # After a bug, what the role holds may be half changed.
    if runner and worked and isinstance(failure, RunError | None):
        failure = save(runner) or failure
    outcome = _outcome(failure, config, member.role) or (
        "interrupted" if interrupts.caught else "finished"
    )
    member.leave(
        outcome, failure and describe_error(failure), runner.last_weights() if runner else None
    )
    if failure:
        raise failure


def save(runner: RoleRunner) -> RunError | None:
    try:
        runner.save()
    except OSError as error:
        return RunError(f"could not save its last state, so a resume starts from before: {error}")
    return None


def _status(orders: Orders) -> int:
    return 1 if orders.error else 130 if orders.interrupted else 0


def _outcome(failure: Exception | None, config: Config, role: Role) -> Outcome | None:
    if failure is None:
        return None
    tolerated = config.env.on_error == "restart" and role in ("actor", "evaluator")
    if isinstance(failure, CrashError | BusyError) or (tolerated and isinstance(failure, RunError)):
        return "crashed"
    return "misconfigured" if isinstance(failure, ConfigError) else "failed"


def _exit_with_supervisor(lifeline: int) -> None:
    """Ends the role with its supervisor, where the kernel does not: see `Lifeline`."""
    os.read(lifeline, 1)  # returns when the supervisor's end closes, however it died
    os.killpg(os.getpid(), signal.SIGKILL)  # our own group, with whatever the environments started
