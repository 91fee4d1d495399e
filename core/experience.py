"""Experience as it travels from actors through replay to the learner, and weights going back.

Each environment makes a stream of *rows*. Row t holds observation t, with the action and the reward
that led to it. An episode of L steps has L + 1 rows: the last is its final observation.

Rows are shipped and stored once, in *blocks*. A transition or a sequence is a *record* that names
an *anchor* row and says how many rows before and after it belong to it.

Axes always come in the order `[time, batch, player, ...]`.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .errors import BadValueError
from .leaves import MASK, check_finite
from .spec import EnvSpec
from .trees import Tree, column_name

Arrays = dict[str, np.ndarray]
Values = TypeVar("Values", bound=Any)  # arrays or tensors

# Columns of rows, beside the observation's.
PREVIOUS_ACTION = "previous_action"
REWARD = "reward"
LEARNED_REWARD = "learned_reward"  # beside `REWARD`, where the network reads another than this
EXTRAS = "extras"  # the tree that exploration stores with an action: in rows, or in a transition

# Columns of records: a transition has the first three, and a sequence the others.
ACTION = "action"
RETURN = "return"
DISCOUNT = "discount"
STATE = "state"
TERMINATED = "terminated"
EPISODE_STEP = "episode_step"  # of either kind's anchor, for `agent.time_baseline`
IMITATION = "imitation"  # the weight that the learner gives a demonstration's actions

# Further columns from which first priorities are computed. The last two are prefixes.
NEXT_MASK = "next_action_mask"
OUTPUTS = "outputs"
NEXT_OUTPUTS = "next_outputs"

Q_VALUES = "q_values"  # the entry of a decision that the public results have a field for
PROBABILITIES = "probabilities"  # the one from which a stochastic policy draws
SPAN_FIELDS = 5


class Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def observation_columns(spec: EnvSpec) -> dict[str, Column]:
    """The columns of an observation, as the environment gives it."""
    columns = {leaf.name: Column((spec.players, *leaf.shape), leaf.dtype) for leaf in spec.leaves}
    if spec.has_masks:
        columns[MASK] = Column((spec.players, spec.actions), "bool")
    for name, label in spec.labels.items():
        columns[name] = Column((spec.players, *label.shape), label.dtype)
    return columns


def seen_columns(spec: EnvSpec) -> dict[str, Column]:
    """The same as the agent gets them. A ragged column has the most items that it can hold."""
    columns, ragged = observation_columns(spec), ragged_columns(spec)
    for items in spec.sets:
        columns[items.column] = Column((spec.players, spec.leaves_of(items)[0].shape[0]), "bool")
    for leaf in set(spec.leaves) - set(spec.plain_leaves):
        if leaf.name not in ragged:
            del columns[leaf.name]
    return columns | (
        {MASK: Column((spec.players, spec.actions + 1), "bool")} if spec.picked else {}
    )


def ragged_columns(spec: EnvSpec) -> dict[str, str]:
    """The agent's columns that have an entry for each item, each with that of its set's flags."""
    ragged = {}
    for items in spec.sets:
        names = [items.column, *(leaf.name for leaf in spec.leaves_of(items)), *[MASK] * items.pick]
        ragged |= dict.fromkeys(names, items.column)
    return ragged


def action_columns(spec: EnvSpec, root: str) -> dict[str, Column]:
    """The columns of an action tree, as `ACTION` or as `PREVIOUS_ACTION`."""
    return {
        column_name(root, leaf.path): Column((spec.players, *leaf.shape), leaf.run_dtype)
        for leaf in spec.action_space.leaves
    }


def input_columns(spec: EnvSpec) -> dict[str, Column]:
    """The columns of a whole row: the observation, with the action and reward that led to it."""
    reward = {REWARD: Column((spec.players,), "float32")}
    return seen_columns(spec) | action_columns(spec, PREVIOUS_ACTION) | reward


def row_columns(spec: EnvSpec) -> dict[str, Column]:
    """The columns of a stored row: the network's inputs, and the reward that is learned from."""
    columns = input_columns(spec)
    differs = spec.reward_input != "learned" or spec.reward_origin
    return columns | ({LEARNED_REWARD: columns[REWARD]} if differs else {})


