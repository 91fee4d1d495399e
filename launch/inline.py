"""All roles in one thread, taking turns in a fixed order over in-process sockets.

Nothing that a role does here depends on the clock, so a seed and a step budget fix the result.
"""

import contextlib
import math

from ..configs.cluster import ClusterConfig
from ..configs.loading import dump_config
from ..coordinator.coordinator import Coordinator
from ..core.errors import RunError
from ..protocol.membership import Membership
from ..protocol.sockets import Transport
from ..tracking.run_folder import RunFolder
from .plan import Plan
from .roles.process import save
from .roles.runner import RoleContext, RoleLoop, RoleRunner
from .roles.runners import RUNNERS

_TURNS_PER_STEP = 16


class InlineRoles:
    """Runs every role in this thread: the inline counterpart of `Supervisor`."""

    def __init__(
        self, plan: Plan, coordinator: Coordinator, transport: Transport, folder: RunFolder
    ) -> None:
        self._plan, self._coordinator = plan, coordinator
        self._transport, self._folder = transport, folder
        self._cleanup = contextlib.ExitStack()
        self._loops: dict[RoleRunner, RoleLoop] = {}
        self._shards: list[RoleLoop] = []
        self._cut_short = False

    def start(self) -> None:
        """Registers and builds each role that the run needs, in the roster's order."""
        self._transport.run_servers = self._run_servers
        address = self._plan.config.cluster.coordinator
        config = dump_config(self._plan.config.model_copy(update={"cluster": ClusterConfig()}))
        for role, slots in self._coordinator.roster.slots.items():
            for index in [i for i in range(slots) if self._coordinator.needs(role, i)]:
                member = Membership(self._transport, address, role, patience=math.inf)
                welcome = member.register(config, index, cancelled=lambda: False)
                assert welcome is not None
                runner = RUNNERS[role](
                    RoleContext(self._plan, member, welcome, self._folder, self._cleanup)
                )
                member.beat()
                if (
                    member.dismissed
                ):  # the run had stopped, and lacks only the learner's last weights
                    member.leave("finished", weights=runner.last_weights())
                    continue
                loop = runner.connect()  # its peers come before it in the roster
                assert loop is not None
                self._loops[runner] = loop
                if role == "replay":
                    self._shards.append(loop)

    def step(self) -> None:
        """Exchanges heartbeats, lets dismissed roles leave, and gives the others some turns."""
        for runner in self._loops:
            runner.membership.beat()
        self._coordinator.step(0)
        for runner in [runner for runner in self._loops if runner.membership.dismissed]:
            self._leave(runner)
        try:
            for _ in range(_TURNS_PER_STEP):
                for loop in self._loops.values():
                    loop.step(0)
        except BaseException as error:
            # After a bug or a second Ctrl-C, what the roles hold may be half changed.
            self._cut_short = not isinstance(error, RunError)
            raise

    def close(self) -> None:
        with self._cleanup:
            self._shards.clear()  # so that no wait for the coordinator steps them again
            for runner in list(self._loops):
                self._leave(runner)

    def _leave(self, runner: RoleRunner) -> None:
        """Saves a role's state, if that is sound, and tells the coordinator that it has left."""
        loop = self._loops.pop(runner)
        if loop in self._shards:
            self._shards.remove(loop)
        failure = None if self._cut_short or self._coordinator.phase == "starting" else save(runner)
        outcome, error = ("failed", str(failure)) if failure else ("finished", None)
        runner.membership.leave(outcome, error, runner.last_weights())

    def _run_servers(self) -> None:
        """Gives the coordinator and replay a turn. A client calls this in place of waiting."""
        self._coordinator.serve(0)
        for shard in self._shards:
            shard.step(0)
