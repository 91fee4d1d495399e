"""Turns each batch of rollouts into as many updates as its algorithm likes."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from ..agents.batch import ALONE, Learners
from ..agents.devices import Delivery
from ..agents.returns import valid_players
from ..agents.rollouts import Minibatch, Rollouts
from ..agents.shapes import describe
from ..agents.tensors import Tensors, to_tensor
from ..core import ragged, seeds
from ..core.errors import ConfigError
from ..core.experience import (
    ACTION,
    DISCOUNT,
    EXTRAS,
    LEARNED_REWARD,
    PREVIOUS_ACTION,
    RETURN,
    REWARD,
    STATE,
    TERMINATED,
    Arrays,
    Layout,
    action_columns,
)
from ..core.leaves import MASK
from ..core.rollouts import ACTED, FRAME_INDEX, NO_STATE, STATE_INDEX, RolloutChunk
from ..core.teams import SEAT
from ..core.trees import unflatten
from ..protocol.packing import unpack_whole
from ..storage.archive import add_prefix, strip_prefix
from .batches import RolloutPieces
from .calibration import Returns, Sample, calibration_is_due
from .updater import Updater

_SAMPLED_VALUES = 2**21  # of the observations from which a batch's statistics are taken


def join_rollouts(chunks: list[RolloutChunk], layout: Layout) -> Arrays:
    """The chunks side by side, as `[time, rollout, ...]` rows with whole stacks, and `STATE`."""
    times, parts, states = max(len(chunk.rows[ACTED]) for chunk in chunks), [], []
    for chunk in chunks:
        rows = chunk.rows.copy()
        if (own := len(rows[ACTED])) < times:  # padding repeats the last row, which has no step
            rows = {name: one[np.minimum(range(times), own - 1)] for name, one in rows.items()}
        for name, packed in chunk.frames.items():
            shape, dtype = layout.rows[name]
            room = np.empty((chunk.frame_count, *shape), dtype)
            stacks = unpack_whole(packed, room, layout.codec).take(rows[FRAME_INDEX], 0)
            rows[name] = stacks.swapaxes(2, 3) if layout.stack > 1 else stacks[:, :, 0]
        rows.pop(FRAME_INDEX, None)
        if chunk.states is not None:
            index = rows[STATE_INDEX]
            rows[STATE_INDEX] = np.where(index == NO_STATE, index, index + sum(map(len, states)))
            states.append(chunk.states)
        parts.append(rows)
    joined = {name: _concatenate([rows[name] for rows in parts], 1) for name in parts[0]}
    return joined | ({STATE: _concatenate(states, 0)} if states else {})


def _concatenate(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    return np.ascontiguousarray(ragged.join(arrays, axis) if arrays[1:] else arrays[0])


class RolloutTrainer(Updater):
    """Trains on batches of rollouts. Each of several learners needs the whole batch."""

    trained_steps = 0

    def train(self, arrays: Arrays, learners: Learners = ALONE) -> Iterator[None]:
        """Makes the updates of what `join_rollouts` gave, and yields before each.

        The networks' statistics change only afterwards, so that the first update has the very
        policy that the last batch has left. Only a run's first batch must set them before.
        """
        rollouts, rows, returns = self.view_rollouts(arrays, learners)
        first, is_new = self.updates, self._calibrator.is_new
        started: deque[tuple[Delivery, int]] = deque()
        if is_new:
            self._calibrate(arrays, rows, returns, learners)
        for minibatch in self._minibatches(rollouts):
            yield
            delivery = self._start(minibatch.tensors, minibatch.share, learners, usual=True)
            started.append((delivery, self.updates))
            self.trained_steps += minibatch.steps
            while started and started[0][0].ready:  # a GPU is not waited for
                self._finish(*started.popleft())
        for one in started:
            self._finish(*one)
        inherited = bool(self.agent.config.start.weights)
        due = (calibration_is_due(one + 1, inherited) for one in range(first, self.updates))
        if not is_new and any(due):
            self._calibrate(arrays, rows, returns, learners)
        elif not is_new:
            self._calibrator.sizes.add(returns)

    def update(self, arrays: Arrays, learners: Learners = ALONE) -> None:
        """Makes only the first of a batch's updates, as a trial."""
        rollouts, rows, returns = self.view_rollouts(arrays, learners)
        self._calibrate(arrays, rows, returns, learners)
        if (minibatch := next(self._minibatches(rollouts), None)) is None:
            raise ConfigError(f"{self._name}.minibatches should yield at least one minibatch")
        self._finish(self._start(minibatch.tensors, 1, learners, usual=False), self.updates)

    def view_rollouts(
        self, arrays: Arrays, learners: Learners = ALONE
    ) -> tuple[Rollouts, Tensors, Returns]:
        """A batch as the algorithm sees it, its rows on the device, and its rewards."""
        config, spec, rows = self.agent.config, self.agent.env, arrays.copy()
        acted, terminal = rows.pop(ACTED)[:-1, :, None], rows.pop(TERMINATED)[1:, :, None]
        state_index, others = rows.pop(STATE_INDEX, None), {}
        if STATE in rows:
            others[STATE] = rows.pop(STATE)
        # A row holds the action and the reward that led to it, so those of row t are in row t + 1.
        names = (action_columns(spec, root) for root in (ACTION, PREVIOUS_ACTION))
        records = {name: rows[kept][1:] for name, kept in zip(*names, strict=True)}
        extras = [name for name in rows if name.partition("[")[0] == EXTRAS]
        records |= {name: rows.pop(name)[:-1] for name in extras}
        records[RETURN] = rows.pop(LEARNED_REWARD, rows[REWARD])[1:] * acted
        records[DISCOUNT] = (acted & ~terminal) * np.float32(config.agent.gamma)
        others["valid"] = valid = valid_players(acted, rows[MASK][:-1] if MASK in rows else None)
        others |= add_prefix("rows", rows) | add_prefix("records", records)
        sent = self._backend.upload(others)
        tensors = self._prepare(self._backend.receive(sent))
        rows, steps = strip_prefix("rows", tensors), strip_prefix("records", tensors)
        mask = rows.get(MASK)
        rollouts = Rollouts(
            action=unflatten(ACTION, steps),
            extras=unflatten(EXTRAS, steps),
            mask=None if mask is None else mask[:-1],
            next_mask=None if mask is None else mask[1:],
            returns=steps[RETURN],
            discounts=steps[DISCOUNT],
            valid=tensors["valid"],
            _rows=rows,
            _records=steps,
            _valid=valid,
            _states=tensors.get(STATE),
            _state_index=state_index,
            _acting=self.algorithm.network,
            _config=config,
            _learners=learners,
            _rng=seeds.generator(config.seed, "minibatches", self.updates),
        )
        return rollouts, rows, Returns(records[RETURN], terminal, valid, np.ones(valid.shape[1]))

    def _make_items(self) -> RolloutPieces:
        return RolloutPieces(self.algorithm.network)

    @torch.no_grad()
    def _minibatches(self, rollouts: Rollouts) -> Iterator[Minibatch]:
        for one in self.algorithm.minibatches(rollouts) or ():
            if not isinstance(one, Minibatch):
                raise ConfigError(
                    f"{self._name}.minibatches should yield from rollouts.in_steps or "
                    f"in_sequences, and gave {describe(one)}"
                )
            yield one

    def _calibrate(
        self, arrays: Arrays, rows: Tensors, returns: Returns, learners: Learners
    ) -> None:
        sizes = self._calibrator.sizes.measure(returns, self.updates)
        places = np.stack(np.nonzero(returns.valid))
        seen = [rows[one.name] for one in self.agent.env.leaves if one.name in rows]
        most = _SAMPLED_VALUES // sum(math.prod(column.shape[3:]) for column in seen)
        if places.shape[1] > most:
            places = np.random.default_rng(0).choice(places, max(most, 2), False, axis=1)
        where = to_tensor(places, self.device).unbind()
        observations = {name: column[where] for name, column in rows.items()}
        sent = to_tensor(np.array(sizes, np.float32), self.device)
        seats = arrays[SEAT.name][tuple(places)] if SEAT.name in arrays else None
        both = None if seats is None else (seats, seats)
        self._calibrator.fit(Sample(observations, rows[REWARD][1:][where], sent, both), learners)
