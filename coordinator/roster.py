"""Who takes part in a run: their configs, slots, leases, counters and health."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from ..configs.changes import other_experiment, override_recorded
from ..configs.cluster import ClusterConfig
from ..configs.loading import config_for_roles, parse_config, with_defaults
from ..configs.schema import Config
from ..core.algorithm_facts import AlgorithmDefaults
from ..core.errors import ConfigError
from ..protocol.codec import ProtocolError
from ..protocol.messages import Heartbeat, Leave, Register, Role
from ..protocol.sockets import Request

# A role silent for this long may lose its slot to a newcomer, and its share of the budget.
LEASE_SECONDS = 5.0
_BEATS_PER_LEASE = 10 / 3  # at least, so a large run's leases are longer
_BEATS_PER_SECOND = 200  # from all roles together, as far as the next bounds allow
_QUICKEST_BEAT, _SLOWEST_BEAT = 0.2, 3.0
CRASH_LIMIT = 5  # of one role, with no work in between, where no supervisor counts them
LONG_CALL_SECONDS = 5.0  # from which a call that the run's end cuts short is reported
# For a role started by hand, which may be dead, or in an update that holds up its heartbeats.
SAVING_SILENCE_SECONDS = 30.0
_WHY_NONE = {
    "relay": "relay. Set learner.relays for all roles",
    "inference": "inference servers, since actors.inference is local",
    "evaluator": "evaluator, since with env.single_copy the actor evaluates",
}

Clock = Callable[[], float]
_log = logging.getLogger(__name__)


def role_name(role: Role, index: int, slots: int) -> str:
    """A process's name in messages, such as "learner" or "actor 3"."""
    return f"{role} {index}" if role == "actor" or slots > 1 else role


def check_config(
    run: Config, defaults: AlgorithmDefaults, config: str, own: tuple[str, ...] | None
) -> str | None:
    """Raises ProtocolError unless a role with this config may join the run.

    Of a role that gives the user's `own` settings, only those must agree, since presets and
    defaults change. It gets the run's config in return.
    """
    run = run.model_copy(update={"cluster": ClusterConfig()})
    try:
        given = parse_config(config) if own is None else override_recorded(run, list(own))
        found = other_experiment(with_defaults(given, defaults), run)
    except ConfigError as error:
        raise ProtocolError(str(error)) from None
    if found:
        raise ProtocolError(f"this config disagrees with the run's: {found}")
    return None if own is None else config_for_roles(run, False)


@dataclass(eq=False)
class Member:
    """What the coordinator knows of one process that has registered.

    `index` is its slot within its role. `lease` is new for each process of a role, and fixes its
    seeds. `allowed_steps` is the total of environment steps that an actor has been granted.
    """

    role: Role
    index: int
    lease: int
    pid: int
    host: str
    roster: "Roster"
    heard_at: float
    ready: bool = False
    left: bool = False
    addresses: dict[str, str] = field(default_factory=dict)
    allowed_steps: int = 0
    counters: dict[str, float] = field(default_factory=dict)  # totals since its process started
    notices_shown: int = 0
    long_call: tuple[float, str] | None = None  # as in its last heartbeat
    saved: bool = False  # it has left, and nothing that it held is lost
    last_beat: Request | None = None  # to which news can be sent before the next
    moved_at: float = 0.0  # when an actor last took a step or got a grant

    @property
    def silence(self) -> float:
        """Seconds since it was last heard from."""
        return self.roster.clock() - self.heard_at

    @property
    def present(self) -> bool:
        """Whether it still holds its slot: it has not left, and was heard from lately."""
        return not self.left and self.silence < self.roster.lease_seconds

    @property
    def env_steps(self) -> int:
        return int(self.counters.get("env_steps", 0))

    @property
    def name(self) -> str:
        return role_name(self.role, self.index, self.roster.slots[self.role])

    @property
    def restarts(self) -> int:
        """How many processes had its slot before it."""
        return max(0, self.roster.starts[f"{self.role}-{self.index}"] - 1)


