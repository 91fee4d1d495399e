"""A role's place in a run, from which the role's own package builds it.

A *builder* is a generator function from a `Place` to the role's `Work`. It first does what is slow
and needs nobody, such as opening environments, and then yields until its peers have addresses. So
all roles start at once.
"""

import contextlib
import logging
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..agents.spec import AgentSpec
from ..configs.env import EnvConfig
from ..configs.schema import Config
from ..core.experience import Layout, Weights
from ..core.spec import EnvSpec, MemoryHints
from ..protocol.membership import Membership
from ..protocol.messages import RunFacts, Welcome
from ..protocol.sockets import Client, Server
from ..protocol.weights import WeightsReader
from ..storage.archive import ArchiveSeries
from ..storage.upgrade import Format
from .addresses import listen

LEARNER = "learner-0"  # the server of the run's weights
Built = TypeVar("Built")
Building = Generator[None, None, Built]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """All that a role needs to know of its run. It is plain data, and needs no torch."""

    agent: AgentSpec
    facts: RunFacts
    layout: Layout
    prefetch: int  # batches in a request: `learner.prefetch`, or fewer of large images
    batch_bytes: float  # the expected size on the wire of one whole batch, or one actor's rollouts
    usual_layout: Layout  # for sizes alone: its sets have room for only the items to expect

    @property
    def config(self) -> Config:
        """With the algorithm's defaults filled in."""
        return self.agent.config

    @property
    def spec(self) -> EnvSpec:
        return self.facts.spec

    @property
    def has_rollouts(self) -> bool:
        """Whether its items pass through a queue, and are not kept in a table."""
        return self.facts.algorithm.defaults.items == "rollouts"

    @property
    def evaluation(self) -> tuple[EnvConfig, EnvSpec]:
        """The environment on which scores are made."""
        return self.config.evaluation_env, self.facts.evaluation_spec or self.spec

    @property
    def hints(self) -> MemoryHints:
        return self.facts.hints


class Work(NamedTuple):
    """A role that is ready. It is stepped until the run ends, and then winds down and saves."""

    step: Callable[[float], None]  # waits no longer than the given seconds
    counters: Callable[[], dict[str, float]]  # `cpu_seconds` among them are its child processes'
    save: Callable[[], None] = lambda: None  # whatever a successor needs
    wind_down: Callable[[], None] = lambda: None  # ends what it does along with other processes


@dataclass
class Place:
    """What a role has once the coordinator has welcomed it."""

    plan: Plan
    member: Membership
    welcome: Welcome
    checkpoints: Path
    policies: Path
    cleanup: contextlib.ExitStack  # which is closed when the role has left
    timed: bool  # whether it may go by the clock. An inline run must be repeatable.
    # The first learner sets this before it waits for peers, as it may be there for nothing else.
    last_weights: Callable[[], Weights | None] = lambda: None

    @property
    def config(self) -> Config:
        return self.plan.config

    @property
    def index(self) -> int:
        return self.welcome.index

    def run_steps(self) -> int:
        """The environment steps of the whole run, as of the last heartbeat."""
        return self.member.orders.env_steps

    def progress(self) -> float:
        """The share of its stop rule that the run has used up, as of the last heartbeat."""
        orders = self.member.orders
        return min(1.0, max(orders.steps_used, orders.seconds_used * self.timed))

    def wait_for(self, *servers: str) -> Building[None]:
        """Yields at least once, and until the coordinator has told where these servers are."""
        yield
        while not self.member.orders.addresses.keys() >= set(servers):
            yield

    def listen(self) -> Server:
        """Opens the role's server, whose address the next heartbeat announces."""
        member = self.member
        server, address = listen(member.transport, self.config.cluster, member.incarnation)
        member.addresses = member.addresses | {f"{member.role}-{self.index}": address}
        return server

    def ask_coordinator(self) -> Client:
        """A further connection to the coordinator."""
        return Client(self.member.transport, self.member.coordinator, "the coordinator")

    def read_weights(self, relay: int | None = None) -> WeightsReader:
        """A reader from the learner, or from a relay while that is there. Wait for `LEARNER` first.

        Any number can name the relay, since they are counted round.
        """
        relays = self.config.processes["relay"]
        rather = f"relay-{relay % relays}" if relays and relay is not None else None
        return WeightsReader(self.member.transport, self.member.locate(LEARNER, rather))

    def open_series(self, name: str, kind: Format) -> ArchiveSeries:
        """Opens the role's series of archives in `checkpoints/<name>`, until the role ends."""
        keep = self.config.checkpoint.keep
        series = ArchiveSeries(self.checkpoints / name, kind, self.welcome.run_id, keep)
        self.cleanup.callback(series.close)
        return series

    def announce_device(self, work: str, device: str = "cpu") -> None:
        """Tells the user where the role computes. One actor speaks for all."""
        notice = self.member.role != "actor" or not self.index
        _log.info("%s on %s", work, device, extra={"notice": notice})
