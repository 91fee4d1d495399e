"""All roles in one thread, taking turns in a fixed order over in-process sockets.

Nothing that a role does here depends on the clock, so a seed and a step budget fix the result.
"""

import contextlib
import logging
import math
import time

from ..coordinator.coordinator import NOTICE_SECONDS
from ..coordinator.roster import role_name
from ..core.errors import ConfigError, RunError
from ..processes.watchdog import StuckError, raising_if_stuck
from ..protocol.membership import Membership
from ..roles.place import Place, Work
from .preflight.memory import MemoryWatch, run_bytes
from .role_process import WAIT_SECONDS, RoleRunner
from .session import Session

_ADDRESS = "inproc://coordinator"
_TURNS_PER_STEP = 16
_log = logging.getLogger(__name__)


class Inline(Session):
    """Runs every role, and all of the user's code, in this thread."""

    name = "inline"
    starts_roles = inline = True

    def _prepare(self) -> str:
        if self.config.learner.count > 1:
            raise ConfigError("learner.count: an inline run has one process, so it must be 1")
        self._clock = lambda: 0.0  # nobody falls silent, and a breakpoint is no stall
        self._roles: dict[RoleRunner, tuple[str, Work]] = {}
        self._shards: list[RoleRunner] = []
        self._half_changed: set[RoleRunner] = set()
        self._notice_at: float | None = None
        return _ADDRESS

    def _run_roles(self) -> None:
        self._transport.run_servers = self._run_servers
        memory = MemoryWatch(sum(run_bytes(self._plan, inline=True).values()), "the inline run")
        with contextlib.ExitStack() as ending:
            ending.callback(self._close, resources := contextlib.ExitStack())
            ending.callback(self._leave_all)
            with memory, raising_if_stuck(self._cluster.timeout, self._look):
                if self._goes_on():
                    self._start(resources)
                while self._goes_on():
                    self._step()

    def _start(self, resources: contextlib.ExitStack) -> None:
        """Registers and builds each role that the run needs. Its peers come before it."""
        folders = self._folder.checkpoints, self._folder.policies
        for role, slots in self._coordinator.roster.slots.items():
            slots *= role != "relay"  # in one process, weights travel without a copy
            for index in [i for i in range(slots) if self._coordinator.needs(role, i)]:
                member = Membership(self._transport, _ADDRESS, role, math.inf)
                welcome = member.register(None, index, cancelled=lambda: False)
                assert welcome is not None
                place = Place(self._plan, member, welcome, *folders, resources, timed=False)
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
            with raising_if_stuck(self._cluster.timeout), self._progress.speaking(self.name):
                resources.close()
        except StuckError as error:  # all is saved, so the run has not failed
            _log.warning("%s", error)
