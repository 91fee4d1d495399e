"""Demonstrated episodes as replay's items, which a learner holds beside the run's replay."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ..actors.builder import ChunkBuilder
from ..agents.policy.acting import ActorState
from ..agents.policy.runner import PolicyRunner
from ..core.demonstrations import INPUT_REWARD, LAST
from ..core.experience import (
    PREVIOUS_ACTION,
    REWARD,
    TERMINATED,
    Arrays,
    Batch,
    PolicyStep,
    action_columns,
    seen_columns,
)
from ..core.trees import unflatten
from ..envs.batched import Step
from ..replay.blocks import Streams
from ..replay.table import Table
from ..roles.place import Plan

_STREAMS = 64  # episodes that are gone through at once
_PASSES = 50  # over all items, after which their recurrent states are computed again
_LEAST_BATCHES = 50


class DemonstrationTable:
    """Builds the items just as an actor does, and draws them uniformly. None is ever evicted.

    With memory, `weights` gives the learner's newest, with which stored states are kept fresh.
    """

    def __init__(
        self, plan: Plan, rows: Arrays, rng: np.random.Generator, weights: Callable[[], Arrays]
    ) -> None:
        self._plan, self._rows, self._rng, self._weights = plan, rows, rng, weights
        self._runner = PolicyRunner(plan.agent) if plan.facts.algorithm.state_shape else None
        self._batches = 0
        self._table = self._build()

    def sample(self, count: int) -> Batch:
        self._batches += 1
        if self._runner and self._batches > max(_LEAST_BATCHES, _PASSES * len(self._table) / count):
            self._table, self._batches = self._build(), 0
        return self._table.sample(1, count).at(0)

    def _build(self) -> Table:
        plan, rows, layout, runner = self._plan, self._rows, self._plan.layout, self._runner
        ends = np.flatnonzero(rows[LAST]) + 1
        # Each stream has a stretch of whole episodes, and then waits in its final row.
        ends = ends[
            [part[-1] for part in np.array_split(range(len(ends)), min(len(ends), _STREAMS))]
        ]
        starts, envs = np.append(0, ends[:-1]), np.arange(len(ends))
        facts = dataclasses.replace(plan.facts.algorithm, outputs={})
        builder = ChunkBuilder(plan.config, plan.spec, facts, len(envs))
        gathered = dataclasses.replace(plan.spec, sets=())  # the rows have the agent's form
        state = ActorState(gathered, facts.state_shape, plan.agent.input_reward_clip, len(envs))
        table = Table(layout, int(ends[-1]), 0, 0, self._rng)
        streams = Streams(len(envs), layout.depth)
        if runner:
            runner.load(self._weights())
        for time in range((ends - starts).max() + layout.block_length):
            now = np.minimum(starts + time, ends - 1)
            observation = {name: rows[name][now] for name in seen_columns(plan.spec)}
            flags = rows[LAST][now - 1], rows[LAST][now], rows[TERMINATED][now]
            step = Step(envs, observation, rows[REWARD][now], *flags)
            read = rows.get(INPUT_REWARD, rows[REWARD])[now]
            inputs = state.observe(envs, step.first, observation, read)
            after = runner.forward(inputs.rows, inputs.state, False).state if runner else None
            taken = np.minimum(now + 1, ends - 1)
            actions = {
                name: rows[name][taken] for name in action_columns(plan.spec, PREVIOUS_ACTION)
            }
            answer = PolicyStep(unflatten(PREVIOUS_ACTION, actions), after, {}, {}, {}, {})
            state.advance(envs, answer)
            if draft := builder.add(step, inputs, answer):
                table.insert(streams, draft.chunk)
        return table
