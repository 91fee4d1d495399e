"""Every message that roles exchange. A message's kind on the wire is its class name."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ..core.algorithm_facts import AlgorithmFacts
from ..core.experience import Batch, Chunk, Version, Weights
from ..core.figures import MAX_NAMES
from ..core.rollouts import RolloutChunk
from ..core.spec import EnvSpec, MemoryHints

Role = Literal["replay", "learner", "relay", "inference", "actor", "evaluator"]
Phase = Literal["starting", "running", "stopping", "ended"]
Outcome = Literal["finished", "interrupted", "crashed", "failed", "misconfigured"]
Notices = Annotated[list[tuple[int, str]], Field(max_length=16)]  # its newest warnings, numbered
Natural = Annotated[int, Field(ge=0, lt=2**63)]
Incarnation = Annotated[str, Field(max_length=64)]
Counters = Annotated[dict[str, float], Field(max_length=1024)]

# Prefixes of the learner's counters for each of its algorithm's metrics.
METRIC_SUM, METRIC_COUNT = "metric_sum/", "metric_count/"
HISTOGRAM = "histogram"  # of the gauges that make up its newest histograms
MAX_SHIPMENTS = 64  # in one reply of a queue


class Message(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        arbitrary_types_allowed=True,
        allow_inf_nan=False,
        defer_build=True,
    )


class Done(Message):
    """The request was carried out, or there is nothing new to send."""


class Refused(Message):
    reason: str
    superseded: bool = False  # the sender's slot has gone to a newer process


class Probe(Message):
    """Asks whether the server holds the request with this id, whose reply is overdue."""


class Receipt(Message):
    held: bool  # and will be answered; else the client sends it again


# To and from the coordinator


class Register(Message):
    role: Role
    incarnation: Incarnation
    pid: Natural
    host: Annotated[str, Field(max_length=255)] = ""
    config: str | None = None  # to be checked, unless the role has it from this very coordinator
    index: Natural | None = None  # the slot that it was started for
    own: tuple[str, ...] | None = None  # the user's own settings, each as `key=value`


@dataclass(frozen=True)
class RunFacts:
    """What was found out before the run started. With the config, it gives each role its plan."""

    spec: EnvSpec
    hints: MemoryHints
    algorithm: AlgorithmFacts
    evaluation_spec: EnvSpec | None = None  # if that has an environment of its own
    # The bytes of each opponent's policy file, by the name in the config.
    opponents: dict[str, np.ndarray] = field(default_factory=dict)


class Welcome(Message):
    run_id: str
    index: Natural
    lease: Natural  # never given out twice in a run; it fixes the actor's seeds
    generation: Natural = 0  # how many earlier processes of its slot may still be alive
    has_trained: bool  # so that a role which finds no state of its own can say so
    resumed: bool = False  # so that its settings are fixed
    # For the first learner, in case it finds no checkpoint.
    had_checkpoint: bool = False
    policy: Weights | None = None
    start_weights: dict[str, np.ndarray] | None = None
    demonstrations: dict[str, np.ndarray] | None = None  # for every learner
    config: str | None = None  # the run's, if the role's preset or defaults have changed since
    facts: RunFacts
    stop: dict[str, int | float | None]  # the run's stop rules, whatever the role's own config says


class Wait(Message):
    """No slot is free, so the role should register again in a moment."""


class Heartbeat(Message):
    incarnation: Incarnation
    ready: bool
    addresses: Annotated[dict[str, str], Field(max_length=2)]  # of its servers, by name
    notices: Notices = []
    counters: Counters  # totals since the process started, so a lost heartbeat loses nothing
    long_call: tuple[float, str] | None = None  # the age and the place of one that is under way


class Orders(Message):
    phase: Phase
    addresses: dict[str, str]
    env_steps: Natural = 0  # of the whole run
    steps_used: float = 0.0  # as a share of `stop.env_steps`
    seconds_used: float = 0.0  # as a share of `stop.seconds`
    beat_seconds: float = 0.2
    weights_due: Natural | None = None  # the grid's multiple whose weights the learner should send
    held: bool = False  # training waits for the evaluator
    cut_off: bool = False  # no actor can deliver, for want of any replay or inference server
    assigning: bool = False  # the coordinator has weights to score
    interrupted: bool = False
    error: str | None = None


class GetStatus(Message):
    pass


class Status(Message):
    report: dict[str, Any]


class Claim(Message):
    """An actor asks for more of the run's step budget."""

    incarnation: Incarnation
    env_steps: Natural


class Grant(Message):
    env_steps: Natural  # the total that this actor may reach


class GridWeights(Message):
    """The learner's answer to `Orders.weights_due`."""

    multiple: Natural
    weights: Weights


class GetAssignment(Message):
    pass


