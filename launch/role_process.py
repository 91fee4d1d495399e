"""The thin process around a role: register, work until dismissed, save, and say how it ended."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ..configs.changes import own_overrides, with_run_settings
from ..configs.loading import Overrides, Source, dump_config, load_config
from ..configs.schema import Config, StopConfig
from ..core.errors import ConfigError, CrashError, RunError, describe_error
from ..processes.interrupts import Interrupts
from ..processes.lifeline import exit_with_parent
from ..processes.logs import logging_to, timestamped_handler
from ..processes.machine import keep_freed_memory
from ..processes.own_process import gc_paused
from ..processes.pulse import beater
from ..processes.spares import fork_spares
from ..processes.stacks import write_stacks_to
from ..protocol.membership import Membership
from ..protocol.messages import Orders, Outcome, Role, Welcome
from ..roles.addresses import open_transport
from ..roles.place import Place
from ..storage.files import BusyError
from ..tracking.resumption import open_place
from ..tracking.run_folder import RunFolder
from .memory_watch import MemoryWatch
from .plan import make_plan
from .preflight.memory import check_fits, process_bytes
from .preflight.open_files import check_open_files
from .roles.niceness import give_way_to_learner, gives_way
from .roles.output import drop_unwritable_output
from .roles.watching import Deadline, watching
from .runner import WAIT_SECONDS, RoleRunner

_STATEFUL_ROLES = ("replay", "learner")
_PLAYING_ROLES = ("actor", "evaluator")
_ORDERS_SECONDS = 1.0
_log = logging.getLogger(__name__)


def role_settings(
    source: Source, overrides: Overrides, folder: RunFolder | None, supervised: bool
) -> tuple[Config, list[str] | None]:
    """The role's config, and the user's own part of it, which alone must agree with a resumed run.

    A `supervised` role reads the run's very config, so it has no own part.
    """
    try:
        config = load_config(source, overrides)
    except ConfigError:  # the overrides may fit only the preset that the run began with
        config = open_place(source, overrides, folder)[0]
    return config, None if supervised else own_overrides(source, overrides)


def run_role(
    role: Role,
    config: Config,
    folder: RunFolder | None,
    index: int | None,
    lifeline: int | None,
    pulse: int | None,
    own: list[str] | None = None,
) -> None:
    """Takes part in a run. `lifeline` and `pulse` are a supervisor's, which also keeps the log.

    `own` is what the user's own file and command set.
    """
    supervised = lifeline is not None
    if not supervised:
        check_open_files(config, role)
    deadline = Deadline(holds_state=role in _STATEFUL_ROLES)
    with contextlib.ExitStack() as cleanup:
        if role == "actor":
            fork_spares(config.actors.workers)
        if role == "learner":
            keep_freed_memory()
        if lifeline is not None:
            write_stacks_to(sys.stderr.fileno())
            drop_unwritable_output()
            exit_with_parent(lifeline)
        elif role == "learner" and index is None:
            index = _torchrun_rank(config.learner.count)
        cleanup.enter_context(logging_to(timestamped_handler()))
        interrupts = cleanup.enter_context(Interrupts(lambda: deadline.start(130)))
        transport = cleanup.enter_context(open_transport(config.cluster))
        member = Membership(transport, config.cluster.coordinator, role, config.cluster.timeout)
        cleanup.enter_context(logging_to(member.notices))
        welcome = member.register(
            dump_config(config, only_given=True), index, lambda: interrupts.caught, own
        )
        if welcome:
            member.beat_in_background(on_end=lambda: deadline.start(_status(member.orders)))
            folder = folder or RunFolder(Path("runs", welcome.run_id))
            if not supervised:
                cleanup.enter_context(
                    logging_to(timestamped_handler(folder.log_of(role, welcome.index)))
                )
            _log.info("%s %d joined the run at %s", role, welcome.index, member.coordinator)
            if welcome.config:
                config = with_run_settings(config, welcome.config)
            config = config.model_copy(update={"stop": StopConfig.model_validate(welcome.stop)})
            beat = None if pulse is None else beater(pulse)
            _take_part(config, member, welcome, folder, interrupts, deadline, cleanup, beat)
        if member.orders.error and not interrupts.caught:
            raise RunError(f"the run cannot go on: {member.orders.error}")
        if interrupts.caught or member.orders.interrupted:
            raise KeyboardInterrupt
        _log.info("the run has ended")


def _take_part(
    config: Config,
    member: Membership,
    welcome: Welcome,
    folder: RunFolder,
    interrupts: Interrupts,
    deadline: Deadline,
    cleanup: contextlib.ExitStack,
    beat: Callable[[], None] | None,
) -> None:
    runner = failure = None
    worked = saved = False
    try:
        try:
            plan = make_plan(config, welcome.facts)
            expected = process_bytes(plan)[member.role]
            check_fits(plan, {member.role: expected}, welcome.resumed)
            with MemoryWatch(expected) as memory, watching(member, config.cluster.timeout, beat):
                with gc_paused():
                    folders = folder.checkpoints, folder.policies
                    runner = RoleRunner(Place(plan, member, welcome, *folders, cleanup, timed=True))
                if member.role in ("learner", "inference"):
                    memory.accept_present_use()
                if beat and gives_way(member.role, config):
                    give_way_to_learner()
                while not (member.dismissed or interrupts.caught):
                    if (work := runner.connect()) and member.orders.phase != "starting":
                        worked = True
                        work.step(WAIT_SECONDS)
                    else:
                        time.sleep(WAIT_SECONDS)
                if runner.work:
                    runner.work.wind_down()
        except CrashError as error:
            # At a run's end, another learner may hear of it first.
            time.sleep(_ORDERS_SECONDS)
            failure = None if member.dismissed or interrupts.caught else error
        except Exception as error:
            # A signal to a whole group or job also ends an environment's own processes.
            excused = interrupts.caught and member.role in _PLAYING_ROLES
            failure = None if excused else error
        deadline.lift()
        # After a bug, what the role holds may be half changed.
        if runner and worked and isinstance(failure, RunError | None):
            with watching(member, config.cluster.timeout, beat):  # a long save is no stall
                problem = runner.save()
            saved, failure = not problem, problem or failure
    except KeyboardInterrupt:
        member.leave("interrupted", saved=saved or not worked)
        if worked and not saved and member.role in _STATEFUL_ROLES:
            raise RunError("interrupted again, so its last state was not saved") from None
        raise
    outcome = _outcome(failure, config, member.role) or (
        "interrupted" if interrupts.caught else "finished"
    )
    weights = runner.place.last_weights() if runner else None
    member.leave(outcome, failure and describe_error(failure), weights, saved or not worked)
    status = 1 if failure else 130 if interrupts.caught else _status(member.orders)
    Deadline(holds_state=False).start(status)  # an environment's `close` may hang too
    if failure:
        raise failure


def _torchrun_rank(count: int) -> int | None:
    """The learner's slot, if `torchrun` started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if (started := int(os.environ["WORLD_SIZE"])) != count:
        raise ConfigError(f"learner.count is {count}, but torchrun started {started} processes")
    return int(os.environ["RANK"])


def _status(orders: Orders) -> int:
    return 1 if orders.error else 130 if orders.interrupted else 0


def _outcome(failure: Exception | None, config: Config, role: Role) -> Outcome | None:
    if failure is None:
        return None
    tolerated = config.env.on_error == "restart" and role in _PLAYING_ROLES
    if isinstance(failure, CrashError | BusyError) or (tolerated and isinstance(failure, RunError)):
        return "crashed"
    return "misconfigured" if isinstance(failure, ConfigError) else "failed"
