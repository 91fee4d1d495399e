"""From a sampled batch to the `TrainingBatch` that an algorithm's loss gets.

It has two stages. `prepare` works in NumPy, ahead of time. An unroller works on tensors and never
looks at their values, so a GPU runs it without waiting for the host, and a graph can hold it.
"""

import itertools

import numpy as np
import torch
from torch import Tensor, nn

from ..agents.networks.network import Network, TargetNetwork, state_shape_of
from ..agents.returns import n_step_returns
from ..agents.tensors import Tensors
from ..configs.schema import AgentConfig
from ..core.errors import ConfigError
from ..core.experience import (
    ACTION,
    DISCOUNT,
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
from ..core.trees import unflatten

_NEXT_TIME = "next_time"  # [time, batch]: the row, after the burn-in, where a target bootstraps
_START = "start"  # [batch]: the time of an item's first real row
_SKIPPED = "skipped"  # as long as the burn-in that is padding in every item


class Transitions:
    """Items with two rows: where their action was taken, and where their target bootstraps."""

    # The time of an item's first trained row, the steps between items, and those that it trains.
    anchor, stride, length = 0, 1, 1

    def prepare(self, batch: Batch) -> tuple[Arrays, Arrays, np.ndarray]:
        """The rows, all else that `unroller` needs, and `[time, batch, 1]`: False for padding."""
        # `column[None]` has a stride of 0, which a copy for alignment would change under a graph.
        records = {name: one.reshape(1, *one.shape) for name, one in batch.records.items()}
        return batch.rows, records, (batch.after > 0)[None, :, None]

    def unroller(self, rows: Tensors, records: Tensors) -> "_Unroller":
        return _Unroller(rows, records)


class _Unroller:
    """Runs networks on one batch of transitions."""

    def __init__(self, rows: Tensors, records: Tensors) -> None:
        self.action, self.extras = unflatten(ACTION, records), unflatten(EXTRAS, records)
        self._rows, self._now = rows, at(rows, slice(1))

    def rows(self) -> Tensors:
        return self._now

    def next_rows(self) -> Tensors:
        return {name: self.at_next(column) for name, column in self._rows.items()}

    def next_column(self, name: str) -> Tensor | None:
        return self.at_next(self._rows[name]) if name in self._rows else None

    def at_next(self, column: Tensor) -> Tensor:
        return column[1:2]

    def current(self, network: nn.Module) -> Tensors:
        return self._run(network, self._now)

    @torch.no_grad()
    def next(self, network: nn.Module) -> Tensors:
        return self._run(network, self.next_rows())

    def current_and_next(self, network: nn.Module) -> tuple[Tensors, Tensors]:
        return self.current(network), self.next(network)

    def _run(self, network: nn.Module, rows: Tensors) -> Tensors:
        shape = state_shape_of(network)
        result = network(rows, self._first_state(network, shape) if shape else None)
        if not (isinstance(result, tuple) and isinstance(result[0], dict)):
            raise ConfigError(
                "a network that a batch runs should give (a dict of outputs, its state)"
            )
        return result[0]

    def _first_state(self, network: nn.Module, shape: tuple[int, ...]) -> Tensor:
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
        if IMITATION in batch.records:
            records[IMITATION] = batch.records[IMITATION].reshape(1, -1, 1)
        return at(batch.rows, slice(first + reach + 1)), records, n_step.valid

    def unroller(self, rows: Tensors, records: Tensors) -> _Unroller:
        return _SequenceUnroller(self, rows, records)


class _SequenceUnroller(_Unroller):
    """Runs networks on one batch of sequences, from the states after their burn-in."""

    def __init__(self, items: Sequences, rows: Tensors, records: Tensors) -> None:
        self._items, self._all, self._records = items, rows, records
        times = records[_NEXT_TIME]
        self._next = times, torch.arange(times.shape[1], device=times.device)
        self._rows, self._trained = at(rows, slice(items.anchor, None)), slice(len(times))
        self._now = at(self._rows, self._trained)
        self.action = unflatten(PREVIOUS_ACTION, at(self._rows, slice(1, len(times) + 1)))
        self.extras = unflatten(EXTRAS, self._now)

    def at_next(self, column: Tensor) -> Tensor:
        return column[self._next]

    @torch.no_grad()
    def next(self, network: nn.Module) -> Tensors:
        return self.current_and_next(network)[1]

    def current_and_next(self, network: nn.Module) -> tuple[Tensors, Tensors]:
        outputs = self._run(network, self._rows)
        following = {name: self.at_next(one.detach()) for name, one in outputs.items()}
        return at(outputs, self._trained), following

    @torch.no_grad()
    def _first_state(self, network: nn.Module, shape: tuple[int, ...]) -> Tensor:
        """The state after the burn-in. An item that has not started keeps its stored state."""
        inner, source, records = network, network, self._records
        if isinstance(network, TargetNetwork):
            inner, source = network.network, network.source
        stored = self._all[REWARD].new_zeros(*self._all[REWARD].shape[1:], *shape)
        if source is self._items.acting and STATE in records:  # it would mean nothing to another
            stored[..., : records[STATE].shape[-1]] = records[STATE]
        first_times, state = records[_START].view(-1, *[1] * (stored.dim() - 1)), stored
        earliest = len(records.get(_SKIPPED, ()))
        for start, end in itertools.pairwise(one for one in self._items.starts if one >= earliest):
            rows = at(self._all, slice(start, end))
            state = inner.advance(rows, state) if type(inner) is Network else inner(rows, state)[1]
            state = torch.where(first_times <= start, state, stored)
        return state
