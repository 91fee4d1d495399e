"""Batches with a set share of demonstrations (Hester et al. 2018, Paine et al. 2020)."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ..configs.schema import Config
from ..core.experience import IMITATION, Batch
from ..protocol.clients import Sampler
from .shards import side_by_side


class MixingSampler:
    """A `Sampler` that puts demonstrated items behind those of `replay`.

    They have no priorities. Each weighs as much as replay's items do on average, so that the share
    holds in the loss too. `updates` tells the learner's count, by which imitation fades.
    """

    def __init__(
        self,
        config: Config,
        replay: Sampler,
        draw: Callable[[int], Batch],
        updates: Callable[[], int],
    ) -> None:
        self._replay, self._draw, self._updates = replay, draw, updates
        self._start, self._count = config.start, config.demonstrated_items

    def next(self, timeout: float) -> Batch | None:
        if (own := self._replay.next(timeout)) is None:
            return None
        batch, start = side_by_side([own, self._draw(self._count)]), self._start
        demonstrated = np.arange(len(batch.keys)) >= len(own.keys)
        imitation = start.imitation * max(0, 1 - self._updates() / start.imitation_updates)
        return dataclasses.replace(
            batch,
            weights=np.where(demonstrated, own.weights.mean(), batch.weights),
            weight_scale=own.weight_scale,
            records=batch.records | {IMITATION: demonstrated[:, None] * np.float32(imitation)},
        )

    def reprioritize(self, batch: Batch, priorities: np.ndarray) -> None:
        own = slice(-self._count)
        self._replay.reprioritize(dataclasses.replace(batch, keys=batch.keys[own]), priorities[own])
