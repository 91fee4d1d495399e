"""IMPALA (Espeholt et al. 2018): an actor–critic that trains once on each rollout, as it comes.

V-trace corrects for how far the learner's policy has moved since the actor's.

Departures from the paper: the optimiser is Adam, and rewards are not clipped. Advantages are
divided by their running size, so the entropy's weight does not depend on the rewards' unit.
"""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from ...configs.schema import Config
from ...core.spec import EnvSpec
from ..algorithm import Loss
from ..batch import TrainingBatch
from .policy_gradient import PolicyGradient
from .td import vtrace

_RATE = 0.1  # at which the advantages' size follows each batch


class IMPALA(PolicyGradient):
    class Options(PolicyGradient.Options):
        entropy_weight: Annotated[float, Field(ge=0)] = 0.01
        """Of the policy's entropy, beside advantages with a standard deviation of 1."""

    defaults: ClassVar[dict[str, Any]] = {
        "agent.rollout_mode": "free",
        "agent.rollout_length": 16,
        "learner.publish_every": 1,
    }
    cuda_graphs = True
    power: Tensor  # the running mean of the squared advantages

    @classmethod
    def defaults_for(cls, spec: EnvSpec, config: Config) -> dict[str, Any]:
        """V-trace runs along one sequence, so that is a whole rollout."""
        own = "rollout_length" in config.agent.model_fields_set
        length = config.agent.rollout_length if own else IMPALA.defaults["agent.rollout_length"]
        return {"agent.sequence_length": min(length, 10_000)}

    def setup_learner(self) -> None:
        self.register_buffer("power", torch.zeros(()))

    def loss(self, batch: TrainingBatch) -> Loss:
        options, (outputs, next_outputs) = self.options, batch.current_and_next(self.network)
        log_prob, entropy = self.distribution.log_prob_and_entropy(outputs, batch)
        with torch.no_grad():
            lag = (log_prob - batch.extras["log_prob"]).where(batch.valid, 0)
            errors, ratios = self.td_errors(batch, outputs, next_outputs), lag.exp() * batch.valid
            corrections, advantages = vtrace(errors, batch.discounts, ratios, options.trace)
            power = batch.whole_mean(advantages.square())
            self.power.copy_(self.power.lerp(power, _RATE).where(self.power > 0, power))
            scaled = advantages / (self.power.sqrt() + 1e-30)
        value = outputs["value"]
        value_loss = self.network.in_units(value - value.detach() - corrections).square()
        losses = value_loss * options.value_weight - scaled * log_prob
        metrics = {
            "entropy": batch.mean(entropy.detach()),
            "value_loss": batch.mean(value_loss.detach()),
            "actor_kl": batch.mean(lag.expm1() - lag),
        }
        return Loss(batch.mean(losses - options.entropy_weight * entropy), metrics=metrics)
