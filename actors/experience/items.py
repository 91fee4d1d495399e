"""The two kinds of record: Ape-X's n-step transitions and R2D2's sequences."""

from typing import Any

import numpy as np

from ...agents.networks.spec import Blueprint
from ...configs.schema import Config
from ...core.experience import (
    ACTION,
    DISCOUNT,
    RETURN,
    STATE,
    TERMINATED,
    Arrays,
    Column,
    Layout,
    count_bytes,
    observation_columns,
)
from ...core.spec import EnvSpec
from .builder import Items, Outcome
from .history import History, Windows, input_columns

PACKED_MIN_BYTES = 2048  # a smaller image costs more to decode than it saves
# Stored runs depend on these two.
_BLOCK_LENGTH = 16
_TRANSITION_BLOCK_BYTES = 2**18


def _blocks(config: Config, spec: EnvSpec) -> dict[str, Any]:
    """Their length, and which images are compressed. Stacks are rebuilt while unpacking, so
    stacked ones all are."""
    columns = observation_columns(spec)
    images = [leaf for leaf in spec.leaves if leaf.height_axis is not None]
    packed = tuple(
        leaf.name
        for leaf in images
        if leaf.stack > 1 or count_bytes({"": columns[leaf.name]}) >= PACKED_MIN_BYTES
    )
    length = _BLOCK_LENGTH
    if packed and not config.recurrent:  # a transition decodes whole blocks for two observations
        fitting = _TRANSITION_BLOCK_BYTES // count_bytes({name: columns[name] for name in packed})
        length = min(length, max(1, fitting))
    stack = max(leaf.stack for leaf in spec.leaves)
    return {"block_length": config.replay.block_length or length, "packed": packed, "stack": stack}


class Transitions:
    """One for every step: its action, the discounted reward of up to n steps, and what follows."""

    def __init__(self, config: Config, blueprint: Blueprint) -> None:
        players = (blueprint.spec.players,)
        self.stride = 1
        self.layout = Layout(
            rows=observation_columns(blueprint.spec),
            records={
                ACTION: Column(players, "int64"),
                RETURN: Column(players, "float32"),
                DISCOUNT: Column((1,), "float32"),
            },
            offsets=(0, config.agent.n_step),
            trained_steps=1,
            **_blocks(config, blueprint.spec),
        )

    def records(self, history: History, windows: Windows, outcome: Outcome) -> Arrays:
        return {
            ACTION: outcome.actions[0],
            RETURN: outcome.n_step.returns[0],
            DISCOUNT: outcome.n_step.discounts[0],
        }


class Sequences:
    """One for every `stride` steps of an episode, with the state from where its burn-in begins."""

    def __init__(self, config: Config, blueprint: Blueprint) -> None:
        agent = config.agent
        self.stride = agent.sequence_stride
        self.layout = Layout(
            rows=input_columns(blueprint),
            records={
                STATE: Column(blueprint.state_shape, "float32"),
                TERMINATED: Column((), "bool"),
            },
            offsets=tuple(range(-agent.burn_in, agent.sequence_length + agent.n_step)),
            trained_steps=agent.sequence_length,
            **_blocks(config, blueprint.spec),
        )

    def records(self, history: History, windows: Windows, outcome: Outcome) -> Arrays:
        burn_in_start = windows.anchor - np.minimum(windows.age, -self.layout.offsets[0])
        return {
            STATE: history.read(STATE, windows.env, burn_in_start),
            TERMINATED: outcome.terminated,
        }


def choose_items(config: Config, blueprint: Blueprint) -> Items:
    return (Sequences if config.recurrent else Transitions)(config, blueprint)
