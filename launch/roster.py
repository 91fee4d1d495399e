"""Who takes part in a run: slots, leases, counters and shares of the step budget."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ..configs.schema import Config
from ..protocol.codec import ProtocolError
from ..protocol.messages import Register, Role

# An actor silent for this long may lose its slot to a newcomer, and its share of the budget.
LEASE_SECONDS = 5.0
_MAX_GRANT_PER_ENV = 256

Clock = Callable[[], float]


@dataclass
class Member:
    role: Role
    index: int
    lease: int
    pid: int
    clock: Clock
    heard_at: float
    ready: bool = False
    left: bool = False
    address: str | None = None
    allowed_steps: int = 0
    counters: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"actor {self.index}" if self.role == "actor" else self.role

    @property
    def silence(self) -> float:
        return self.clock() - self.heard_at

    @property
    def present(self) -> bool:
        return not self.left and self.silence < LEASE_SECONDS

    @property
    def env_steps(self) -> int:
        return int(self.counters.get("env_steps", 0))


class Roster:
    def __init__(self, config: Config, clock: Clock = time.monotonic) -> None:
        self.members: dict[str, Member] = {}  # by incarnation: each slot's newest process
        self.slots: dict[Role, int] = {
            "replay": 1,
            "learner": 1,
            "actor": config.actors.count,
            "evaluator": 1,
        }
        self._config, self._clock = config, clock
        self._retired: dict[str, Counter[str]] = {role: Counter() for role in self.slots}

    def admit(self, request: Register) -> Member | None:
        """None if every slot of its role is held."""
        if request.incarnation in self.members:
            return self.members[request.incarnation]
        slots = self.slots[request.role]
        held = {m.index: key for key, m in self.members.items() if m.role == request.role}
        wanted = [index for index in range(slots) if request.index in (None, index)]
        free = [index for index in wanted if index not in held]
        if request.role in (
            "actor",
            "evaluator",
        ):  # the others hold state that nobody can take over
            free += [i for i in wanted if i in held and not self.members[held[i]].present]
        if not free:
            return None
        index = lease = free[0]
        if index in held:
            former = self.members.pop(held[index])
            self._retired[former.role].update(former.counters)
            lease = former.lease + slots
        member = Member(request.role, index, lease, request.pid, self._clock, self._clock())
        self.members[request.incarnation] = member
        return member

    def hear(self, incarnation: str) -> Member:
        if incarnation not in self.members:
            raise ProtocolError("this process is not registered, or its slot has gone to another")
        self.members[incarnation].heard_at = self._clock()
        return self.members[incarnation]

    def of(self, role: Role) -> list[Member]:
        return [member for member in self.members.values() if member.role == role]

    def total(self, role: Role, counter: str) -> float:
        """Over every process that has had this role in the run."""
        current = sum(member.counters.get(counter, 0) for member in self.of(role))
        return self._retired[role][counter] + current

    def missing(self) -> dict[Role, int]:
        """How many more of each role would have to be ready for a full run."""
        ready = Counter(m.role for m in self.members.values() if m.ready and not m.left)
        return {
            role: slots - ready[role] for role, slots in self.slots.items() if ready[role] < slots
        }

    def addresses(self) -> dict[str, str]:
        return {member.role: member.address for member in self.members.values() if member.address}

    def grant(self, actor: Member, env_steps: int) -> int:
        """Shares shrink toward the budget's end, so that all actors reach it together."""
        actor.counters["env_steps"] = max(env_steps, actor.env_steps)
        if env_steps < actor.allowed_steps:  # the last grant did not reach it
            return actor.allowed_steps
        actors = self._config.actors
        promised = sum(max(0, m.allowed_steps - m.env_steps) for m in self.of("actor") if m.present)
        left = (self._config.stop.env_steps or 0) - int(self.total("actor", "env_steps")) - promised
        share = min(max(left // (2 * actors.count), actors.envs), _MAX_GRANT_PER_ENV * actors.envs)
        actor.allowed_steps = env_steps + max(0, min(left, share))
        return actor.allowed_steps
