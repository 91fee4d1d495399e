"""Turns an actor's steps into rollouts, which have a fixed length and run across episode ends."""

import copy

import numpy as np

from ..agents.policy.acting import PolicyInput
from ..configs.schema import Config
from ..core import ragged
from ..core.algorithm_facts import AlgorithmFacts
from ..core.experience import (
    LEARNED_REWARD,
    STATE,
    TERMINATED,
    Arrays,
    PolicyStep,
    Version,
    allocate,
    as_wide_as,
)
from ..core.rollouts import (
    ACTED,
    FRAME_INDEX,
    NO_STATE,
    STATE_INDEX,
    RolloutChunk,
    rollout_columns,
)
from ..core.spec import EnvSpec
from ..envs.batched import Step
from ..protocol import packing
from .builder import learned_reward
from .layout import choose_layout


class RolloutBuilder:
    """Keeps the rows since the last `cut`. Call `observe` with each new row, and then `add`.

    A `Step` may cover only some environments, as at a lost life. Those then have more rows, and
    the others' rollouts are padded.
    """

    def __init__(self, config: Config, spec: EnvSpec, facts: AlgorithmFacts, envs: int) -> None:
        self._agent, self._spec, self._extras, self._count = config.agent, spec, facts.extras, envs
        self._layout = choose_layout(config, spec, facts)
        self._columns = rollout_columns(self._layout)
        self._age = np.zeros(envs, np.int64)
        self._rows: list[Arrays] = []
        self._envs: list[np.ndarray] = []
        self._answered = True
        self.length = 0
        """The steps since the last cut that have covered all environments."""
        self.can_cut = False
        """Whether the newest row is every environment's, so that no action is under way."""

    def observe(self, step: Step, inputs: PolicyInput) -> None:
        """Takes the row that the policy is asked about next, unless it has that already."""
        if not self._answered:
            return
        row = self._row_of(step, inputs)
        self._newest, self._answered = (step, inputs, row), False
        self.can_cut = len(step.envs) == self._count and not step.repeats
        self.length += self.can_cut and bool(self._rows)
        self._append(step, inputs, row.copy())

    def add(self, answer: PolicyStep) -> None:
        """Takes what the policy made of the newest row."""
        self._rows[-1] |= {name: column.copy() for name, column in answer.extras.items()}
        self._answered = True

    def cut(self, version: Version, seconds: float) -> RolloutChunk:
        """Ends the rollouts at the newest row, with which the next ones begin."""
        assert self.can_cut and not self._answered
        self._rows[-1] |= allocate(self._extras, self._count)
        chunk = self._take_rows(version, seconds)
        step, inputs, row = self._newest
        self._append(step, inputs, row.copy())
        return chunk

    def _row_of(self, step: Step, inputs: PolicyInput) -> Arrays:
        assert inputs.stored_rows is not None
        row = inputs.stored_rows | {ACTED: ~step.last, TERMINATED: step.terminated}
        if LEARNED_REWARD in self._columns:
            self._age[step.envs] = age = np.where(step.first, 0, self._age[step.envs] + 1)
            row[LEARNED_REWARD] = learned_reward(step, age, self._spec, self._agent)
        return row

    def _take_rows(self, version: Version, seconds: float) -> RolloutChunk:
        envs = np.concatenate(self._envs)
        counts = np.bincount(envs)
        times = np.minimum(np.arange(counts.max())[:, None], counts - 1)  # padding repeats the last
        places = envs.argsort(kind="stable")[counts.cumsum() - counts + times]
        rows = {
            name: ragged.join([row[name] for row in self._rows]).astype(dtype).take(places, 0)
            for name, (_, dtype) in self._columns.items()
        }
        rows[ACTED] &= times < counts - 1
        codec = self._layout.codec
        frames = {
            name: packing.pack_whole(np.concatenate(many), codec)
            for name, many in self._frames.items()
        }
        states = np.concatenate(self._states) if self._states else None
        self._rows, self._envs, self.length = [], [], 0
        return RolloutChunk(version, seconds, rows, states, frames)

    def _append(self, step: Step, inputs: PolicyInput, row: Arrays) -> None:
        envs = step.envs
        if not self._rows:
            self._frames: dict[str, list[np.ndarray]] = {}
            self._states: list[np.ndarray] = []
            self._sequence_steps = np.full(self._count, self._agent.sequence_length)
            self._state_count = 0
        if self._layout.packed and self._rows:
            assert inputs.exploring
            row[FRAME_INDEX] = self._add_frames(step, inputs.exploring.first, row)
        elif self._layout.packed:
            row[FRAME_INDEX] = self._add_stacks(envs, inputs.rows)
        if STATE in self._layout.records:
            assert inputs.state is not None
            row[STATE_INDEX] = self._add_states(step, inputs.state)
        self._rows.append(row)
        self._envs.append(envs)

    def _add_stacks(self, envs: np.ndarray, rows: Arrays) -> np.ndarray:
        """Begins the frames: a blank one for an episode's first stacks, and these whole stacks."""
        stack = self._layout.stack
        for name in self._layout.packed:
            frames = rows[name].swapaxes(1, 2) if stack > 1 else rows[name]
            frames = frames.reshape(-1, *self._layout.rows[name].shape)
            self._frames[name] = [np.zeros_like(frames[:1]), frames]
        self._frame_count = 1 + len(envs) * stack
        indices = np.arange(1, self._frame_count).reshape(-1, stack)
        self._stacks = indices[envs.argsort()]
        return indices

    def _add_frames(self, step: Step, forgotten: np.ndarray, row: Arrays) -> np.ndarray:
        """Adds each row's newest frame, and returns where the frames of its stack are."""
        for name, frames in self._frames.items():
            frames.append(row[name])
        first, self._frame_count = self._frame_count, self._frame_count + len(step.envs)
        earlier = self._stacks[step.envs, 1:] * ~forgotten[:, None]
        indices = np.column_stack([earlier, np.arange(first, self._frame_count)])
        if not step.repeats:
            self._stacks[step.envs] = indices
        return indices

    def _add_states(self, step: Step, state: np.ndarray) -> np.ndarray:
        """Starts a sequence with each episode, and wherever one has `agent.sequence_length`."""
        steps = self._sequence_steps[step.envs]
        starts = step.first | (steps >= self._agent.sequence_length)
        self._sequence_steps[step.envs] = np.where(starts, 1, steps + 1)
        indices = np.where(starts, self._state_count + starts.cumsum() - 1, NO_STATE)
        self._states.append(state[starts])
        self._state_count += len(self._states[-1])
        return indices