def no_action(dtype: np.dtype) -> int:
    """The previous action of an episode's first row: −1 for an index, and else 0."""
    return -1 if dtype.kind == "i" else 0


def allocate(columns: dict[str, Column], *leading: int) -> Arrays:
    return {name: np.zeros((*leading, *shape), dtype) for name, (shape, dtype) in columns.items()}


def at(columns: dict[str, Values], index: int | slice) -> dict[str, Values]:
    """Each column at an index or a slice of its first axis."""
    return {name: column[index] for name, column in columns.items()}


def check_columns(arrays: Arrays, columns: dict[str, Column], *leading: int) -> None:
    if arrays.keys() != columns.keys():
        raise BadValueError(f"columns are {sorted(arrays)!s:.200}, not {sorted(columns)}")
    for name, (shape, dtype) in columns.items():
        check_array(name, arrays[name], (*leading, *shape), dtype)


def as_wide_as(
    arrays: Arrays, columns: dict[str, Column], ragged: dict[str, str], leading: int
) -> dict[str, Column]:
    """The columns, where each ragged one has as many items as its set's flags in these arrays."""
    fitted = columns.copy()
    for name, flags in ragged.items():
        if flags in arrays and arrays[flags].ndim == leading + 2 and arrays[flags].size:
            (players, room, *item), dtype = columns[name]
            width = room + arrays[flags].shape[-1] - columns[flags].shape[1]
            fitted[name] = Column((players, width, *item), dtype)
    return fitted


def check_array(name: str, array: np.ndarray, shape: tuple[int, ...], dtype: str) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise BadValueError(f"{name} is {array.dtype}{array.shape}, not {dtype}{shape}")
    if array.dtype.kind == "f":
        check_finite(name, array)


def count_bytes(columns: dict[str, Column]) -> int:
    return sum(int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in columns.values())