class Roster:
    """The coordinator's list of members. It gives out slots and leases.

    A member that has been replaced is *retired*: only its counters remain, in the run's totals.
    """

    def __init__(self, config: Config, clock: Clock = time.monotonic) -> None:
        self.members: dict[str, Member] = {}  # by incarnation: each slot's newest process
        self.slots = cast("dict[Role, int]", config.processes)
        self.starts: Counter[str] = Counter()  # by `role-index`
        self._config, self.clock = config, clock
        self._retired: dict[str, Counter[str]] = {role: Counter() for role in self.slots}
        # A slot's first lease is its index, whatever the order of joining. Later ones count on.
        self._next_lease: dict[str, int] = dict(config.processes)
        self._restored = False
        longest_beat = self._beat_seconds(sum(self.slots.values()))
        self.lease_seconds = max(LEASE_SECONDS, _BEATS_PER_LEASE * longest_beat)

    @property
    def env_steps(self) -> int:
        return int(self.total("actor", "env_steps"))

    @property
    def beat_seconds(self) -> float:
        """The time between a role's heartbeats."""
        return self._beat_seconds(len(self.members))

    def _beat_seconds(self, members: int) -> float:
        # A lease must end well before the run gives up on a successor.
        slowest = min(_SLOWEST_BEAT, self._config.cluster.timeout / 2 / _BEATS_PER_LEASE)
        return max(_QUICKEST_BEAT, min(slowest, members / _BEATS_PER_SECOND))

    def weight_lags(self) -> dict[str, int]:
        """By incarnation: how many updates each ready actor's weights are behind the learner's."""
        have = {key: int(m.counters.get("weights_updates", 0)) for key, m in self.members.items()}
        newest = max([0, *(have[key] for key, m in self.members.items() if m.role == "learner")])
        actors = [key for key, m in self.members.items() if m.role == "actor" and m.ready]
        return {key: max(0, newest - have[key]) for key in actors}

    def admit(self, request: Register) -> Member | None:
        """Gives a registering process a slot and a lease, or returns None if no slot is free.

        An unused slot comes first, and then one whose holder has left or fallen silent.
        """
        if request.incarnation in self.members:
            return self.members[request.incarnation]
        role, slots = request.role, self.slots[request.role]
        if not slots:
            raise ProtocolError(f"the run has no {_WHY_NONE[role]}")
        if request.index is not None and request.index >= slots:
            raise ProtocolError(f"there is no {role} {request.index}: the run has {slots}")
        held = {m.index: key for key, m in self.members.items() if m.role == role}
        wanted = range(slots) if request.index is None else [request.index]
        free = [index for index in wanted if index not in held]
        free += [i for i in wanted if i in held and not self.members[held[i]].present]
        if not free:
            return None
        index = lease = free[0]
        if index in held:
            # A group of learners cannot take a new member, so the others are sent away too.
            self._retire(list(held.values()) if role == "learner" else [held[index]])
        if self.starts[f"{role}-{index}"] or self._restored:
            lease = self._next_lease[role]
            self._next_lease[role] += 1
        self.starts[f"{role}-{index}"] += 1
        member = Member(role, index, lease, request.pid, request.host, self, self.clock())
        self.members[request.incarnation] = member
        return member

    def mark_alive(self, incarnation: str) -> Member:
        """Notes that a member has spoken, and returns it. One that was replaced is refused."""
        if incarnation not in self.members:
            raise ProtocolError("this process's place has gone to another, so it must start anew")
        self.members[incarnation].heard_at = self.clock()
        return self.members[incarnation]

    def hear(self, message: Heartbeat | Leave) -> Member:
        """Like `mark_alive`, and shows the user the member's new warnings."""
        member = self.mark_alive(message.incarnation)
        for number, notice in message.notices:
            if number > member.notices_shown:
                member.notices_shown = number
                _log.warning("%s: %s", member.name, notice)
        return member

    def members_of(self, role: Role) -> list[Member]:
        return [member for member in self.members.values() if member.role == role]

    def total(self, role: Role, counter: str) -> float:
        """A counter's sum over every process that has had this role in the run."""
        return self._retired[role][counter] + self.current(role, counter)

    def current(self, role: Role, counter: str) -> float:
        """A counter's sum over the newest process of each of a role's slots."""
        return sum(member.counters.get(counter, 0) for member in self.members_of(role))

    def totals(self, role: Role) -> Counter[str]:
        """The `total` of each counter that any process of this role has reported in the run."""
        totals = self._retired[role].copy()
        for member in self.members_of(role):
            totals.update(member.counters)
        return totals

    def missing(self) -> dict[Role, int]:
        """How many more of each role would have to be ready for a full run."""
        ready: list[Role] = [m.role for m in self.members.values() if m.ready and m.present]
        return dict(Counter(self.slots) - Counter(ready))

    def lacks_all(self, role: Role) -> bool:
        """Whether the run has this role, and none of its processes is ready."""
        there = any(m.ready and m.present for m in self.members_of(role))
        return bool(self.slots[role]) and not there

    def addresses(self) -> dict[str, str]:
        """The address of every member's server, by a name such as `replay-0`.

        A relay's stays for as long as its successor may take. Then its readers go to the learner.
        """
        serving = [m for m in self.members.values() if m.addresses]
        serving = [m for m in serving if m.role != "relay" or m.silence < 2 * self.lease_seconds]
        return {name: at for m in serving for name, at in m.addresses.items()}

    def export(self) -> dict[str, Any]:
        """The roster as JSON values, for `restore` in a later coordinator."""
        kept = ("role", "index", "lease", "pid", "host", "left")
        kept += ("addresses", "allowed_steps", "counters")
        members = {key: {one: getattr(m, one) for one in kept} for key, m in self.members.items()}
        return {
            "members": members,
            "retired": self._retired,
            "starts": self.starts,
            "next_lease": self._next_lease,
        }

    def restore(self, stored: dict[str, Any], keep_members: bool) -> None:
        """Loads what `export` gave, retiring all members unless `keep_members`.

        Members that are kept go on as they were, once their heartbeats come through again.
        """
        now = self.clock()
        for key, fields in stored["members"].items():
            self.members[key] = Member(**fields, roster=self, heard_at=now, moved_at=now)
        self._retired |= {role: Counter(totals) for role, totals in stored["retired"].items()}
        self.starts = Counter(stored["starts"])
        self._next_lease |= stored["next_lease"]
        self._restored = True
        self._retire([key for key, m in self.members.items() if m.left or not keep_members])
        if not keep_members:
            self.starts.clear()  # a resume is no restart

    def _retire(self, incarnations: list[str]) -> None:
        for incarnation in incarnations:
            member = self.members.pop(incarnation)
            self._retired[member.role].update(member.counters)


