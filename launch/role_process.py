"""The thin process around a role: register, work until dismissed, save, and say how it ended.

`RoleRunner` is the part that an inline run shares.
"""

import contextlib
import faulthandler
import functools
import importlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..configs.changes import own_overrides, with_run_settings
from ..configs.import_paths import find_user_modules
from ..configs.loading import Overrides, Source, config_for_roles, load_config, parse_config
from ..configs.run import StopConfig
from ..configs.schema import Config
from ..core import seeds
from ..core.errors import ConfigError, CrashError, RunError, describe_error
from ..processes.child import fork_spares
from ..processes.interrupts import Interrupts
from ..processes.logs import logging_to, timestamped_handler
from ..processes.machine import keep_freed_memory
from ..processes.own_process import exit_now, exit_soon, gc_paused, lower_priority
from ..processes.watchdog import IMPORT_SECONDS, StuckError, Watchdog
from ..protocol.membership import Membership
from ..protocol.messages import Orders, Outcome, Role, Welcome
from ..roles.addresses import open_transport
from ..roles.place import Building, Place, Work
from ..storage.files import BusyError
from ..tracking.resumption import open_place
from ..tracking.run_folder import RunFolder
from .plan import make_plan
from .preflight.memory import MemoryWatch, check_fits, check_open_files, process_bytes

WAIT_SECONDS = 0.02  # the longest that a role goes without looking at its orders
_PACKAGES = {"replay": "replay", "learner": "learner", "evaluator": "evaluation"}
_STATEFUL_ROLES = ("replay", "learner")
_PLAYING_ROLES = ("actor", "evaluator")
_ORDERS_SECONDS = 1.0
_NICENESS = 5
_log = logging.getLogger(__name__)


def run_by_hand(
    role: Role, source: Source, overrides: Overrides, run_dir: Path | None, index: int | None
) -> None:
    """The command of a role, as a user, Compose or Slurm starts it."""
    find_user_modules()
    folder = RunFolder(run_dir) if run_dir else None
    config, own = role_settings(source, overrides, folder)
    check_open_files(config, role)
    if role == "learner" and index is None:
        index = _torchrun_rank(config.learner.count)
    with logging_to(timestamped_handler()):
        _RoleProcess(role, config, supervised=False).run(folder, index, own)


def run_supervised(config_file: int, role: Role, index: int, run_dir: str) -> None:
    """The job of a supervisor's child. Its outputs reach the terminal, so they are the user's."""
    folder = RunFolder(Path(run_dir))
    with logging_to(timestamped_handler(folder.log_of(role, index))):
        try:
            find_user_modules()
            config = parse_config(os.pread(config_file, os.fstat(config_file).st_size, 0).decode())
            _RoleProcess(role, config, supervised=True).run(folder, index, None)
        except Exception as error:
            _log.error("%s", describe_error(error))
            sys.exit(2 if isinstance(error, ConfigError) else 1)


def role_settings(
    source: Source, overrides: Overrides, folder: RunFolder | None
) -> tuple[Config, list[str]]:
    """A role's config, and the user's own part of it, which alone must agree with a resumed run."""
    try:
        config = load_config(source, overrides)
    except ConfigError:  # the overrides may fit only the preset that the run began with
        config = open_place(source, overrides, folder)[0]
    return config, own_overrides(source, overrides)


class RoleRunner:
    """Runs a role's builder: the slow first stage at once, and the rest in `connect`."""

    def __init__(self, place: Place) -> None:
        self.place, self.member = place, place.member
        self.work: Work | None = None
        role = self.member.role
        self._building = _builder(role)(place)
        seeds.seed_global_generators(seeds.role_seed(place.config.seed, role, place.welcome.lease))
        next(self._building)

    def connect(self) -> Work | None:
        """The role's work, or None while it still waits for its peers."""
        if self.work is None:
            try:
                next(self._building)
            except StopIteration as built:
                self.work = built.value
                self.member.counters = functools.partial(_counters, built.value, time.monotonic())
                self.member.ready = True
        return self.work

    def save(self) -> RunError | None:
        """Stores whatever a successor needs, or returns what went wrong."""
        try:
            if self.work:
                self.work.save()
        except OSError as error:
            problem = "could not save its last state, so a resume starts from before"
            return RunError(f"{problem}: {error}")
        return None


def _counters(work: Work, ready_at: float) -> dict[str, float]:
    own = work.counters()
    cpu_seconds = time.process_time() + own.get("cpu_seconds", 0)
    return own | {"cpu_seconds": cpu_seconds, "clock": time.monotonic() - ready_at}


def _builder(role: Role) -> Callable[[Place], Building[Work]]:
    """Imports only this role's package, so that a role without torch stays without."""
    module = importlib.import_module(f"qtroupe.{_PACKAGES.get(role, 'actors')}.role")
    build = getattr(module, f"build_{role}")
    if role != "learner":
        return build
    # It is made of an actor's parts and replay's, which the learner may not import.
    from .demonstration_table import DemonstrationTable

    return functools.partial(build, tabulate=lambda *given: DemonstrationTable(*given).sample)


