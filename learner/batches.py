"""From a sampled batch to the `TrainingBatch` that an algorithm's loss gets.

It has two stages. `prepare` works in NumPy, ahead of time. `view` works on tensors and never
looks at their values, so a GPU runs it without waiting for the host, and a graph can hold it.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..agents.batch import Steps, Unroller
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
from ..core.spec import MASK
from ..core.trees import unflatten

_NEXT_TIME = "next_time"  # [time, batch]: the row, after the burn-in, where a target bootstraps
_START = "start"  # [batch]: the time of an item's first real row
_SKIPPED = "skipped"  # as long as the burn-in that is padding in every item


class Prepared(NamedTuple):
    rows: Arrays  # [time, batch, player, ...]
    records: Arrays  # all else that `view` needs
    valid: np.ndarray  # [time, batch, 1]: False for padding
    mask: np.ndarray | None  # where the actions were taken


class Transitions:
    """Items with two rows: where their action was taken, and where their target bootstraps.

    With `one_pass`, a network takes both at once. That saves calls, and costs a backward pass over
    rows that need none.
    """

    anchor, stride = 0, 1  # the time of an item's first trained row, and the steps between items

    one_pass = False

    def prepare(self, batch: Batch) -> Prepared:
        # `column[None]` has a stride of 0, which a copy for alignment would change under a graph.
        records = {name: one.reshape(1, *one.shape) for name, one in batch.records.items()}
        mask = batch.rows[MASK][:1] if MASK in batch.rows else None
        return Prepared(batch.rows, records, (batch.after > 0)[None, :, None], mask)

    def view(self, rows: Tensors, records: Tensors) -> tuple[Steps, Unroller]:
        unroller = _TransitionUnroller(rows, self.one_pass)
        steps = Steps(
            action=unflatten(ACTION, records),
            extras=unflatten(EXTRAS, records),
            mask=unroller.rows().get(MASK),
            next_mask=unroller.next_rows().get(MASK),
            returns=records[RETURN],
            discounts=records[DISCOUNT],
        )
        return steps, unroller


class _TransitionUnroller:
    def __init__(self, rows: Tensors, one_pass: bool) -> None:
        self._both, self._one_pass = rows, one_pass
        self._now, self._next = at(rows, slice(1)), at(rows, slice(1, 2))

    def rows(self) -> Tensors:
        return self._now

    def next_rows(self) -> Tensors:
        return self._next

    def current(self, network: nn.Module) -> Tensors:
        return _forward_without_memory(network, self._now)

    def next(self, network: nn.Module) -> Tensors:
        with torch.no_grad():
            return _forward_without_memory(network, self._next)

    def current_and_next(self, network: nn.Module) -> tuple[Tensors, Tensors]:
        if not self._one_pass:
            return self.current(network), self.next(network)
        outputs = _forward_without_memory(network, self._both)
        return at(outputs, slice(1)), {name: one.detach()[1:] for name, one in outputs.items()}


def _forward_without_memory(network: nn.Module, rows: Tensors) -> Tensors:
    if state_shape_of(network):
        raise ConfigError('a network with memory needs an algorithm with items = "sequences"')
    return _checked(network(rows, None))[0]


def _checked(result: object) -> tuple[Tensors, Tensor]:
    if not (isinstance(result, tuple) and isinstance(result[0], dict)):
        raise ConfigError("a network that a batch runs should give (a dict of outputs, its state)")
    return result


class Sequences:
    """Items with `burn_in` rows, then `sequence_length` trained rows, then `n_step` more.

    Their stored states are those of the `acting` network. With `trims`, rows that are padding in
    every item of a batch are left out.
    """

    def __init__(self, config: AgentConfig, acting: nn.Module, trims: bool) -> None:
        self._config, self._acting, self._trims = config, acting, trims
        self.anchor, self.stride = config.burn_in, config.sequence_stride
        # Anchors are a stride apart, so items can start at only these times.
        self._starts = sorted({0, *range(config.burn_in, 0, -config.sequence_stride)})

    def prepare(self, batch: Batch) -> Prepared:
        config, first = self._config, self._config.burn_in
        reach = int(batch.after.max()) if self._trims else len(batch.rows[REWARD])
        length = min(config.sequence_length, reach)
        # A row holds the action and the reward that led to it, so those of row t are in row t + 1.
        learned = batch.rows.get(LEARNED_REWARD, batch.rows[REWARD])
        rewards = learned[first + 1 : first + length + config.n_step]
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
        mask = batch.rows[MASK][first : first + length] if MASK in batch.rows else None
        return Prepared(at(batch.rows, slice(first + reach + 1)), records, n_step.valid, mask)

    def view(self, rows: Tensors, records: Tensors) -> tuple[Steps, Unroller]:
        first, length = self._config.burn_in, len(records[RETURN])
        unroller = _SequenceUnroller(rows, records, first, self._starts, self._acting)
        actions = {
            name: column[first + 1 : first + length + 1]
            for name, column in rows.items()
            if name.startswith(PREVIOUS_ACTION)
        }
        steps = Steps(
            action=unflatten(PREVIOUS_ACTION, actions),
            extras=unflatten(EXTRAS, unroller.rows()),
            mask=unroller.rows().get(MASK),
            next_mask=unroller.at_next(rows[MASK][first:]) if MASK in rows else None,
            returns=records[RETURN],
            discounts=records[DISCOUNT],
        )
        return steps, unroller


class _SequenceUnroller:
    def __init__(
        self, rows: Tensors, records: Tensors, burn_in: int, starts: list[int], acting: nn.Module
    ) -> None:
        self._acting = acting
        self._all, self._records, self._starts = rows, records, starts
        self._sequence = at(rows, slice(burn_in, None))
        self._trained = slice(len(records[RETURN]))
        self._now = at(self._sequence, self._trained)
        times = records[_NEXT_TIME]
        self._next = times, torch.arange(times.shape[1], device=times.device)

    def rows(self) -> Tensors:
        return self._now

    def next_rows(self) -> Tensors:
        return {name: self.at_next(column) for name, column in self._sequence.items()}

    def at_next(self, column: Tensor) -> Tensor:
        return column[self._next]

    def current(self, network: nn.Module) -> Tensors:
        return self._unroll(network, self._now)

    def next(self, network: nn.Module) -> Tensors:
        with torch.no_grad():
            return self.current_and_next(network)[1]

    def current_and_next(self, network: nn.Module) -> tuple[Tensors, Tensors]:
        outputs = self._unroll(network, self._sequence)
        following = {name: self.at_next(one.detach()) for name, one in outputs.items()}
        return at(outputs, self._trained), following

    def _unroll(self, network: nn.Module, rows: Tensors) -> Tensors:
        shape = state_shape_of(network)
        return _checked(network(rows, self._burn_in(network, shape) if shape else None))[0]

    @torch.no_grad()
    def _burn_in(self, network: nn.Module, shape: tuple[int, ...]) -> Tensor:
        """The state after the burn-in. An item that has not started keeps its stored state."""
        inner, source = network, network
        if isinstance(network, TargetNetwork):
            inner, source = network.network, network.source
        stored = self._all[REWARD].new_zeros(*self._all[REWARD].shape[1:], *shape)
        if source is self._acting and STATE in self._records:  # it would mean nothing to another
            kept = self._records[STATE]
            stored[..., : kept.shape[-1]] = kept
        first_times, state = self._records[_START].view(-1, *[1] * (stored.dim() - 1)), stored
        earliest = len(self._records.get(_SKIPPED, ()))
        for start, end in itertools.pairwise(one for one in self._starts if one >= earliest):
            rows = at(self._all, slice(start, end))
            state = inner.advance(rows, state) if type(inner) is Network else inner(rows, state)[1]
            state = torch.where(first_times <= start, state, stored)
        return state
