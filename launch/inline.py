"""All roles in one thread, taking turns in a fixed order over in-process sockets.

Nothing that a role does here depends on the clock, so a seed and a step budget fix the result.
"""

import contextlib

from ..configs.loading import dump_config
from ..protocol.membership import Membership
from ..protocol.sockets import Transport
from .coordinator import Coordinator
from .plan import Plan
from .workers import Seat, Worker

_TURNS_PER_STEP = 16


class InlineRoles:
    def __init__(
        self, plan: Plan, coordinator: Coordinator, transport: Transport, address: str
    ) -> None:
        self._plan, self._coordinator = plan, coordinator
        self._transport, self._address = transport, address
        self._cleanup = contextlib.ExitStack()
        self._seats: list[Seat] = []
        self._workers: dict[Seat, Worker] = {}
        self._replay: Worker | None = None

    def start(self) -> None:
        self._transport.run_servers = self._run_servers
        config = dump_config(self._plan.config)
        for role, slots in self._coordinator.roster.slots.items():
            for index in range(slots):
                membership = Membership(self._transport, self._address, role, patience=float("inf"))
                welcome = membership.register(config, index, cancelled=lambda: False)
                assert welcome is not None
                seat = Seat(self._plan, membership, welcome, self._cleanup)
                self._seats.append(seat)
                membership.beat()
                worker = seat.connect()  # its peers come before it in the roster
                assert worker is not None
                self._workers[seat] = worker
                self._replay = self._replay or worker

    def step(self) -> None:
        for seat in self._seats:
            seat.membership.beat()
        self._coordinator.step(0)
        for seat in [seat for seat in self._seats if seat.membership.dismissed]:
            self._leave(seat)
        for _ in range(_TURNS_PER_STEP):
            for seat in self._seats:
                self._workers[seat].step(0)

    def close(self) -> None:
        with self._cleanup:
            for seat in list(self._seats):
                self._leave(seat)

    def _leave(self, seat: Seat) -> None:
        self._seats.remove(seat)
        seat.membership.leave("finished", weights=seat.last_weights())

    def _run_servers(self) -> None:
        self._coordinator.serve(0)
        if self._replay:
            self._replay.step(0)
