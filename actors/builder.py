"""Turns an actor's steps into chunks: blocks of rows, and the records that end in them."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..agents.policy.acting import PolicyInput
from ..agents.returns import NStep, item_priority, n_step_returns, valid_players
from ..agents.spec import clip_rewards
from ..configs.agent import AgentConfig
from ..configs.schema import Config
from ..core.algorithm_facts import AlgorithmFacts
from ..core.experience import (
    ACTION,
    DISCOUNT,
    EPISODE_STEP,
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
    Column,
    Layout,
    PolicyStep,
    action_columns,
    allocate,
    at,
    count_bytes,
    row_columns,
)
from ..core.leaves import MASK
from ..core.ragged import widened
from ..core.spec import EnvSpec
from ..envs.batched import Step
from ..protocol import packing
from ..storage.archive import add_prefix
from .layout import choose_layout

_AGE = "age"  # steps since the episode's start
_LAST = "last"


class Windows(NamedTuple):
    """Stretches of one episode each. All arrays are `[record]`."""

    block: np.ndarray  # which of the shipped blocks holds its last row
    env: np.ndarray
    anchor: np.ndarray  # the row's number in its stream
    age: np.ndarray  # steps of the episode before the anchor
    after: np.ndarray  # steps from the anchor to the window's end


def history_bytes(spec: EnvSpec, facts: AlgorithmFacts, layout: Layout) -> int:
    """The bytes that a `ChunkBuilder` takes for each environment."""
    return _ring_size(layout) * count_bytes(_columns(spec, facts))


def _ring_size(layout: Layout) -> int:
    """The rows to keep: two blocks that wait to be shipped, and all that their records reach."""
    return 2 * layout.block_length + layout.max_before + layout.max_after


def _columns(spec: EnvSpec, facts: AlgorithmFacts) -> dict[str, Column]:
    columns = row_columns(spec) | facts.extras | add_prefix(OUTPUTS, facts.outputs)
    if shape := facts.stored_state_shape:
        columns[STATE] = Column((spec.players, *shape), "float32")
    return columns | {
        _AGE: Column((), "int64"),
        _LAST: Column((), "bool"),
        TERMINATED: Column((), "bool"),
    }


def learned_reward(step: Step, age: np.ndarray, spec: EnvSpec, agent: AgentConfig) -> np.ndarray:
    """The column `LEARNED_REWARD`, for rows that lie `age` steps into their episodes."""
    reward = step.reward
    if origin := spec.reward_origin:
        reward = origin.centre(reward, age, step.terminated, agent.gamma)
    return clip_rewards(reward, agent.reward_clip)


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
    """Keeps recent rows, and drafts a chunk each time that their blocks are full.

    Each environment has a ring of rows with its own count, since a `Step` may cover few.
    """

    def __init__(self, config: Config, spec: EnvSpec, facts: AlgorithmFacts, envs: int) -> None:
        self._agent, self._spec, self._facts = config.agent, spec, facts
        self._layout = choose_layout(config, spec, facts)
        self._size, self._steps = _ring_size(self._layout), 0
        self._written, self._shipped, self._age = np.zeros((3, envs), np.int64)
        self._columns = allocate(_columns(spec, facts), envs * self._size)
        self._outputs = {f"{OUTPUTS}/{name}": name for name in facts.outputs}
        names = (action_columns(spec, root) for root in (ACTION, PREVIOUS_ACTION))
        self._action_names = list(zip(*names, strict=True))

    def add(self, step: Step, inputs: PolicyInput, answer: PolicyStep) -> ChunkDraft | None:
        self._append(step, inputs, answer)
        self._steps += 1
        if self._steps % self._layout.block_length:
            return None
        full = np.flatnonzero(self._written - self._shipped >= self._layout.block_length)
        return self._draft(full) if len(full) else None

    def _append(self, step: Step, inputs: PolicyInput, answer: PolicyStep) -> None:
        """Adds a row to each of the step's environments, with what the policy made of it."""
        assert inputs.stored_rows is not None
        envs = step.envs
        self._age[envs] = age = np.where(step.first, 0, self._age[envs] + 1)
        row = {_AGE: age, _LAST: step.last, TERMINATED: step.terminated}
        if LEARNED_REWARD in self._columns:
            row[LEARNED_REWARD] = learned_reward(step, age, self._spec, self._agent)
        if inputs.state is not None and STATE in self._columns:
            row[STATE] = inputs.state[..., : self._columns[STATE].shape[-1]]
        places = self._places(envs, self._written[envs])
        row |= {column: answer.outputs[name] for column, name in self._outputs.items()}
        for name, values in (inputs.stored_rows | answer.extras | row).items():
            if self._layout.ragged:
                values = self._fit_ring(name, values)
            self._columns[name][places] = values
        self._written[envs] += 1

    def _fit_ring(self, name: str, values: np.ndarray) -> np.ndarray:
        """Makes a ring as wide as the widest values so far, and returns these in that width."""
        ring = self._columns[name]
        if ring.shape[2:] == values.shape[2:]:
            return values
        if not self._steps:
            ring = np.zeros(ring.shape[:2] + values.shape[2:], ring.dtype)
        self._columns[name] = ring = widened(ring, values.shape[2:])
        return widened(values, ring.shape[2:])

    def _read(self, name: str, envs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._columns[name].take(self._places(envs, rows), 0)

    def _places(self, envs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return envs * self._size + rows % self._size

    def _windows(self, envs: np.ndarray, starts: np.ndarray) -> Windows:
        """The windows whose last row is in one of these blocks, so each is found exactly once.

        A window opens at every `stride`-th step of an episode, and closes after the layout's
        `max_after` steps or at the episode's final observation.
        """
        reach, length = self._layout.max_after, self._layout.block_length
        offsets = np.arange(-reach, length)
        rows = starts[:, None] + offsets
        last, age = self._read(_LAST, envs[:, None], rows), self._read(_AGE, envs[:, None], rows)
        ahead = np.where(last, offsets, length)
        episode_end = np.minimum.accumulate(ahead[:, ::-1], 1)[:, ::-1]
        end = np.minimum(offsets + reach, episode_end)
        opens = (rows >= 0) & ~last & (age % self._layout.stride == 0)
        # In the order of their ends, so that replay evicts from all streams evenly.
        place, block = np.nonzero((opens & (end >= 0) & (end < length)).T)
        after = end[block, place] - offsets[place]
        return Windows(block, envs[block], rows[block, place], age[block, place], after)

    def _draft(self, streams: np.ndarray) -> ChunkDraft:
        """Ships the next block of each of these environments."""
        read, layout, config = self._read, self._layout, self._agent
        starts = self._shipped[streams]
        self._shipped[streams] += layout.block_length
        numbers = starts[:, None] + np.arange(layout.block_length)
        rows = {name: read(name, streams[:, None], numbers) for name in layout.rows}
        windows = self._windows(streams, starts)
        # [time, record], where times past a window's end repeat its last row.
        times = windows.anchor + np.minimum(np.arange(layout.max_after + 1)[:, None], windows.after)
        now, following = times[: layout.trained_steps], times[1 : layout.trained_steps + 1]

        terminated = read(TERMINATED, windows.env, times[-1])
        reward = LEARNED_REWARD if LEARNED_REWARD in self._columns else REWARD
        rewards = read(reward, windows.env, times[1:])
        n_step = n_step_returns(rewards, windows.after, terminated, config.gamma, config.n_step)
        # The action of a row is stored in the row that follows it.
        steps = {name: read(kept, windows.env, following) for name, kept in self._action_names}
        steps |= {RETURN: n_step.returns, DISCOUNT: n_step.discounts}
        steps |= {name: read(name, windows.env, now) for name in self._facts.extras}

        spans = [
            windows.block,
            windows.anchor - starts[windows.block],
            np.minimum(windows.age, layout.max_before),
            windows.after,
            np.minimum(windows.after, layout.stride),
        ]
        packed = {name: packing.pack_column(rows, name, layout) for name in layout.packed}
        records = {TERMINATED: terminated} if self._facts.defaults.sequences else at(steps, 0)
        if STATE in layout.records:
            burn_in_start = windows.anchor - np.minimum(windows.age, -layout.offsets[0])
            records[STATE] = read(STATE, windows.env, burn_in_start)
        if EPISODE_STEP in layout.records:
            records[EPISODE_STEP] = windows.age.astype(np.int32)
        chunk = Chunk(
            streams=streams,
            block_numbers=starts // layout.block_length,
            rows={name: rows[name] for name in layout.plain_rows},
            spans=np.stack(spans),
            priorities=None,
            records=records,
            packed=packed,
            checksum=packing.checksum(packed.values()),
        )
        wanted = self._facts.outputs and len(windows.env)
        columns = steps | self._acted_on(windows, now, n_step) if wanted else {}
        return ChunkDraft(chunk, columns, n_step.valid, config.priority_eta)

    def _acted_on(self, windows: Windows, now: np.ndarray, n_step: NStep) -> Arrays:
        """The network's outputs and the masks, at each step and where its target bootstraps."""
        read, envs = self._read, windows.env
        later = windows.anchor + np.minimum(n_step.bootstrap[..., 0], windows.after)
        columns = {}
        for name in self._facts.outputs:
            columns[f"{OUTPUTS}/{name}"] = read(f"{OUTPUTS}/{name}", envs, now)
            columns[f"{NEXT_OUTPUTS}/{name}"] = read(f"{OUTPUTS}/{name}", envs, later)
        if self._spec.has_masks:
            columns |= {MASK: read(MASK, envs, now), NEXT_MASK: read(MASK, envs, later)}
        return columns