class Health:
    """Judges a run's roles by their heartbeats, on the roster's clock.

    With `launched`, a supervisor replaces silent roles and counts their deaths, so that silence
    alone is no fault here.
    """

    def __init__(self, config: Config, roster: Roster, launched: bool) -> None:
        self._config, self._roster, self._launched = config, roster, launched
        self._timeout = config.cluster.timeout
        self._active_at, self._work_done = roster.clock(), 0.0
        self._idle_crashes: Counter[str] = Counter()
        self._savers: list[Member] = []

    def excuse_stall(self) -> None:
        self._active_at = self._roster.clock()

    def stalled(self, scoring_counts: bool) -> bool:
        """Whether no work was done within `cluster.timeout`, and none is under way."""
        total = self._roster.total
        done = total("actor", "env_steps") + total("learner", "updates")
        done += total("actor", "played_steps")  # training waits while an actor evaluates
        done += total("evaluator", "played_steps") if scoring_counts else 0
        if done != self._work_done:
            self._work_done = done
            self._idle_crashes.clear()
            self.excuse_stall()
        elif any(map(self._is_in_hand, self._roster.members.values())):
            self.excuse_stall()
        return self._roster.clock() - self._active_at > self._timeout

    def lost_server(self) -> str | None:
        """The name of a role that training needs, if it has been silent for too long."""
        for role in () if self._launched else ("replay", "learner", "inference"):
            for member in self._roster.members_of(role):
                if member.silence > self._timeout:
                    return member.name
        return None

    def keeps_crashing(self, name: str, scoring_counts: bool) -> bool:
        """Notes a crash. A successor gets time to come, unless none of them gets any work done."""
        self.stalled(scoring_counts)
        self.excuse_stall()
        self._idle_crashes[name] += 1
        return self._idle_crashes[name] >= CRASH_LIMIT and not self._launched

    def expect_saves(self) -> None:
        """Notes who must save as the run stops. A successor that is not ready holds nothing new."""
        roster = self._roster
        shards = roster.members_of("replay") if self._config.checkpoint.replay else []
        learner = [member for member in roster.members_of("learner") if not member.index]
        self._savers = [member for member in learner + shards if member.ready or member.left]

    def still_saving(self) -> list[str]:
        patience = min(SAVING_SILENCE_SECONDS, self._timeout)
        return [
            member.name
            for member in self._savers
            if not member.left and (self._launched or member.silence < patience)
        ]

    def last_word(self) -> str | None:
        """Warns of the calls that the run's end cuts short. Gives an error if state was lost."""
        for member in self._roster.members.values():
            age, place = member.long_call or (0, "")
            if age > LONG_CALL_SECONDS and not member.saved:
                _log.warning(
                    "%s was last seen %.0f s into one call, in %s", member.name, age, place
                )
        if names := [member.name for member in self._savers if not member.saved]:
            return (
                f"the last state of {' and '.join(names)} was not saved. `qtroupe resume` goes on "
                "from what was saved before."
            )
        return None

    def _is_in_hand(self, member: Member) -> bool:
        """Whether a role is in a long call, on which its watchdog or a supervisor will decide."""
        if member.left:
            return False
        # Slow native calls that hold the GIL delay the very heartbeat that would tell of them.
        late = not member.present or member.silence > self._timeout / 2
        return (member.present and member.long_call is not None) or (late and self._launched)
