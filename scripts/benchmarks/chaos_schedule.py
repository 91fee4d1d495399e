"""Which faults come in which order. The seed fixes all of it."""

import itertools
import random
from dataclasses import dataclass
from typing import Literal

from chaos_cluster import ACTORS

Kind = Literal["kill", "freeze", "freeze, then kill"]

_KINDS: tuple[Kind, ...] = ("kill", "freeze", "kill", "freeze, then kill", "freeze")
_WRITERS = ("coordinator", "replay", "learner")
_IN_WRITE_SHARE = 0.6
_FROZEN_SECONDS = (1.0, 7.0)  # either side of the silence after which a slot is free
_BURST = (2, 4)


@dataclass(frozen=True)
class Fault:
    role: str
    index: int
    kind: Kind
    in_write: bool


@dataclass(frozen=True)
class Round:
    """Faults that overlap. The run must recover before the next round."""

    faults: tuple[Fault, ...]
    frozen_seconds: float


@dataclass(frozen=True)
class Stop:
    """A fault after which the role exits by itself. With the coordinator, all roles do."""

    role: str
    kind: Literal["SIGHUP", "SIGTERM", "hang"]
    in_slow_update: bool = False
    index: int = 0


STOPS = (
    Stop("learner", "SIGTERM", in_slow_update=True),
    Stop("actor", "hang", index=1),
    Stop("coordinator", "SIGHUP"),
    Stop("coordinator", "SIGTERM", in_slow_update=True),
    Stop("evaluator", "hang"),
    Stop("learner", "SIGHUP", in_slow_update=True),
    *(Stop(role, "SIGHUP") for role in ("replay", "learner", "inference", "actor", "evaluator")),
)


@dataclass(frozen=True)
class NetworkFault:
    kind: Literal["partition", "loss", "delay", "cuts"]
    seconds: float
    role: str = ""  # that a partition cuts off
    amount: float = 0  # the share of packets lost, the seconds of delay, or the chance of a cut


NETWORK_FAULTS = (
    NetworkFault("partition", 7, role="replay"),
    NetworkFault("partition", 7, role="coordinator"),
    NetworkFault("partition", 7, role="inference"),
    NetworkFault("loss", 6, amount=0.1),
    NetworkFault("delay", 4, amount=2),  # a round trip outlasts a client's wait, so it probes
    NetworkFault("cuts", 8, amount=0.05),
)


Event = Round | Stop | NetworkFault


def draw_schedule(count: int, seed: int, roles: tuple[str, ...]) -> list[Event]:
    """A fifth are stops. Of the rest, half come alone, which times recovery, and half in bursts."""
    rng = random.Random(seed)
    kinds = itertools.cycle(stop for stop in STOPS if stop.role in roles)
    stops = list(itertools.islice(kinds, count // 5))
    count -= len(stops)

    def fault(role: str, kind: Kind) -> Fault:
        index = rng.randrange(ACTORS) if role == "actor" else 0
        return Fault(role, index, kind, role in _WRITERS and rng.random() < _IN_WRITE_SHARE)

    groups = []
    for number in range(count - count // 2):
        turn, place = divmod(number, len(roles))
        groups.append([fault(roles[place], _KINDS[turn % len(_KINDS)])])
    left = count // 2
    while left:
        victims = rng.sample(roles, min(left, rng.randint(*_BURST)))
        groups.append([fault(role, rng.choice(_KINDS)) for role in victims])
        left -= len(victims)
    rounds = [Round(tuple(group), rng.uniform(*_FROZEN_SECONDS)) for group in groups]
    schedule: list[Event] = [*rounds, *stops]
    schedule += [fault for fault in NETWORK_FAULTS if fault.role in ("", *roles)]
    rng.shuffle(schedule)
    return schedule
