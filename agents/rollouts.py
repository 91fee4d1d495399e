"""A batch of rollouts as an algorithm sees it, and the minibatches into which it can be cut."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..configs.schema import Config
from ..core.errors import ConfigError
from ..core.experience import EXTRAS, STATE, at
from ..core.rollouts import NO_STATE
from ..core.trees import Tree, flatten
from ..storage.archive import add_prefix
from .batch import PLAYER_WEIGHTS, TEAM_WEIGHTS, Learners, Steps, run_network
from .shapes import check_leading
from .tensors import Tensors, to_tensor


class Minibatch(NamedTuple):
    """The data of one update, which `loss` gets as a `TrainingBatch`."""

    tensors: Tensors
    steps: int  # the valid ones, of all learners
    share: float  # this learner's


class _Pieces(NamedTuple):
    """Stretches of a batch's rollouts, padded to one length. Places count `[time, rollout]`."""

    first: np.ndarray  # [piece] places of their first rows
    steps: np.ndarray  # [piece]
    length: int
    usual: float  # roughly the mean of their steps


@dataclass(frozen=True)
class Rollouts(Steps):
    """Rollouts side by side, as `[time, batch, player, ...]` tensors. They run across episode ends.

    `returns` are single rewards, and `discounts` are γ, or 0 where a step terminated its episode.
    An episode's final observation takes a time of its own, which is not `valid`.
    """

    valid: Tensor
    """`[time, batch, player]`: False at a final observation, in padding, and for a player who is
    out. A sum over time that stops there never reaches into another episode."""
    _rows: Tensors  # one time more than the steps
    _records: Tensors
    _valid: np.ndarray
    _states: Tensor | None  # [sequence, player, ...] of the acting network
    _state_index: np.ndarray | None  # [time, batch]
    _acting: nn.Module
    _config: Config
    _learners: Learners
    _rng: np.random.Generator  # alike in all learners

    @property
    def rows(self) -> Tensors:
        """A network's inputs where the actions were taken."""
        return at(self._rows, slice(-1))

    @property
    def valid_on_host(self) -> np.ndarray:
        """`valid` as an array, from which to pick steps without waiting for a GPU."""
        return self._valid

    @torch.no_grad()
    def current_and_next(self, network: nn.Module) -> tuple[Tensors, Tensors]:
        """The network's outputs where the actions were taken, and where they led. No gradients."""
        if self._states is None:
            outputs = run_network(network, self._rows, self._first_state)
            return at(outputs, slice(-1)), at(outputs, slice(1, None))
        pieces = self._sequences
        places, inside = self._places(pieces.first, pieces.steps, pieces.length)
        rows = _take(self._rows, self._send(places))
        first_state = functools.partial(self._first_state, first=pieces.first)
        outputs = run_network(network, rows, first_state)
        # Where each step's outputs are. Those of a step that is not valid mean nothing.
        sources = np.zeros(self._valid.shape[:2], np.int64)
        sources.flat[places[:-1][inside]] = np.flatnonzero(inside)
        now = self._send(sources)
        return _take(outputs, now), _take(outputs, now + len(pieces.first))

    def in_steps(self, **extras: Tree) -> Iterator[Minibatch]:
        """One epoch of shuffled minibatches, for a loss that needs no next outputs.

        Their items are single steps, or sequences if the network has memory. `extras` are further
        `[time, batch, player, ...]` tensors for `batch.extras`, such as advantages.
        """
        return self._epoch(self._steps if self._states is None else self._sequences, extras, False)

    def in_sequences(self, **extras: Tree) -> Iterator[Minibatch]:
        """The same, where each item has up to `agent.sequence_length` steps and the next row."""
        return self._epoch(self._sequences, extras, True)

    @functools.cached_property
    def _steps(self) -> _Pieces:
        first = np.flatnonzero(self._valid.any(-1))
        return _Pieces(first, np.ones_like(first), 1, 1)

    @functools.cached_property
    def _sequences(self) -> _Pieces:
        (times, count), agent = self._valid.shape[:2], self._config.agent
        length = min(agent.sequence_length, max(times, agent.rollout_length))
        starts = np.zeros((count, times), bool)
        starts[:, ::length] = True
        if self._state_index is not None:
            starts = self._state_index[:-1].T != NO_STATE
        bounds = np.flatnonzero(starts)
        # Each ends with its last valid step, and one that has none is left out.
        ends = np.where(self._valid.any(-1).T.flatten(), np.arange(starts.size) + 1, 0)
        steps = np.maximum.reduceat(ends, bounds) - bounds
        rollout, time = np.divmod(bounds[steps > 0], times)
        # Short ones are more to a minibatch. Powers of two keep its shapes few.
        usual = min(agent.sequence_length, agent.rollout_length)
        usual /= 2 ** round(math.log2(usual / steps[steps > 0].mean()))
        if self.valid.is_cpu:  # a GPU gains more from one shape. A tape needs few.
            length = min(length, 1 << int(steps.max() - 1).bit_length())
        return _Pieces(time * count + rollout, steps[steps > 0], length, usual)

    def _epoch(self, pieces: _Pieces, extras: Tensors, with_next: bool) -> Iterator[Minibatch]:
        """Minibatches of one shape, which share the pieces out evenly."""
        check_leading(
            "a minibatch's extras",
            flatten(EXTRAS, extras),
            self._valid.shape,
            "time, batch, player",
        )
        if extras and EXTRAS in self._records:
            raise ConfigError("to add extras to a minibatch, those of explore should be a dict")
        rank, learners = self._learners.rank, self._learners.count
        items = min(int(self._config.learner.batch_size / pieces.usual), self._most_items)
        items = learners * max(1, items // learners)
        count = -(-len(pieces.first) // items)
        chosen = np.full(items * count, -1)
        chosen[: len(pieces.first)] = self._rng.permutation(len(pieces.first))
        chosen = chosen.reshape(items, count).T
        steps = np.where(chosen < 0, 0, pieces.steps[chosen])
        places, inside = self._places(pieces.first[chosen], steps, pieces.length)
        # [minibatch, time, item, player]
        valid = self._valid.reshape(-1, self._valid.shape[2])
        valid = valid.take(places[:, :-1], 0, mode="clip") & inside[..., None]
        own = valid[:, :, rank::learners]
        shares = (own.sum((1, 2, 3)) / valid.sum((1, 2, 3))).tolist()
        totals = valid.any(3).sum((1, 2)).tolist()
        counted: dict[str, Any] = {PLAYER_WEIGHTS: own}
        if own.shape[3] > 1:
            counted[TEAM_WEIGHTS] = own.any(3, keepdims=True)
        weights = {name: self._send(_normalised(one)).unbind() for name, one in counted.items()}

        places = places[..., rank::learners]
        step_places = np.minimum(places[:, :-1], len(self.valid) * self.valid.shape[1] - 1)
        row_places = self._send(places if with_next else places[:, :-1]).unbind()
        rows = add_prefix("rows", self._rows)
        records = add_prefix("records", self._records | flatten(EXTRAS, extras))
        for index, own_steps in enumerate(self._send(step_places).unbind()):
            tensors = _take(rows, row_places[index]) | _take(records, own_steps)
            tensors |= {name: many[index] for name, many in weights.items()}
            if self._states is not None:
                tensors[f"records/{STATE}"] = self._stored_states(places[index, 0])
            yield Minibatch(tensors, totals[index], shares[index])

    @property
    def _most_items(self) -> int:
        """A bound that spares a small run's minibatches the padding up to `learner.batch_size`."""
        actors = self._config.actors
        return actors.count * actors.envs * self._config.agent.rollout_length

    def _places(self, first: np.ndarray, steps: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
        """`[..., length + 1, piece]` places of the pieces' rows, and which steps are their own."""
        times, steps = np.arange(length + 1)[:, None], steps[..., None, :]
        places = first[..., None, :] + np.minimum(times, steps) * self._valid.shape[1]
        return places, times[:-1] < steps

    def _stored_states(self, first: np.ndarray) -> Tensor:
        assert self._states is not None and self._state_index is not None
        return self._states.index_select(0, self._send(self._state_index.take(first)))

    def _first_state(
        self, network: nn.Module, shape: tuple[int, ...], first: np.ndarray | None = None
    ) -> Tensor:
        check_remembers(network, self._acting)
        assert first is not None
        return self._stored_states(first)

    def _send(self, array: np.ndarray) -> Tensor:
        return to_tensor(np.ascontiguousarray(array), self.valid.device)


def check_remembers(network: nn.Module, acting: nn.Module) -> None:
    """Refuses a network with memory of which rollouts hold no states."""
    if getattr(network, "source", network) is not acting:
        raise ConfigError("with rollouts, only the acting network and its targets can have memory")


def _take(columns: Tensors, places: Tensor) -> Tensors:
    """`[time, batch, ...]` columns at these places, which count along both axes."""
    flat = places.view(-1)
    return {
        name: one.flatten(0, 1).index_select(0, flat).view(places.shape + one.shape[2:])
        for name, one in columns.items()
    }


def _normalised(valid: np.ndarray) -> np.ndarray:
    """For each minibatch, the weights of a mean over its valid steps."""
    return valid / np.maximum(valid.sum((1, 2, 3), keepdims=True), 1).astype(np.float32)
