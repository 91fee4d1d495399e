"""A role's client of the coordinator: registration, heartbeats, the step budget and leaving."""

import contextlib
import logging
import math
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable

from ..core.errors import ConfigError, RunError
from ..core.experience import Weights
from ..processes.watchdog import AwakeClock
from . import messages as wire
from .messages import Orders, Outcome, Role
from .sockets import Client, RefusedError, Transport

_PROBE_SECONDS = 0.5  # for heartbeats, so that a restarted coordinator soon hears from everyone
ASK_AGAIN_SECONDS = 0.5  # for a slot
_LEAVE_SECONDS = 3.0
_LOOK_SECONDS = 0.01  # whether the role has something to tell
_LEARNER_BEAT_SECONDS = 0.2
_KEPT_NOTICES = 16
_NEVER_HEARD = (
    ". If it is running, give both the same release of qtroupe, cluster.key_file and "
    "cluster.insecure: without those keys, it answers only its own user."
)
_log = logging.getLogger(__name__)


class WarningCollector(logging.Handler):
    """A log handler that keeps a role's newest warnings, numbered.

    Heartbeats carry them to the coordinator, where the user is looking. A record of a lower level
    joins them with `extra={"notice": True}`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.newest: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING and not getattr(record, "notice", False):
            return
        number = self.newest[-1][0] + 1 if self.newest else 1
        self.newest = [*self.newest, (number, record.getMessage()[:2000])][-_KEPT_NOTICES:]


class Membership:
    """One process's part in a run, from registering with the coordinator to leaving.

    Heartbeats tell the coordinator the role's counters and addresses, and bring back `orders`: the
    run's phase and the other roles' addresses. After `patience` seconds without an answer, it gives
    up with a RunError.
    """

    def __init__(self, transport: Transport, coordinator: str, role: Role, patience: float) -> None:
        self.transport, self.coordinator = transport, coordinator
        self.role: Role = role
        self.incarnation = uuid.uuid4().hex[:16]  # names this one life of the role
        self.orders = Orders(phase="starting", addresses={})
        self.scores = role == "evaluator"  # an actor with the only environment does too
        # What heartbeats tell the coordinator. The role fills these in as it comes up.
        self.ready = False
        self.addresses: dict[str, str] = {}
        self.notices = WarningCollector()
        self.counters: Callable[[], dict[str, float]] = dict
        self.long_call: Callable[[], tuple[float, str] | None] = lambda: None
        self._patience, self._clock = patience, AwakeClock()
        self._client = Client(transport, coordinator, "the coordinator")
        # Its own, because a socket belongs to one thread.
        self._heartbeat_client = Client(transport, coordinator, "the coordinator", _PROBE_SECONDS)
        self._heard_at = self._beat_at = 0.0
        self._told = self.ready, self.addresses
        self._leaving, self._first_to_leave = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def dismissed(self) -> bool:
        """Whether this role should stop working and leave.

        Only the role that `scores` stays on while the run stops, for the final weights.
        """
        phase = self.orders.phase
        return phase == "ended" or (phase == "stopping" and not self.scores)

    def locate(self, name: str, rather: str | None = None) -> Callable[[], str]:
        """Returns a function that gives a server's current address, also after a restart.

        The server must be known by now. It gives way to the one named `rather`, while there is one.
        """
        first = self.orders.addresses[name]
        return lambda: (known := self.orders.addresses).get(rather or name, known.get(name, first))

    def register(
        self,
        config: str | None,
        index: int | None,
        cancelled: Callable[[], bool],
        own: list[str] | None = None,
    ) -> wire.Welcome | None:
        """Joins the run, waiting for the coordinator and for a free slot.

        Returns None if cancelled, or if the run is over.
        """
        request = wire.Register(
            role=self.role,
            incarnation=self.incarnation,
            pid=os.getpid(),
            host=socket.gethostname(),
            config=config,
            index=index,
            own=None if own is None else tuple(own),
        )
        told = None
        while not cancelled():
            if not self._client.busy:  # a slow coordinator must not be asked twice
                self._client.send(request)
            try:
                reply = self._client.receive((wire.Welcome, Orders, wire.Wait), ASK_AGAIN_SECONDS)
            except RefusedError as error:
                raise ConfigError(str(error)) from None
            reason = f"no coordinator at {self.coordinator} yet"
            if reply:
                self._heard_at = self._clock()
                reason = f"every {self.role} slot of the run is taken"
            if isinstance(reply, wire.Welcome):
                return reply
            if isinstance(reply, Orders):
                self.orders = reply
                break
            self._check_timeout()
            if reason != told:
                _log.info("waiting: %s", told := reason)
            self.transport.pause(ASK_AGAIN_SECONDS if reply else 0)
        return None

    def beat(self, timeout: float = 1.0) -> None:
        """Sends a heartbeat unless one is under way, and takes any new `orders` from the reply."""
        if not self._heartbeat_client.busy:
            heartbeat = wire.Heartbeat(
                incarnation=self.incarnation,
                ready=self.ready,
                addresses=self.addresses,
                notices=self.notices.newest,
                counters=self.counters(),
                long_call=self.long_call(),
            )
            self._heartbeat_client.send(heartbeat)
            self._told = heartbeat.ready, heartbeat.addresses
        if orders := self._heartbeat_client.receive(Orders, timeout):
            self.orders, self._heard_at = orders, self._clock()
            # Each line of progress needs news of the learner, however large the run.
            longest = _LEARNER_BEAT_SECONDS if self.role == "learner" else math.inf
            self._beat_at = time.monotonic() + min(orders.beat_seconds, longest)
        self._check_timeout()

    def beat_in_background(self, on_end: Callable[[], None]) -> None:
        """Starts a thread that sends the heartbeats, and calls `on_end` when the run ends.

        So a slow environment or update does not look like a dead process.
        """
        self._thread = threading.Thread(target=self._keep_beating, args=[on_end], daemon=True)
        self._thread.start()

    def claim(self, env_steps: int) -> int:
        """Asks for more of the step budget, for an actor that has taken `env_steps` steps.

        Returns the total that it may now reach.
        """
        claim = wire.Claim(incarnation=self.incarnation, env_steps=env_steps)
        grant = self._client.call(claim, wire.Grant, 2)
        return grant.env_steps if grant else env_steps

    def report(self, score: wire.Score) -> None:
        """Sends an evaluation's score, and waits until it is taken or this role is dismissed."""
        self._client.send(score)
        while not self.dismissed and self._client.receive(wire.Done, 0.2) is None:
            self._check_timeout()

    def leave(
        self,
        outcome: Outcome,
        error: str | None = None,
        weights: Weights | None = None,
        saved: bool = True,
    ) -> None:
        """Stops the heartbeats, and tells the coordinator how this role has ended.

        A learner hands over its last `weights` with it. Any thread may call it, and only the first
        call counts.
        """
        if not self._first_to_leave.acquire(blocking=False):
            return
        self._leaving.set()
        if self._thread:
            self._thread.join(2)
        message = wire.Leave(
            incarnation=self.incarnation,
            counters=self.counters(),
            outcome=outcome,
            notices=self.notices.newest,
            error=error,
            saved=saved,
            weights=weights,
        )
        # The run cannot end without its last weights. After an interrupt, it must.
        awaited = weights and outcome == "finished" and self.orders.phase == "stopping"
        patient = awaited and not self.orders.interrupted
        with contextlib.suppress(RefusedError):  # it has been replaced, so nobody waits for it
            client = Client(self.transport, self.coordinator, "the coordinator")
            client.call(message, wire.Done, self._patience if patient else _LEAVE_SECONDS)

    def _keep_beating(self, on_end: Callable[[], None]) -> None:
        while not self._leaving.is_set():
            ended = self.orders.phase == "ended"
            try:
                self._beat_or_listen()
            except Exception as error:  # the role's own thread reports it
                if not ended:
                    update = {"phase": "ended", "error": str(error)}
                    self.orders = self.orders.model_copy(update=update)
                    on_end()
                return
            if self.orders.phase == "ended" and not ended:
                on_end()

    def _beat_or_listen(self) -> None:
        """Beats if it is time or there is something to tell, and else waits a moment for news."""
        left, client = self._beat_at - time.monotonic(), self._heartbeat_client
        look = _LOOK_SECONDS * (10 if self.orders.phase == "running" else 1)
        if left <= 0 or client.busy or self._told != (self.ready, self.addresses):
            self.beat(0.2)
        elif news := client.receive(Orders, min(left + 1e-3, look)):
            self.orders = news

    def _check_timeout(self) -> None:
        if self._clock() - self._heard_at > self._patience:
            raise RunError(
                f"no answer from the coordinator at {self.coordinator} "
                f"for {self._patience:g} s (cluster.timeout)"
                + ("" if self._heard_at else _NEVER_HEARD)
            )
