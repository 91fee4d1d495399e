"""The layouts of the two kinds of item: n-step transitions, and sequences."""

from typing import Any

from ..configs.schema import Config
from ..core.algorithm_facts import AlgorithmFacts
from ..core.experience import (
    ACTION,
    DISCOUNT,
    RETURN,
    STATE,
    TERMINATED,
    Column,
    Layout,
    action_columns,
    count_bytes,
    observation_columns,
    row_columns,
)
from ..core.spec import EnvSpec

PACKED_MIN_BYTES = 2048  # a smaller image costs more to decode than it saves
# Stored runs depend on these two.
_BLOCK_LENGTH = 16
_TRANSITION_BLOCK_BYTES = 2**18


def choose_layout(config: Config, spec: EnvSpec, facts: AlgorithmFacts) -> Layout:
    return (_sequences if facts.defaults.sequences else _transitions)(config, spec, facts)


def _transitions(config: Config, spec: EnvSpec, facts: AlgorithmFacts) -> Layout:
    """One item for every step: its action, its n-step return, and the rows at both ends."""
    outcome = {RETURN: Column((spec.players,), "float32"), DISCOUNT: Column((1,), "float32")}
    return Layout(
        rows=observation_columns(spec),
        records=action_columns(spec, ACTION) | outcome | facts.extras,
        offsets=(0, config.agent.n_step),
        trained_steps=1,
        **_blocks(config, spec, sequences=False),
    )


def _sequences(config: Config, spec: EnvSpec, facts: AlgorithmFacts) -> Layout:
    """One item for every `stride` steps of an episode, with the state where its burn-in begins."""
    agent, shape = config.agent, facts.stored_state_shape
    state = {STATE: Column((spec.players, *shape), "float32")} if shape else {}
    return Layout(
        rows=row_columns(spec) | facts.extras,
        records=state | {TERMINATED: Column((), "bool")},
        offsets=tuple(range(-agent.burn_in, agent.sequence_length + agent.n_step)),
        trained_steps=agent.sequence_length,
        stride=agent.sequence_stride,
        **_blocks(config, spec, sequences=True),
    )


def _blocks(config: Config, spec: EnvSpec, sequences: bool) -> dict[str, Any]:
    """The blocks' length, and which images are compressed.

    Stacks are rebuilt while unpacking, so whatever is stacked is compressed too.
    """
    columns = observation_columns(spec)
    packed = tuple(
        leaf.name
        for leaf in spec.leaves
        if leaf.stack > 1
        or (
            leaf.height_axis is not None
            and count_bytes({"": columns[leaf.name]}) >= PACKED_MIN_BYTES
        )
    )
    length = _BLOCK_LENGTH
    if packed and not sequences:  # a transition decodes whole blocks for two observations
        fitting = _TRANSITION_BLOCK_BYTES // count_bytes({name: columns[name] for name in packed})
        length = min(length, max(1, fitting))
    stack = max(leaf.stack for leaf in spec.leaves)
    length, codec = config.replay.block_length or length, config.replay.compression
    return {"block_length": length, "packed": packed, "stack": stack, "codec": codec}
