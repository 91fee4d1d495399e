"""What every role has in a run, and the steps by which it comes up."""

import contextlib
import logging
import time
from dataclasses import dataclass
from typing import Protocol

from ..core import seeds
from ..core.experience import Weights
from ..launch.plan import Plan
from ..protocol.membership import Membership
from ..protocol.messages import Welcome
from ..protocol.sockets import Server
from ..storage.archive import ArchiveSeries
from ..tracking.run_folder import RunFolder
from .addresses import listen

WEIGHTS = "learner-0"
_log = logging.getLogger(__name__)


class RoleLoop(Protocol):
    """A role at work, such as an actor or a replay server: it is stepped until the run ends."""

    def step(self, timeout: float) -> None: ...

    def counters(self) -> dict[str, float]: ...


@dataclass(frozen=True)
class RoleContext:
    """What a role has once the coordinator has welcomed it."""

    plan: Plan
    membership: Membership
    welcome: Welcome
    folder: RunFolder
    cleanup: contextlib.ExitStack

    @property
    def timed(self) -> bool:
        """Whether the role may go by the clock. An inline run must be repeatable."""
        return self.membership.transport.run_servers is None

    def listen(self) -> Server:
        """Opens the role's server, whose address the next heartbeat announces."""
        member = self.membership
        server, address = listen(member.transport, self.plan.config.cluster, member.incarnation)
        member.addresses = member.addresses | {f"{member.role}-{self.welcome.index}": address}
        return server

    def open_series(self, name: str, kind: Format) -> ArchiveSeries:
        """Opens the role's series of archives in `checkpoints/<name>`, until the role ends."""
        keep = self.plan.config.checkpoint.keep
        series = ArchiveSeries(self.folder.checkpoints / name, kind, self.welcome.run_id, keep)
        self.cleanup.callback(series.close)
        return series


class RoleRunner:
    """Base class that builds one role's `RoleLoop`, and saves its state at the end.

    It works in two stages, the constructor and `connect`. So slow imports and environments start in
    all roles at once, before any needs another's address. Subclasses name the servers that they
    need in `_peers`, and implement `_build`.
    """

    def __init__(self, context: RoleContext) -> None:
        self.membership = context.membership
        self._context, self._config, self._index = (
            context,
            context.plan.config,
            context.welcome.index,
        )
        self._peers: set[str] = set()
        role, lease = self.membership.role, context.welcome.lease
        seeds.seed_global_generators(seeds.role_seed(self._config.seed, role, lease))

    def connect(self) -> RoleLoop | None:
        """Builds the role's loop and marks the role as ready.

        Returns None until the coordinator has told it where its peers are, so call it again.
        """
        known = self._peers <= self.membership.orders.addresses.keys()
        loop = self._build() if known else None
        if loop is None:
            return None
        ready_at = time.monotonic()
        self.membership.counters = lambda: (
            loop.counters()
            | {"cpu_seconds": self._cpu_seconds(), "clock": time.monotonic() - ready_at}
        )
        self.membership.ready = True
        return loop

    def wind_down(self) -> None:
        """Ends the work that it shares with other processes, before it saves."""

    def save(self) -> None:
        """Stores whatever a successor needs."""

    def last_weights(self) -> Weights | None:
        """The weights to hand to the coordinator on leaving. Only a learner has any."""
        return None

    def _announce_device(self, work: str, device: str = "cpu") -> None:
        """Tells the user where the role computes. One actor speaks for all."""
        notice = self.membership.role != "actor" or not self._index
        _log.info("%s on %s", work, device, extra={"notice": notice})

    def _cpu_seconds(self) -> float:
        return time.process_time()

    def _build(self) -> RoleLoop | None:
        """Makes the loop, once the peers' addresses are known. None means "not yet"."""
        raise NotImplementedError