@dataclass(frozen=True)
class Layout:
    """All that replay knows about an algorithm's items.

    A sampled item has the rows at `anchor + offsets`. Offsets that reach past the record's own rows
    repeat its first or last row, so padding never shows another episode.
    """

    rows: dict[str, Column]
    records: dict[str, Column]
    offsets: tuple[int, ...]
    block_length: int
    trained_steps: int  # at most, in one item
    packed: tuple[str, ...] = ()  # columns of `rows` whose blocks are compressed
    stack: int = 1  # frames of a packed column that make up one observation
    stride: int = 1  # steps between the anchors of an episode's records
    codec: str = "zstd"  # of the packed columns
    # As `ragged_columns` gives them. In a table they are packed, by leaving out their blanks.
    ragged: dict[str, str] = field(default_factory=dict)

    @property
    def plain_rows(self) -> dict[str, Column]:
        return {name: column for name, column in self.rows.items() if name not in self.packed}

    @property
    def depth(self) -> int:
        """The most blocks that one record can touch."""
        return -(-(self.max_before + self.max_after) // self.block_length) + 1

    def block_bytes(self, name: str) -> int:
        """The bytes of one column of a block, before compression."""
        return self.block_length * count_bytes({name: self.rows[name]})

    @property
    def max_before(self) -> int:
        return self.stack - 1 - self.offsets[0]

    @property
    def max_after(self) -> int:
        return self.offsets[-1]


@dataclass(frozen=True)
class Packed:
    """Compressed blocks of one column, back to back."""

    data: np.ndarray  # uint8
    sizes: np.ndarray  # int64 bytes of each block of a chunk, or of each item's blocks in a batch

    def at(self, index: int) -> "Packed":
        start = int(self.sizes[:index].sum())
        return Packed(self.data[start : start + int(self.sizes[index].sum())], self.sizes[index])


class Source(NamedTuple):
    """The replay process that gave some consecutive items of a batch, and knows their keys."""

    shard: int
    incarnation: str
    items: int
    collected_steps: int = 0  # its totals when it gave them
    extra_steps: int = 0  # trained beyond `replay.ratio`


@dataclass(frozen=True)
class Chunk:
    """One shipment of an actor: at most one block per environment, and the records they end.

    The rows of `spans` say where each record lies: the block that holds its last row; its anchor,
    counted from that block's start; its rows before and after; and the steps that it alone adds.
    """

    streams: np.ndarray  # [block] int64, the environment's index within its actor
    block_numbers: np.ndarray  # [block] int64, counted within each stream
    rows: Arrays  # [block, block_length, player, ...]
    spans: np.ndarray  # [SPAN_FIELDS, record] int64
    priorities: np.ndarray | None  # [record] float32, or None to leave them to replay
    records: Arrays  # [record, ...]
    packed: dict[str, Packed] = field(default_factory=dict)  # in place of some of `rows`
    checksum: int = 0  # CRC-32 of all packed data

    @property
    def record_count(self) -> int:
        return self.spans.size // SPAN_FIELDS


@dataclass(frozen=True)
class Batch:
    """Items as replay has sampled them."""

    keys: np.ndarray  # [batch] int64
    weights: np.ndarray  # [batch] float32 importance weights, the largest being 1
    before: np.ndarray  # [batch] real rows before the anchor
    after: np.ndarray  # [batch] real rows after the anchor
    rows: Arrays  # [time, batch, player, ...]
    records: Arrays  # [batch, ...]
    # What the weights were divided by, which makes those of different batches comparable.
    weight_scale: np.ndarray = field(default_factory=lambda: np.ones(()))
    sources: tuple[Source, ...] = ()
    # Until the learner unpacks them into `rows`: each item's blocks, and its anchor's row in them.
    packed: dict[str, Packed] = field(default_factory=dict)
    anchors: np.ndarray | None = None

    @property
    def collected_steps(self) -> int:
        return sum(source.collected_steps for source in self.sources)

    @property
    def extra_steps(self) -> int:
        return sum(source.extra_steps for source in self.sources)

    def count_trained(self, steps_per_item: int) -> int:
        """Steps that are neither burn-in nor padding."""
        return int(np.minimum(self.after, steps_per_item).sum())

    def at(self, index: int) -> "Batch":
        """One of several batches that are stacked on a leading axis."""
        return Batch(
            self.keys[index],
            self.weights[index],
            self.before[index],
            self.after[index],
            at(self.rows, index),
            at(self.records, index),
            self.weight_scale[index],
            self.sources,
            {name: packed.at(index) for name, packed in self.packed.items()},
            None if self.anchors is None else self.anchors[index],
        )


class Exploring(NamedTuple):
    """An actor's own state, with which a policy explores for it."""

    first: np.ndarray  # [batch], True at an episode's first step
    envs: np.ndarray  # [batch] indices among all environments of the run
    rng: np.random.Generator
    carried: Arrays  # [batch, player, ...] that exploration kept from the step before


class PolicyStep(NamedTuple):
    """What a policy answers for one row of some environments, as `[batch, player, ...]` arrays."""

    action: Tree  # in the form that `ActionSpace` describes
    state: np.ndarray | None  # recurrent, after the row
    outputs: Arrays  # the network's
    decision: Arrays  # the evaluation action and what goes with it, if that was computed
    extras: Arrays  # to store with the action
    carried: Arrays

    @property
    def shown(self) -> Arrays:
        """The decision without its action: what users see beside that."""
        return {
            name: one for name, one in self.decision.items() if name.partition("[")[0] != ACTION
        }


class Round(NamedTuple):
    """A learner's call for one rollout of every environment, with the weights that carry it."""

    number: int
    seconds: float  # after which an actor ships what it has. 0 is no limit.


class Version(NamedTuple):
    """Names one set of weights. A learner that restarts counts some updates again, but never under
    the same incarnation."""

    incarnation: str
    updates: int
    round: Round | None = None


@dataclass(frozen=True)
class Weights:
    version: Version
    env_steps: int  # of the run, when these weights were made
    arrays: Arrays
