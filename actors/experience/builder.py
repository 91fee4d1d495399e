"""Turns an actor's steps into chunks: blocks of rows, and the records that end in them."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...agents.policy.acting import PolicyInput
from ...agents.returns import NStep, item_priority, n_step_returns, valid_players
from ...configs.schema import Config
from ...core.algorithm_facts import AlgorithmFacts
from ...core.experience import (
    ACTION,
    DISCOUNT,
    LEARNED_REWARD,
    NEXT_MASK,
    NEXT_OUTPUTS,
    OUTPUTS,
    PREVIOUS_ACTION,
    RETURN,
    REWARD,
    STATE,
    TERMINATED,
    Arrays,
    Chunk,
    PolicyStep,
    action_columns,
    at,
    row_columns,
)
from ...core.spec import MASK, EnvSpec
from ...envs.batched import Step
from ...protocol import packing
from .history import History, Windows
from .items import choose_layout


class ChunkDraft(NamedTuple):
    """A chunk that lacks only its first priorities."""

    chunk: Chunk
    columns: Arrays  # [time, record, ...] for `first_errors`; empty if there are none to compute
    valid: np.ndarray  # [time, record, 1]
    eta: float

    def finish(self, errors: np.ndarray | None) -> Chunk:
        if errors is None:
            return self.chunk
        valid = self.valid
        if errors.shape != valid.shape:  # one for each player
            valid = valid_players(valid, self.columns.get(MASK))
        return dataclasses.replace(self.chunk, priorities=item_priority(errors, valid, self.eta))


class ChunkBuilder:
    """Keeps recent rows, and drafts a chunk each time that their blocks are full."""

    def __init__(self, config: Config, spec: EnvSpec, facts: AlgorithmFacts, envs: int) -> None:
        self._config, self._facts, self._masked = config.agent, facts, bool(spec.mask_source)
        self._layout = choose_layout(config, spec, facts)
        self._history = History(spec, facts, self._layout, envs, config.agent)
        self._reward = LEARNED_REWARD if LEARNED_REWARD in row_columns(spec) else REWARD
        names = (action_columns(spec, root) for root in (ACTION, PREVIOUS_ACTION))
        self._action_names = list(zip(*names, strict=True))
        self._steps = 0

    def add(self, step: Step, inputs: PolicyInput, answer: PolicyStep) -> ChunkDraft | None:
        self._history.append(step, inputs, answer)
        self._steps += 1
        if self._steps % self._layout.block_length:
            return None
        streams, starts, rows = self._history.take_blocks()
        return self._draft(streams, starts, rows) if len(streams) else None

    def _draft(self, streams: np.ndarray, starts: np.ndarray, rows: Arrays) -> ChunkDraft:
        history, layout, config = self._history, self._layout, self._config
        windows = history.windows(streams, starts)
        # [time, record], where times past a window's end repeat its last row.
        times = windows.anchor + np.minimum(np.arange(layout.max_after + 1)[:, None], windows.after)
        now, following = times[: layout.trained_steps], times[1 : layout.trained_steps + 1]

        terminated = history.read(TERMINATED, windows.env, times[-1])
        rewards = history.read(self._reward, windows.env, times[1:])
        n_step = n_step_returns(rewards, windows.after, terminated, config.gamma, config.n_step)
        # The action of a row is stored in the row that follows it.
        steps = {
            name: history.read(kept, windows.env, following) for name, kept in self._action_names
        }
        steps |= {RETURN: n_step.returns, DISCOUNT: n_step.discounts}
        steps |= {name: history.read(name, windows.env, now) for name in self._facts.extras}

        spans = [
            windows.block,
            windows.anchor - starts[windows.block],
            np.minimum(windows.age, layout.max_before),
            windows.after,
            np.minimum(windows.after, layout.stride),
        ]
        packed = {name: packing.pack(rows.pop(name), layout.codec) for name in layout.packed}
        sequences = self._facts.defaults.sequences
        chunk = Chunk(
            streams=streams,
            block_numbers=starts // layout.block_length,
            rows=rows,
            spans=np.stack(spans),
            priorities=None,
            records=self._sequence_records(windows, terminated) if sequences else at(steps, 0),
            packed=packed,
            checksum=packing.checksum(packed.values()),
        )
        wanted = self._facts.outputs and len(windows.env)
        columns = steps | self._acted_on(windows, now, n_step) if wanted else {}
        return ChunkDraft(chunk, columns, n_step.valid, config.priority_eta)

    def _sequence_records(self, windows: Windows, terminated: np.ndarray) -> Arrays:
        if STATE not in self._layout.records:
            return {TERMINATED: terminated}
        burn_in_start = windows.anchor - np.minimum(windows.age, -self._layout.offsets[0])
        return {
            STATE: self._history.read(STATE, windows.env, burn_in_start),
            TERMINATED: terminated,
        }

    def _acted_on(self, windows: Windows, now: np.ndarray, n_step: NStep) -> Arrays:
        """The network's outputs and the masks, at each step and where its target bootstraps."""
        read, envs = self._history.read, windows.env
        later = windows.anchor + np.minimum(n_step.bootstrap[..., 0], windows.after)
        columns = {}
        for name in self._facts.outputs:
            columns[f"{OUTPUTS}/{name}"] = read(f"{OUTPUTS}/{name}", envs, now)
            columns[f"{NEXT_OUTPUTS}/{name}"] = read(f"{OUTPUTS}/{name}", envs, later)
        if self._masked:
            columns |= {MASK: read(MASK, envs, now), NEXT_MASK: read(MASK, envs, later)}
        return columns
