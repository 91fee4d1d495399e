"""From a sampled batch to the `TrainingBatch` that an algorithm's loss gets.

It has two stages. `prepare` works in NumPy, ahead of time. The rest works on tensors and never
looks at their values, so a GPU runs it without waiting for the host, and a graph can hold it.
"""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..agents.networks.network import Network, TargetNetwork
from ..agents.returns import n_step_returns
from ..agents.rollouts import check_remembers
from ..agents.tensors import Tensors
from ..configs.agent import AgentConfig
from ..core.errors import ConfigError
from ..core.experience import (
    ACTION,
    DISCOUNT,
    EPISODE_STEP,
    EXTRAS,
    IMITATION,
    LEARNED_REWARD,
    PREVIOUS_ACTION,
    RETURN,
    REWARD,
    STATE,
    TERMINATED,
    Arrays,
    Batch,
    at,
)
from ..core.trees import Tree, unflatten

_NEXT_TIME = "next_time"  # [time, batch]: the row, after the burn-in, where a target bootstraps
_START = "start"  # [batch]: the time of an item's first real row
_SKIPPED = "skipped"  # as long as the burn-in that is padding in every item


class Transitions:
    """Items with two rows: where their action was taken, and where their target bootstraps."""

    # The time of an item's first trained row, the steps between items, and those that it trains.
    anchor, stride, length = 0, 1, 1

    def prepare(self, batch: Batch) -> tuple[Arrays, Arrays, np.ndarray]:
        """The rows, all else that the device needs, and `[time, batch, 1]`: False for padding."""
        # `column[None]` has a stride of 0, which a copy for alignment would change under a graph.
        records = {name: one.reshape(1, *one.shape) for name, one in batch.records.items()}
        return batch.rows, records, (batch.after > 0)[None, :, None]

    def locate(self, rows: Tensors, records: Tensors) -> tuple[Tree, Tree, Any]:
        """The actions, their extras, and where targets bootstrap in these rows from the anchor."""
        return unflatten(ACTION, records), unflatten(EXTRAS, records), slice(1, 2)

    def first_state(self, *_: Any) -> Tensor:
        raise ConfigError('a network with memory needs an algorithm with items = "sequences"')


class Sequences:
    """Items with `burn_in` rows, then `sequence_length` trained rows, then `n_step` more.

    Their stored states are those of the `acting` network. With `trims`, rows that are padding in
    every item of a batch are left out.
    """

    def __init__(self, config: AgentConfig, acting: nn.Module, trims: bool) -> None:
        self._config, self.acting, self._trims = config, acting, trims
        self.anchor, self.stride = config.burn_in, config.sequence_stride
        self.length = config.sequence_length
        # Anchors are a stride apart, so items can start at only these times.
        self.starts = sorted({0, *range(self.anchor, 0, -self.stride)})

    def prepare(self, batch: Batch) -> tuple[Arrays, Arrays, np.ndarray]:
        config, first = self._config, self.anchor
        reach = int(batch.after.max()) if self._trims else len(batch.rows[REWARD])
        # A row holds the action and the reward that led to it, so those of row t are in row t + 1.
        learned = batch.rows.get(LEARNED_REWARD, batch.rows[REWARD])
        rewards = learned[first + 1 : first + min(self.length, reach) + config.n_step]
        n_step = n_step_returns(
            rewards, batch.after, batch.records[TERMINATED], config.gamma, config.n_step
        )
        records = {
            RETURN: n_step.returns,
            DISCOUNT: n_step.discounts,
            _NEXT_TIME: np.minimum(n_step.bootstrap[..., 0], reach),
            _START: (starts := np.maximum(first - batch.before, 0)),
        }
        if self._trims:  # as a shape, since a tape must not depend on values
            records[_SKIPPED] = np.zeros(starts.min(), bool)
        if STATE in batch.records:
            records[STATE] = batch.records[STATE]
        if EPISODE_STEP in batch.records:
            records[EPISODE_STEP] = (
                batch.records[EPISODE_STEP] + np.indices(n_step.valid.shape[:2])[0]
            )
        if IMITATION in batch.records:
            records[IMITATION] = batch.records[IMITATION].reshape(1, -1, 1)
        return at(batch.rows, slice(first + reach + 1)), records, n_step.valid

    def locate(self, rows: Tensors, records: Tensors) -> tuple[Tree, Tree, Any]:
        times = records[_NEXT_TIME]
        action = unflatten(PREVIOUS_ACTION, at(rows, slice(1, len(times) + 1)))
        extras = unflatten(EXTRAS, at(rows, slice(len(times))))
        return action, extras, (times, torch.arange(times.shape[1], device=times.device))

    @torch.no_grad()
    def first_state(
        self, rows: Tensors, records: Tensors, network: nn.Module, shape: tuple[int, ...]
    ) -> Tensor:
        """The state after the burn-in. An item that has not started keeps its stored state."""
        inner = source = network
        if isinstance(network, TargetNetwork):
            inner, source = network.network, network.source
        stored = rows[REWARD].new_zeros(*rows[REWARD].shape[1:], *shape)
        if source is self.acting and STATE in records:  # it would mean nothing to another
            stored[..., : records[STATE].shape[-1]] = records[STATE]
        first_times, state = records[_START].view(-1, *[1] * (stored.dim() - 1)), stored
        earliest = len(records.get(_SKIPPED, ()))
        for start, end in itertools.pairwise(one for one in self.starts if one >= earliest):
            part = at(rows, slice(start, end))
            state = inner.advance(part, state) if type(inner) is Network else inner(part, state)[1]
            state = torch.where(first_times <= start, state, stored)
        return state


class RolloutPieces(Transitions):
    """The items of a `Minibatch`: steps or sequences, with or without the row that follows.

    Their stored states are those of the `acting` network.
    """

    def __init__(self, acting: nn.Module) -> None:
        self._acting = acting

    def locate(self, rows: Tensors, records: Tensors) -> tuple[Tree, Tree, Any]:
        return *super().locate(rows, records)[:2], (slice(1, None),)

    def first_state(self, *given: Any) -> Tensor:
        _, records, network, _ = given
        check_remembers(network, self._acting)
        return records[STATE]
