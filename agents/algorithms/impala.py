"""IMPALA (Espeholt et al. 2018): an actor–critic that trains once on each rollout, as it comes.

V-trace corrects for how far the learner's policy has moved since the actor's.

Departures from the paper: the optimiser is Adam, and rewards are not clipped. Advantages are
centred, and divided by their running size, so the entropy's weight needs no unit of reward.
"""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from ...configs.schema import Config
from ...core.spec import EnvSpec
from ..algorithm import Loss
from ..batch import TrainingBatch
from ..defaults import Defaults, observation_kind
from .policy_gradient import PolicyGradient
from .td import vtrace

# In a short rollout, the policy follows the errors of a value that has yet to make out the image.
IMAGES: Defaults = {"agent.rollout_length": 32, "algorithm.kwargs.entropy_weight": 0.02}
BY_OBSERVATION: dict[str, Defaults] = {
    "vectors": {},
    "grids": IMAGES,
    "frames": IMAGES | {"learner.lr": 5e-4},
}
_RATE = 0.1  # at which the advantages' size follows each batch
_SURGE = 10  # times the running power, beyond which a batch is scaled by its own


class IMPALA(PolicyGradient):
    class Options(PolicyGradient.Options):
        entropy_weight: Annotated[float, Field(ge=0)] = 0.01
        """Of the policy's entropy, beside advantages with a standard deviation of 1."""

    defaults: ClassVar[dict[str, Any]] = {
        "agent.rollout_mode": "free",
        "agent.rollout_length": 8,
        "agent.sequence_length": 1000,  # so that V-trace runs along a whole rollout
        "learner.publish_every": 1,
    }
    cuda_graphs = True
    power: Tensor  # the running mean of the squared advantages

    @classmethod
    def defaults_for(cls, spec: EnvSpec, config: Config) -> dict[str, Any]:
        return BY_OBSERVATION[observation_kind(spec)]

    def setup_learner(self) -> None:
        self.register_buffer("power", torch.zeros(()))

    def loss(self, batch: TrainingBatch) -> Loss:
        options, (outputs, next_outputs) = self.options, batch.current_and_next(self.network)
        log_prob, entropy = self.distribution.log_prob_and_entropy(outputs, batch)
        with torch.no_grad():
            lag = (log_prob - batch.extras["log_prob"]).where(batch.valid, 0)
            errors, ratios = self.td_errors(batch, outputs, next_outputs), lag.exp() * batch.valid
            corrections, advantages = vtrace(errors, batch.discounts, ratios, options.trace)
            centred = advantages - batch.whole_mean(advantages)
            scaled = centred / self._size_of(batch.whole_mean(centred.square()))
        value = outputs["value"]
        value_loss = self.network.in_units(value - value.detach() - corrections).square()
        losses = value_loss * options.value_weight - scaled * log_prob
        metrics = {
            "entropy": batch.mean(entropy.detach()),
            "value_loss": batch.mean(value_loss.detach()),
            "actor_kl": batch.mean(lag.expm1() - lag),
        }
        return Loss(batch.mean(losses - options.entropy_weight * entropy), metrics=metrics)

    def _size_of(self, power: Tensor) -> Tensor:
        """The advantages' unit, given a batch's mean square. One wild batch hardly changes it."""
        known = self.power.where(self.power > 0, power.clamp(max=self.network.output_scale**2))
        self.power.copy_(known.lerp(power.minimum(_SURGE * known), _RATE))
        return self.power.maximum(power / _SURGE).sqrt() + 1e-30
