"""The parts that plug into Q-learning: how a team's values are mixed, and further losses."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...core.teams import OWN_CARDS
from ..actions import Array, at_action, greedy
from ..batch import TrainingBatch
from ..tensors import Tensors

if TYPE_CHECKING:
    from .q_learning import ApeX

_MARGIN = 0.05  # in the output's unit


class Independent:
    """Each player learns its own return. A mixer maps `[..., player]` arrays to what is learned."""

    def value(self, values: Array, mask: Array | None = None) -> Array:
        return values

    def returns(self, returns: Array) -> Array:
        return returns

    def valid(self, valid: Array) -> Array:
        return valid


class VDN(Independent):
    """The sum of the players' values learns the team's return (Sunehag et al. 2017)."""

    def value(self, values: Array, mask: Array | None = None) -> Array:
        return (values if mask is None else values * mask.any(-1)).sum(-1)[..., None]

    def returns(self, returns: Array) -> Array:
        return returns[..., :1]  # as each player holds the team's

    def valid(self, valid: Array) -> Array:
        return valid.any(-1)[..., None]


def guess_loss(algorithm: "ApeX", batch: TrainingBatch, outputs: Tensors) -> Tensor | None:
    """The auxiliary task's, if the network has its head."""
    if not (algorithm.spec.labels and hasattr(algorithm.network, "guess")):
        return None
    losses = algorithm.network.guess.loss(outputs["features"], batch.rows[OWN_CARDS])
    losses = losses.mean(-1, keepdim=True) if algorithm.spec.vdn else losses
    return algorithm.config.team.auxiliary_weight * losses


def imitation_loss(algorithm: "ApeX", batch: TrainingBatch, outputs: Tensors) -> Tensor | None:
    """By how much a demonstrated action falls short of leading all others by a margin (DQfD)."""
    if batch.imitation is None:
        return None
    choices, taken = algorithm.choices, algorithm.choices.indices(batch.action)
    q, mask = choices.split(algorithm._in_units(outputs["q"]), batch.mask)
    rivals = q + _MARGIN * torch.ones_like(q).scatter_(-1, taken[..., None], 0)
    shortfall = at_action(rivals, greedy(rivals, mask)) - at_action(q, taken)
    return batch.imitation * choices.combine(shortfall)


MIXERS = {"independent": Independent(), "vdn": VDN()}  # by `team.method`
FURTHER_LOSSES = guess_loss, imitation_loss  # each gives one for each step, or None