class SeatRolloutBuilder(RolloutBuilder):
    """The same for the seats of games, of which some always wait for the outcome of a move.

    A rollout ends at each seat's last move. That move opens the next, so it is trained on one round
    later than the others that its weights made.
    """

    def __init__(self, config: Config, spec: EnvSpec, facts: AlgorithmFacts, envs: int) -> None:
        super().__init__(config, spec, facts, envs)
        columns, items = self._columns | self._layout.rows, self._layout.ragged
        one_item = dict.fromkeys(items.values(), np.zeros((1, 1)))  # and then as many as come
        self._latest = allocate(as_wide_as(one_item, columns, items, 0), envs)
        self._latest.pop(STATE_INDEX, None)
        self._latest.pop(FRAME_INDEX, None)
        self._latest_stacks: Arrays = {}
        for leaf in spec.plain_leaves:
            self._latest[leaf.name][:] = leaf.blank
            if leaf.name in self._layout.packed:
                self._latest_stacks[leaf.name] = leaf.example(envs)[:, None]
        self._latest_states = allocate(self._layout.records, envs).get(STATE)
        self.can_cut = True
        self._begin()

    def observe(self, step: Step, inputs: PolicyInput) -> None:
        self._asked = step, inputs

    def add(self, answer: PolicyStep) -> None:
        step, inputs = self._asked
        row = self._row_of(step, inputs)
        row |= {name: column.copy() for name, column in answer.extras.items()}
        newest = row.copy()
        for name in self._layout.ragged:
            self._latest[name] = ragged.widened(self._latest[name], row[name].shape[2:])
            newest[name] = ragged.widened(row[name], self._latest[name].shape[2:])
        for latest, given in ((self._latest, newest), (self._latest_stacks, inputs.rows)):
            for name, column in latest.items():
                column[step.envs] = given[name]
        if self._latest_states is not None:
            self._latest_states[step.envs] = inputs.state
        self._append(step, inputs, row)
        self._lengths[step.envs] += 1
        self.length = int(self._lengths.max())

    def cut(self, version: Version, seconds: float) -> RolloutChunk:
        chunk = self._take_rows(version, seconds)
        self._begin()
        return chunk

    def _begin(self) -> None:
        envs, no = np.arange(self._count), np.zeros(self._count, bool)
        self._lengths = np.zeros_like(envs)
        row, stacks = copy.deepcopy((self._latest, self._latest_stacks))
        step = Step(envs, {}, np.zeros(0), no, no, no)
        self._append(step, PolicyInput(stacks, self._latest_states), row)


def rollout_builder(
    config: Config, spec: EnvSpec, facts: AlgorithmFacts, envs: int
) -> RolloutBuilder:
    return (SeatRolloutBuilder if spec.sides else RolloutBuilder)(config, spec, facts, envs)
