"""Turns an actor's moves into chunks: blocks of rows, and records with their first priorities."""

from typing import NamedTuple, Protocol

import numpy as np

from ...agents import td
from ...agents.networks.spec import Blueprint
from ...configs.schema import AgentConfig
from ...core.experience import PREVIOUS_ACTION, REWARD, TERMINATED, Arrays, Chunk, Layout
from ...core.spec import MASK
from ...envs.batched import Step
from ...protocol import packing
from ..players import PolicyStep
from .history import History, Q, Windows


class Outcome(NamedTuple):
    """What followed each window's anchor."""

    actions: np.ndarray  # [time, record, player]
    n_step: td.NStep
    terminated: np.ndarray  # [record]


class Items(Protocol):
    """One kind of record: a transition or a sequence."""

    layout: Layout
    stride: int

    def records(self, history: History, windows: Windows, outcome: Outcome) -> Arrays: ...


class ChunkBuilder:
    def __init__(self, items: Items, config: AgentConfig, blueprint: Blueprint, envs: int) -> None:
        self._items, self._config = items, config
        self._masked, self._vdn = blueprint.spec.mask_source is not None, blueprint.spec.vdn
        self._history = History(blueprint, items.layout, envs)
        self._moves = 0

    def add(self, step: Step, move: PolicyStep) -> Chunk | None:
        self._history.append(step, move)
        self._moves += 1
        if self._moves % self._items.layout.block_length:
            return None
        streams, starts, rows = self._history.take_blocks()
        return self._build(streams, starts, rows) if len(streams) else None

    def _build(self, streams: np.ndarray, starts: np.ndarray, rows: Arrays) -> Chunk:
        history, layout, config = self._history, self._items.layout, self._config
        windows = history.windows(streams, starts, self._items.stride)
        # [time, record], where times past a window's end repeat its last row.
        times = windows.anchor + np.minimum(np.arange(layout.max_after + 1)[:, None], windows.after)

        terminated = history.read(TERMINATED, windows.env, times[-1])
        rewards = history.read(REWARD, windows.env, times[1:])
        actions = history.read(PREVIOUS_ACTION, windows.env, times[1 : layout.trained_steps + 1])
        n_step = td.n_step_returns(rewards, windows.after, terminated, config.gamma, config.n_step)

        # The Q-values that chose the actions stand in for both of the learner's networks.
        q = history.read(Q, windows.env, times)
        mask = history.read(MASK, windows.env, times) if self._masked else None
        if config.munchausen:
            values = td.soft_value(q, mask, config.munchausen_temperature)
        else:
            values = td.double_q_value(q, q, mask)
        q, mask = q[: layout.trained_steps], None if mask is None else mask[: layout.trained_steps]
        taken, goal = td.value_and_target(
            td.q_of(q, actions),
            mask,
            n_step.returns,
            n_step.discounts,
            td.pick(values, n_step.bootstrap, 0),
            config.value_rescaling,
            self._vdn,
        )
        goal = td.add_munchausen(goal, q, actions, mask, config, self._vdn)
        real = td.trained_steps(n_step.real, mask, self._vdn)

        spans = [
            windows.block,
            windows.anchor - starts[windows.block],
            np.minimum(windows.age, layout.max_before),
            windows.after,
            np.minimum(windows.after, self._items.stride),
        ]
        packed = {name: packing.pack(rows.pop(name)) for name in layout.packed}
        return Chunk(
            streams=streams,
            block_numbers=starts // layout.block_length,
            rows=rows,
            spans=np.stack(spans),
            priorities=td.item_priority(goal - taken, real, config.priority_eta),
            records=self._items.records(history, windows, Outcome(actions, n_step, terminated)),
            packed=packed,
            checksum=packing.checksum(packed.values()),
        )
