"""The layouts of the three kinds of item: n-step transitions, sequences and rollouts."""

from ..configs.schema import Config
from ..core.algorithm_facts import AlgorithmFacts
from ..core.experience import (
    ACTION,
    DISCOUNT,
    EPISODE_STEP,
    RETURN,
    STATE,
    TERMINATED,
    Column,
    Layout,
    action_columns,
    count_bytes,
    ragged_columns,
    row_columns,
    seen_columns,
)
from ..core.spec import EnvSpec

PACKED_MIN_BYTES = 2048  # a smaller image costs more to decode than it saves
# Stored runs depend on these two.
_BLOCK_LENGTH = 16
_TRANSITION_BLOCK_BYTES = 2**18
_TRANSITION_BLOCK_LENGTH_OF_SETS = 4


def choose_layout(config: Config, spec: EnvSpec, facts: AlgorithmFacts) -> Layout:
    """What replay stores for each item, in blocks of how many rows, and which of it compressed."""
    agent, columns, length = config.agent, seen_columns(spec), _BLOCK_LENGTH
    # Stacks are rebuilt while unpacking, so whatever is stacked is compressed too.
    packed = {}
    for leaf in spec.plain_leaves:
        own = {leaf.name: columns[leaf.name]}
        if leaf.stack > 1 or (
            leaf.height_axis is not None and count_bytes(own) >= PACKED_MIN_BYTES
        ):
            packed |= own
    stack, codec = max(leaf.stack for leaf in spec.leaves), config.replay.compression
    ragged = ragged_columns(spec)
    if facts.defaults.items == "rollouts":
        # They ship whole, with the state at the start of each sequence in them.
        steps, shape = agent.rollout_length, facts.state_shape
        records = {STATE: Column((spec.players, *shape), "float32")} if shape else {}
        rows, offsets = row_columns(spec) | facts.extras, tuple(range(steps + 1))
        packing = tuple(packed), stack, steps, codec, ragged
        return Layout(rows, records, offsets, steps, steps, *packing)
    if facts.defaults.sequences:
        # One item for every `stride` steps of an episode, with the state where its burn-in begins.
        rows, shape = row_columns(spec) | facts.extras, facts.stored_state_shape
        records = {STATE: Column((spec.players, *shape), "float32")} if shape else {}
        records[TERMINATED] = Column((), "bool")
        offsets = tuple(range(-agent.burn_in, agent.sequence_length + agent.n_step))
        trained_steps, stride = agent.sequence_length, agent.sequence_stride
    else:
        # One item for every step: its action, its n-step return, and the rows at both ends.
        outcome = {RETURN: Column((spec.players,), "float32"), DISCOUNT: Column((1,), "float32")}
        rows, records = columns, action_columns(spec, ACTION) | outcome | facts.extras
        offsets, trained_steps, stride = (0, agent.n_step), 1, 1
        if packed:  # a transition decodes whole blocks for two observations
            length = min(length, max(1, _TRANSITION_BLOCK_BYTES // count_bytes(packed)))
        if ragged:
            length = min(length, _TRANSITION_BLOCK_LENGTH_OF_SETS)
    if agent.time_baseline:
        records[EPISODE_STEP] = Column((), "int32")
    return Layout(
        rows,
        records,
        offsets,
        block_length=config.replay.block_length or length,
        trained_steps=trained_steps,
        packed=(*packed, *ragged),
        stack=stack,
        stride=stride,
        codec=codec,
        ragged=ragged,
    )
