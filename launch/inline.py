"""All roles in one thread, taking turns in a fixed order over in-process sockets.

Nothing that a role does here depends on the clock, so a seed and a step budget fix the result.
"""

import contextlib
import logging
import math
import time

from ..configs.schema import Config
from ..coordinator.coordinator import NOTICE_SECONDS, Coordinator
from ..coordinator.roster import role_name
from ..core.errors import ConfigError, RunError
from ..core.spec import EnvSpec
from ..processes.watchdog import StuckError, raising_if_stuck
from ..protocol.membership import Membership
from ..roles.place import Place, Plan, Work
from ..tracking.run_folder import RunFolder
from .launchers import GoesOn, Launcher
from .memory_watch import MemoryWatch
from .preflight.memory import run_bytes
from .preflight.preflight import preflight
from .runner import WAIT_SECONDS, RoleRunner

_TURNS_PER_STEP = 16
_log = logging.getLogger(__name__)


class Inline(Launcher):
    """Runs every role, and all of the user's code, in this thread."""

    name = "inline"

    def run(self, plan: Plan, coordinator: Coordinator, folder: RunFolder, goes_on: GoesOn) -> None:
        self._coordinator, self._transport.run_servers = coordinator, self._run_servers
        memory = MemoryWatch(sum(self.expected_memory(plan).values()), "the inline run")
        with contextlib.ExitStack() as ending:
            ending.callback(self._close, resources := contextlib.ExitStack())
            ending.callback(self._leave_all)
            with memory, raising_if_stuck(self.cluster.timeout, self._look):
                if goes_on():
                    self._start(plan, folder, resources)
                while goes_on():
                    self._step()

    def calling_user_code(self, speaker: str) -> contextlib.AbstractContextManager[None]:
        """In this process, since the run goes on to use what the user's modules have started."""
        return self._progress.speaking(speaker)

    def preflight(self, config: Config, stored: EnvSpec | None) -> Plan:
        return preflight(config, imports_algorithm=True, stored=stored)

    def expected_memory(self, plan: Plan) -> dict[str, float]:
        return run_bytes(plan, inline=True)

    def announce(self, folder: RunFolder) -> None:
        """Nobody outside this process can reach the coordinator."""
        with contextlib.suppress(OSError):
            folder.contact.unlink()  # of an earlier start that was killed

    def _prepare(self, config: Config) -> None:
        if config.learner.count > 1:
            raise ConfigError("learner.count: an inline run has one process, so it must be 1")
        self._meet_at("inproc://coordinator")
        self.clock = lambda: 0.0  # nobody falls silent, and a breakpoint is no stall
        self._roles: dict[RoleRunner, tuple[str, Work]] = {}
        self._shards: list[RoleRunner] = []
        self._half_changed: set[RoleRunner] = set()
        self._notice_at: float | None = None

    def _start(self, plan: Plan, folder: RunFolder, resources: contextlib.ExitStack) -> None:
        """Registers and builds each role that the run needs. Its peers come before it."""
        for role, slots in self._coordinator.roster.slots.items():
            slots *= role != "relay"  # in one process, weights travel without a copy
            for index in [i for i in range(slots) if self._coordinator.needs(role, i)]:
                member = Membership(self._transport, self.cluster.coordinator, role, math.inf)
                welcome = member.register(None, index, cancelled=lambda: False)
                assert welcome is not None
                place = Place(
                    plan, member, welcome, folder.checkpoints, folder.policies, resources, False
                )
                with self._progress.speaking(name := role_name(role, index, slots)):
                    self._add(name, RoleRunner(place))
                resources.callback(setattr, self._progress, "speaker", name)  # for their closing

    def _add(self, name: str, runner: RoleRunner) -> None:
        runner.member.beat()
        if runner.member.dismissed:  # the run had stopped, and lacks only the last weights
            runner.member.leave("finished", weights=runner.place.last_weights())
            return
        work = runner.connect()
        assert work is not None
        self._roles[runner] = name, work
        if runner.member.role == "replay":
            self._shards.append(runner)

    def _step(self) -> None:
        """Exchanges heartbeats, lets dismissed roles leave, and gives the others some turns."""
        self._coordinator.discount_pause(self._progress.take_debugger_seconds())
        for runner in self._roles:
            runner.member.beat()
        self._coordinator.step(0)
        for runner in [runner for runner in self._roles if runner.member.dismissed]:
            self._leave(runner)
        if self._interrupts.caught and self._coordinator.stop_reason:
            for runner in self._roles:  # short turns, as the last evaluation is timed
                self._take_turn(runner, WAIT_SECONDS)
            return
        for _ in range(_TURNS_PER_STEP):
            for runner in self._roles:
                if self._interrupts.caught:
                    return
                self._take_turn(runner)

    def _take_turn(self, runner: RoleRunner, timeout: float = 0) -> None:
        former = self._progress.speaker
        self._progress.speaker, work = self._roles[runner]
        try:
            work.step(timeout)
        except BaseException as error:
            # A bug, a stuck call or a second Ctrl-C has cut it short.
            if isinstance(error, StuckError) or not isinstance(error, RunError):
                self._half_changed.add(runner)
            raise
        finally:
            self._progress.speaker = former

    def _run_servers(self) -> None:
        """Gives the coordinator and replay a turn. A client calls this in place of waiting."""
        self._coordinator.serve(0)
        for shard in self._shards:
            self._take_turn(shard)

    def _look(self) -> None:
        """Says what the main thread is too busy to say. It runs in the watchdog's thread."""
        if self._interrupts.caught:
            self._notice_at = self._notice_at or time.monotonic() + NOTICE_SECONDS
            if time.monotonic() > self._notice_at:
                self._notice_at = math.inf
                _log.warning("waiting to finish and save. Interrupting again gives that up.")

    def _leave(self, runner: RoleRunner) -> None:
        """Saves a role's state, if that is sound, and tells the coordinator that it has left."""
        name, _ = self._roles.pop(runner)
        self._shards = [shard for shard in self._shards if shard is not runner]
        sound = runner not in self._half_changed
        with self._progress.speaking(name):
            failure = runner.save() if sound and self._coordinator.phase != "starting" else None
        outcome, error = ("failed", str(failure)) if failure else ("finished", None)
        runner.member.leave(outcome, error, runner.place.last_weights(), sound and not failure)

    def _leave_all(self) -> None:
        self._shards = []  # so that no wait for the coordinator steps them again
        for runner in list(self._roles):
            self._leave(runner)

    def _close(self, resources: contextlib.ExitStack) -> None:
        try:
            with raising_if_stuck(self.cluster.timeout), self._progress.speaking(self.name):
                resources.close()
        except StuckError as error:  # all is saved, so the run has not failed
            _log.warning("%s", error)
