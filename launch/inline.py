"""All roles in one thread, taking turns in a fixed order over in-process sockets.

Nothing that a role does here depends on the clock, so a seed and a step budget fix the result.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable

from ..configs.cluster import ClusterConfig
from ..configs.loading import dump_config
from ..coordinator.coordinator import NOTICE_SECONDS, Coordinator
from ..core.errors import RunError
from ..processes.interrupts import Interrupts
from ..processes.watchdog import StuckError, raising_if_stuck
from ..protocol.membership import Membership
from ..protocol.sockets import Transport
from ..roles.place import Place, Plan, Work
from ..tracking.run_folder import RunFolder
from .memory_watch import MemoryWatch
from .preflight.memory import run_bytes
from .runner import WAIT_SECONDS, RoleRunner

_TURNS_PER_STEP = 16
_log = logging.getLogger(__name__)


class InlineRoles:
    """Runs every role in this thread: the inline counterpart of `Supervisor`."""

    def __init__(
        self,
        plan: Plan,
        coordinator: Coordinator,
        transport: Transport,
        folder: RunFolder,
        interrupts: Interrupts,
    ) -> None:
        self._plan, self._coordinator = plan, coordinator
        self._transport, self._folder = transport, folder
        self._cleanup = contextlib.ExitStack()
        self._loops: dict[RoleRunner, Work] = {}
        self._shards: list[Work] = []
        self._interrupts = interrupts
        self._half_changed: set[Work] = set()
        self._memory = MemoryWatch(sum(run_bytes(plan, inline=True).values()), "the inline run")
        self._notice_at: float | None = None

    def run(self, after_step: Callable[[], bool]) -> None:
        with self._memory, raising_if_stuck(self._plan.config.cluster.timeout, self._look):
            if after_step():
                self._start()
            while after_step():
                self.step()

    def process_groups(self) -> list[int]:
        return []

    def _look(self) -> None:
        """Says what the main thread is too busy to say. It runs in the watchdog's thread."""
        if self._interrupts.caught:
            self._notice_at = self._notice_at or time.monotonic() + NOTICE_SECONDS
            if time.monotonic() > self._notice_at:
                self._notice_at = math.inf
                _log.warning("waiting to finish and save. Interrupting again gives that up.")

    def _start(self) -> None:
        """Registers and builds each role that the run needs, in the roster's order."""
        self._transport.run_servers = self._run_servers
        address = self._plan.config.cluster.coordinator
        config = dump_config(self._plan.config.model_copy(update={"cluster": ClusterConfig()}))
        for role, slots in self._coordinator.roster.slots.items():
            slots *= role != "relay"  # in one process, weights travel without a copy
            for index in [i for i in range(slots) if self._coordinator.needs(role, i)]:
                member = Membership(self._transport, address, role, patience=math.inf)
                welcome = member.register(config, index, cancelled=lambda: False)
                assert welcome is not None
                folders = self._folder.checkpoints, self._folder.policies
                place = Place(self._plan, member, welcome, *folders, self._cleanup, timed=False)
                runner = RoleRunner(place)
                member.beat()
                if (
                    member.dismissed
                ):  # the run had stopped, and lacks only the learner's last weights
                    member.leave("finished", weights=runner.place.last_weights())
                    continue
                loop = runner.connect()  # its peers come before it in the roster
                assert loop is not None
                self._loops[runner] = loop
                if role == "replay":
                    self._shards.append(loop)

    def step(self) -> None:
        """Exchanges heartbeats, lets dismissed roles leave, and gives the others some turns."""
        for runner in self._loops:
            runner.member.beat()
        self._coordinator.step(0)
        for runner in [runner for runner in self._loops if runner.member.dismissed]:
            self._leave(runner)
        if self._interrupts.caught and self._coordinator.stop_reason:
            for loop in self._loops.values():  # short turns, as the last evaluation is timed
                self._take_turn(loop, WAIT_SECONDS)
            return
        for _ in range(_TURNS_PER_STEP):
            for loop in self._loops.values():
                if self._interrupts.caught:
                    return
                self._take_turn(loop)

    def _take_turn(self, loop: Work, timeout: float = 0) -> None:
        try:
            loop.step(timeout)
        except BaseException as error:
            # A bug, a stuck call or a second Ctrl-C has cut it short.
            if isinstance(error, StuckError) or not isinstance(error, RunError):
                self._half_changed.add(loop)
            raise

    def close(self) -> None:
        try:
            self._shards.clear()  # so that no wait for the coordinator steps them again
            for runner in list(self._loops):
                self._leave(runner)
        finally:
            self._close_environments()

    def _close_environments(self) -> None:
        try:
            with raising_if_stuck(self._plan.config.cluster.timeout):
                self._cleanup.close()
        except StuckError as error:  # all is saved, so the run has not failed
            _log.warning("%s", error)

    def _leave(self, runner: RoleRunner) -> None:
        """Saves a role's state, if that is sound, and tells the coordinator that it has left."""
        loop = self._loops.pop(runner)
        if loop in self._shards:
            self._shards.remove(loop)
        sound = loop not in self._half_changed
        failure = runner.save() if sound and self._coordinator.phase != "starting" else None
        outcome, error = ("failed", str(failure)) if failure else ("finished", None)
        runner.member.leave(outcome, error, runner.place.last_weights(), sound and not failure)

    def _run_servers(self) -> None:
        """Gives the coordinator and replay a turn. A client calls this in place of waiting."""
        self._coordinator.serve(0)
        for shard in self._shards:
            self._take_turn(shard)
