"""Makes an algorithm's updates on a device, from sampled batches to their new priorities."""

import functools
from typing import NamedTuple

import numpy as np

from ..agents.batch import (
    ALONE,
    OVERSAMPLING,
    PLAYER_WEIGHTS,
    TEAM_WEIGHTS,
    Learners,
)
from ..agents.devices import Delivery
from ..agents.graphs.recorded import log_obstacle
from ..agents.returns import item_priority, valid_players
from ..agents.spec import AgentSpec
from ..core.experience import DISCOUNT, RETURN, Batch
from ..core.leaves import MASK
from ..storage.archive import add_prefix, strip_prefix
from .batches import Sequences, Transitions
from .calibration import Returns, oversampling
from .updater import Updater


class Staged(NamedTuple):
    """A batch on its way to the device. Once its update has started, the outputs' way back."""

    batch: Batch
    valid: dict[int, np.ndarray]  # [time, batch, player] and [time, batch, 1], by that last length
    returns: Returns
    delivery: Delivery
    number: int = 0  # of its update


class Trainer(Updater):
    """Trains on batches from a table.

    An update has three stages, so that they can overlap: `stage`, `start` and `finish`.
    """

    _items: Transitions | Sequences

    def __init__(self, agent: AgentSpec, place: int = 0, timed: bool = False) -> None:
        super().__init__(agent, place, timed)
        self.steps_per_item = self._items.length
        self._log_once = functools.cache(log_obstacle)

    def update(
        self, batch: Batch, share: float = 1.0, learners: Learners = ALONE
    ) -> np.ndarray | None:
        """All three stages at once. Returns the batch's new priorities, if the loss gives any."""
        return self.finish(self.start(self.stage(batch), share, learners))

    def stage(self, batch: Batch) -> Staged:
        """Sends a batch to the device. Any thread may call it, also during an update."""
        rows, records, team = self._items.prepare(batch)
        mask = rows[MASK][self._items.anchor :][: len(team)] if MASK in rows else None
        players = valid_players(team, mask)
        arrays = add_prefix("rows", rows) | add_prefix("records", records)
        # The importance-weighted mean over valid steps, so padding changes nothing.
        for name, valid in [(PLAYER_WEIGHTS, players), (TEAM_WEIGHTS, team)][: players.shape[2]]:
            arrays[name] = valid * batch.weights[:, None] / np.float32(valid.sum())
        beta = self.agent.config.replay.beta
        arrays[OVERSAMPLING] = oversampling(batch.weights, beta)[None, :, None]
        values, terminal = records[RETURN].copy(), records[DISCOUNT] == 0
        counted = team if self.agent.env.vdn else players
        returns = Returns(values, terminal, counted, batch.weights.copy())
        valid = {1: team, players.shape[2]: players}
        return Staged(batch, valid, returns, self._backend.upload(arrays))

    def start(self, staged: Staged, share: float = 1.0, learners: Learners = ALONE) -> Staged:
        """Starts an update. Among several `learners`, `share` scales this one's loss."""
        batch, tensors = staged.batch, self._prepare(self._backend.receive(staged.delivery))
        self._calibrator.add(batch, strip_prefix("rows", tensors), staged.returns, learners)
        delivery = self._start(tensors, share, learners, bool(self.graph) and self._is_full(batch))
        return staged._replace(delivery=delivery, number=self.updates)

    def finish(self, started: Staged) -> np.ndarray | None:
        """Waits for an update. Returns the batch's new priorities, if the loss gives any."""
        outputs = self._finish(started.delivery, started.number)
        if "errors" not in outputs:
            return None
        errors = abs(outputs["errors"])
        self._calibrator.sizes.add_errors(started.returns, errors)
        valid, eta = started.valid[errors.shape[2]], self.agent.config.agent.priority_eta
        return item_priority(np.minimum(errors, outputs["largest"]), valid, eta)

    def _make_items(self) -> Transitions | Sequences:
        if self.algorithm.items == "transitions":
            return Transitions()
        trims = self.device.type == "cpu"
        return Sequences(self.agent.config.agent, self.algorithm.network, trims)

    def _is_full(self, batch: Batch) -> bool:
        """Whether a batch has the size that graphs are made for. It lacks a late shard's items."""
        full = len(batch.keys) == self.agent.config.learner.batch_size
        if batch.sources and not full:
            self._log_once("a batch has fewer items than learner.batch_size")
        return full
