"""An actor's recent rows, and the windows of them that become records."""

from dataclasses import dataclass

import numpy as np

from ...agents.policy.acting import PolicyInput
from ...agents.spec import clip_rewards
from ...configs.schema import AgentConfig
from ...core.algorithm_facts import AlgorithmFacts
from ...core.experience import (
    LEARNED_REWARD,
    OUTPUTS,
    STATE,
    TERMINATED,
    Arrays,
    Column,
    Layout,
    PolicyStep,
    allocate,
    count_bytes,
    row_columns,
)
from ...core.spec import EnvSpec
from ...envs.batched import Step
from ...storage.archive import add_prefix

_AGE = "age"  # steps since the episode's start
_LAST = "last"


@dataclass(frozen=True)
class Windows:
    """Stretches of one episode each. All arrays are `[record]`."""

    block: np.ndarray  # which of the shipped blocks holds its last row
    env: np.ndarray
    anchor: np.ndarray  # the row's number in its stream
    age: np.ndarray  # steps of the episode before the anchor
    after: np.ndarray  # steps from the anchor to the window's end


def history_bytes(spec: EnvSpec, facts: AlgorithmFacts, layout: Layout) -> int:
    """The bytes that a history takes for each environment."""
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


class History:
    """A ring of rows for each environment. Each has its own count, since a `Step` may cover few."""

    def __init__(
        self, spec: EnvSpec, facts: AlgorithmFacts, layout: Layout, envs: int, agent: AgentConfig
    ) -> None:
        self._layout, self._agent, self._origin = layout, agent, spec.reward_origin
        self._size = _ring_size(layout)
        self._written = np.zeros(envs, np.int64)
        self._shipped = np.zeros(envs, np.int64)
        self._age = np.zeros(envs, np.int64)
        self._columns = allocate(_columns(spec, facts), envs * self._size)
        self._outputs = [(name, self._columns[f"{OUTPUTS}/{name}"]) for name in facts.outputs]

    def append(self, step: Step, inputs: PolicyInput, answer: PolicyStep) -> None:
        """Adds a row to each of the step's environments, with what the policy made of it."""
        assert inputs.stored_rows is not None
        envs = step.envs
        self._age[envs] = age = np.where(step.first, 0, self._age[envs] + 1)
        row = {_AGE: age, _LAST: step.last, TERMINATED: step.terminated}
        if LEARNED_REWARD in self._columns:
            reward = step.reward
            if self._origin:
                reward = self._origin.centre(reward, age, step.terminated, self._agent.gamma)
            row[LEARNED_REWARD] = clip_rewards(reward, self._agent.reward_clip)
        if inputs.state is not None and STATE in self._columns:
            row[STATE] = inputs.state[..., : self._columns[STATE].shape[-1]]
        places = self._places(envs, self._written[envs])
        for name, values in (inputs.stored_rows | answer.extras | row).items():
            self._columns[name][places] = values
        for name, column in self._outputs:
            column[places] = answer.outputs[name]
        self._written[envs] += 1

    def read(self, name: str, envs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._columns[name].take(self._places(envs, rows), 0)

    def take_blocks(self) -> tuple[np.ndarray, np.ndarray, Arrays]:
        """Each environment's next block, if it is full: environments, first rows, rows."""
        length = self._layout.block_length
        envs = np.flatnonzero(self._written - self._shipped >= length)
        starts = self._shipped[envs]
        self._shipped[envs] += length
        rows = starts[:, None] + np.arange(length)
        return (
            envs,
            starts,
            {name: self.read(name, envs[:, None], rows) for name in self._layout.rows},
        )

    def windows(self, envs: np.ndarray, starts: np.ndarray) -> Windows:
        """The windows whose last row is in one of these blocks, so each is found exactly once.

        A window opens at every `stride`-th step of an episode, and closes after the layout's
        `max_after` steps or at the episode's final observation.
        """
        reach, length = self._layout.max_after, self._layout.block_length
        offsets = np.arange(-reach, length)
        rows = starts[:, None] + offsets
        last, age = self.read(_LAST, envs[:, None], rows), self.read(_AGE, envs[:, None], rows)
        ahead = np.where(last, offsets, length)
        episode_end = np.minimum.accumulate(ahead[:, ::-1], 1)[:, ::-1]
        end = np.minimum(offsets + reach, episode_end)
        opens = (rows >= 0) & ~last & (age % self._layout.stride == 0)
        # In the order of their ends, so that replay evicts from all streams evenly.
        place, block = np.nonzero((opens & (end >= 0) & (end < length)).T)
        after = end[block, place] - offsets[place]
        return Windows(block, envs[block], rows[block, place], age[block, place], after)

    def _places(self, envs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return envs * self._size + rows % self._size