class Assignment(Message):
    """Weights that the coordinator wants scored."""

    weights: Weights
    final: bool = False  # the run's last
    fresh: bool = False  # on new episodes, since the usual ones have had a say in when it stopped
    held_out: bool = False  # the best, on episodes that choose nothing


class Score(Message):
    incarnation: Incarnation
    weights: Weights
    mean_return: float
    episodes: Natural
    cut: Natural
    confirmed: bool  # it met a stop rule on fresh episodes
    final: bool
    held_out: bool = False
    distinct: Natural | None = None  # episodes
    in_order: bool = False  # the environment moves on by itself, whatever the seeds
    standard_error: float | None = None
    first_q: float | None = None  # the mean value estimate at the episodes' starts
    discounted_return: float = 0.0
    info: Annotated[dict[str, float], Field(max_length=MAX_NAMES)] = {}
    metric: float | None = None  # the mean of `evaluation.metric`, if every episode gave it


class GetRivals(Message):
    """Asks for members of the pool: those to be rated against, or one drawn by how hard it is."""

    for_rating: bool = False
    # The newest weights' mean return against members, by their updates, and its number of games.
    results: Annotated[list[tuple[Natural, float, Natural]], Field(max_length=16)] = []


@dataclass(frozen=True)
class Rival:
    weights: Weights
    rating: float


class Rivals(Message):
    members: list[Rival]


class Leave(Message):
    incarnation: Incarnation
    counters: Counters
    outcome: Outcome
    notices: Notices = []
    error: str | None = None
    saved: bool = True  # all that it held
    weights: Weights | None = None  # the learner's last


# To and from the learner or a relay


class GetWeights(Message):
    have: Version | None
    min_env_steps: Natural = 0
    wait: bool = False  # until there is another version


class NewWeights(Message):
    weights: Weights


# To and from replay


class Insert(Message):
    slot: Natural
    incarnation: Incarnation
    number: Natural
    chunk: Chunk


class Priorities(Message):
    incarnation: Incarnation  # of the replay process that gave out the keys
    keys: np.ndarray
    values: np.ndarray


class Sample(Message):
    slot: Natural = 0  # of the learner
    lane: Literal[0, 1] = 0
    batches: Annotated[int, Field(ge=1, le=1024)]
    batch_size: Natural
    priorities: Priorities | None = None
    # With several shards, the request is answered at once. It gives the learner's incarnation, and
    # its running total of the trained steps that it credits to this shard.
    credit: tuple[Incarnation, Natural] | None = None


class Batches(Message):
    collected_steps: Natural
    owed_steps: float  # that the replay ratio still allows
    spare_steps: Natural = 0  # that `replay.max_ratio` allows beyond those
    mass: float  # the sum of priority^α
    stacked: Batch | None  # every array has a leading axis of `Sample.batches`


# To and from replay, where it is a queue of rollouts


class Enqueue(Message):
    """It is answered once the learner has the chunk."""

    slot: Natural
    incarnation: Incarnation
    number: Natural
    chunk: RolloutChunk

    @property
    def name(self) -> tuple[int, str, int]:
        return self.slot, self.incarnation, self.number


class Dequeue(Message):
    received: list[tuple[Natural, Incarnation, Natural]]  # the names of the last reply's shipments
    most: Annotated[int, Field(ge=1, le=MAX_SHIPMENTS)]


class Dequeued(Message):
    shipments: list[Enqueue]


# To and from an inference server. It keeps nothing of an episode, so a request may go to a new one.


@dataclass(frozen=True)
class Explore:
    """An actor's own state. Its short arrays are bytes, which spares each a frame."""

    first: bytes  # [batch] bool
    envs: bytes  # [batch] int64
    rng: bytes
    carried: dict[str, np.ndarray]


class Infer(Message):
    rows: dict[str, np.ndarray]  # [batch, player, ...], with whole stacks of frames
    state: np.ndarray | None
    explore: Explore | None = None  # None asks for the evaluation action


class Inferred(Message):
    """A `PolicyStep`, with the action as columns."""

    action: dict[str, np.ndarray]
    state: np.ndarray | None
    outputs: dict[str, np.ndarray]
    decision: dict[str, np.ndarray]
    extras: dict[str, np.ndarray]
    carried: dict[str, np.ndarray]
    rng: bytes  # after the draws of this step
    version: Version


class GetFirstErrors(Message):
    columns: dict[str, np.ndarray]  # [time, record, ...], of the items in a new chunk


class FirstErrors(Message):
    errors: np.ndarray | None


class GetVersion(Message):
    """It is answered once the server has other weights than these."""

    used: Version | None


class HasVersion(Message):
    version: Version


class GetDescription(Message):
    pass


class Described(Message):
    """What a client needs to form its requests."""

    spec: EnvSpec
    state_shape: tuple[int, ...] | None
    reward_clip: float | None


KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in Message.__subclasses__()}