class _RoleProcess:
    """This process's time in a run."""

    def __init__(self, role: Role, config: Config, supervised: bool) -> None:
        if role == "actor":
            fork_spares(config.actors.workers)
        if role == "learner":
            keep_freed_memory()
        self._config, self._supervised = config, supervised
        # Once it should stop, a role has a few seconds to come out of a call. One that holds state
        # takes the time that it needs to finish and save.
        self._no_deadline = threading.Event()
        if role in _STATEFUL_ROLES:
            self._no_deadline.set()
        self._cleanup, cluster = contextlib.ExitStack(), config.cluster
        self._interrupts = Interrupts(lambda: exit_soon(130, self._no_deadline))
        transport = self._cleanup.enter_context(open_transport(cluster))
        self._member = Membership(transport, cluster.coordinator, role, cluster.timeout)

    def run(self, folder: RunFolder | None, index: int | None, own: list[str] | None) -> None:
        """Takes part in the run. Raises unless that has finished."""
        member, interrupts, cleanup = self._member, self._interrupts, self._cleanup
        with interrupts, cleanup:
            cleanup.enter_context(logging_to(member.notices))
            given = None if self._supervised else config_for_roles(self._config)
            if welcome := member.register(given, index, lambda: interrupts.caught, own):
                member.beat_in_background(
                    on_end=lambda: exit_soon(_status(member.orders), self._no_deadline)
                )
                folder = folder or RunFolder(Path("runs", welcome.run_id))
                if not self._supervised:
                    log = folder.log_of(member.role, welcome.index)
                    cleanup.enter_context(logging_to(timestamped_handler(log)))
                address = member.coordinator
                _log.info("%s %d joined the run at %s", member.role, welcome.index, address)
                self._take_part(welcome, folder)
            if member.orders.error and not interrupts.caught:
                raise RunError(f"the run cannot go on: {member.orders.error}")
            if interrupts.caught or member.orders.interrupted:
                raise KeyboardInterrupt
            _log.info("the run has ended")

    def _take_part(self, welcome: Welcome, folder: RunFolder) -> None:
        member, interrupts, config = self._member, self._interrupts, self._config
        if welcome.config:
            config = with_run_settings(config, welcome.config)
        config = config.model_copy(update={"stop": StopConfig.model_validate(welcome.stop)})
        runner = failure = None
        worked = saved = False
        try:
            try:
                plan = make_plan(config, welcome.facts)
                expected = process_bytes(plan)[member.role]
                check_fits(plan, {member.role: expected}, welcome.resumed)
                with MemoryWatch(expected) as memory, self._watching():
                    with gc_paused():
                        folders = folder.checkpoints, folder.policies
                        place = Place(plan, member, welcome, *folders, self._cleanup, timed=True)
                        runner = RoleRunner(place)
                    if member.role in ("learner", "inference"):
                        memory.accept_present_use()
                    # Not earlier, or on a busy machine the start would take three times as long.
                    if self._supervised and _gives_way(member.role, config):
                        lower_priority(_NICENESS)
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
            self._no_deadline.set()
            # After a bug, what the role holds may be half changed.
            if runner and worked and isinstance(failure, RunError | None):
                with self._watching():  # a long save is no stall
                    problem = runner.save()
                saved, failure = not problem, problem or failure
        except KeyboardInterrupt:
            member.leave("interrupted", saved=saved or not worked)
            if worked and not saved and member.role in _STATEFUL_ROLES:
                raise RunError("interrupted again, so its last state was not saved") from None
            raise
        outcome = _outcome(failure, interrupts.caught, config, member.role)
        weights = runner.place.last_weights() if runner else None
        member.leave(outcome, failure and describe_error(failure), weights, saved or not worked)
        # An environment's `close` may hang too.
        exit_soon(1 if failure else 130 if interrupts.caught else _status(member.orders))
        if failure:
            raise failure

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Has a stuck call in this block end the process, by the supervisor if there is one."""
        member, timeout = self._member, self._config.cluster.timeout
        if member.role == "replay":  # it runs no user code, and a slow disk is no reason to lose it
            timeout = math.inf

        def give_up(error: StuckError) -> None:
            _log.debug("%s", error)
            member.leave("crashed", str(error), saved=False)
            exit_now(1)

        def guard_the_watchdog() -> None:
            # Native code that holds the GIL stops every thread of ours, but not faulthandler's.
            limit = timeout if member.ready else max(timeout, IMPORT_SECONDS)
            faulthandler.dump_traceback_later(min(limit + 2, 1e9), exit=True, file=2)

        watchdog = Watchdog(timeout)
        if not self._supervised:
            watchdog = Watchdog(timeout, give_up, guard_the_watchdog)
        member.long_call = lambda: watchdog.under_way
        try:
            with watchdog:
                yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def _gives_way(role: Role, config: Config) -> bool:
    """Whether it shares a CPU with the other roles before it shares the learner's.

    An evaluator that keeps to a share of the CPUs does not, so that its scores come sooner.
    """
    return role != "learner" and not (role == "evaluator" and config.evaluation.cpu_share)


def _torchrun_rank(count: int) -> int | None:
    """The learner's slot, if `torchrun` started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if (started := int(os.environ["WORLD_SIZE"])) != count:
        raise ConfigError(f"learner.count is {count}, but torchrun started {started} processes")
    return int(os.environ["RANK"])


def _status(orders: Orders) -> int:
    return 1 if orders.error else 130 if orders.interrupted else 0


def _outcome(failure: Exception | None, signalled: bool, config: Config, role: Role) -> Outcome:
    if failure is None:
        return "interrupted" if signalled else "finished"
    tolerated = config.env.on_error == "restart" and role in _PLAYING_ROLES
    if isinstance(failure, CrashError | BusyError) or (tolerated and isinstance(failure, RunError)):
        return "crashed"
    return "misconfigured" if isinstance(failure, ConfigError) else "failed"
