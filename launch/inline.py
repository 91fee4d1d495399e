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
from .roles.runner import Place, Seat, Worker
from .roles.runners import SEATS

_TURNS_PER_STEP = 16


class InlineRoles:
    def __init__(
        self, plan: Plan, coordinator: Coordinator, transport: Transport, folder: RunFolder
    ) -> None:
        self._plan, self._coordinator = plan, coordinator
        self._transport, self._folder = transport, folder
        self._cleanup = contextlib.ExitStack()
        self._workers: dict[Seat, Worker] = {}
        self._shards: list[Worker] = []
        self._cut_short = False

    def start(self) -> None:
        self._transport.run_servers = self._run_servers
        address = self._plan.config.cluster.coordinator
        config = dump_config(self._plan.config.model_copy(update={"cluster": ClusterConfig()}))
        for role, slots in self._coordinator.roster.slots.items():
            for index in [i for i in range(slots) if self._coordinator.needs(role, i)]:
                me = Membership(self._transport, address, role, patience=math.inf)
                welcome = me.register(config, index, cancelled=lambda: False)
                assert welcome is not None
                seat = SEATS[role](Place(self._plan, me, welcome, self._folder, self._cleanup))
                me.beat()
                if me.dismissed:  # the run had stopped, and lacks only the learner's last weights
                    me.leave("finished", weights=seat.last_weights())
                    continue
                worker = seat.connect()  # its peers come before it in the roster
                assert worker is not None
                self._workers[seat] = worker
                if role == "replay":
                    self._shards.append(worker)

    def step(self) -> None:
        for seat in self._workers:
            seat.membership.beat()
        self._coordinator.step(0)
        for seat in [seat for seat in self._workers if seat.membership.dismissed]:
            self._leave(seat)
        try:
            for _ in range(_TURNS_PER_STEP):
                for worker in self._workers.values():
                    worker.step(0)
        except BaseException as error:
            # After a bug or a second Ctrl-C, what the roles hold may be half changed.
            self._cut_short = not isinstance(error, RunError)
            raise

    def close(self) -> None:
        with self._cleanup:
            self._shards.clear()  # so that no wait for the coordinator steps them again
            for seat in list(self._workers):
                self._leave(seat)

    def _leave(self, seat: Seat) -> None:
        worker = self._workers.pop(seat)
        if worker in self._shards:
            self._shards.remove(worker)
        failure = None if self._cut_short or self._coordinator.phase == "starting" else save(seat)
        outcome, error = ("failed", str(failure)) if failure else ("finished", None)
        seat.membership.leave(outcome, error, seat.last_weights())

    def _run_servers(self) -> None:
        self._coordinator.serve(0)
        for shard in self._shards:
            shard.step(0)
