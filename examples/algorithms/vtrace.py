"""V-trace (Espeholt et al. 2018): IMPALA's actor-critic, here on a short replay of sequences.

From this folder: `qtroupe train vtrace.yaml`. Add `agent.network.core=lstm` for memory.

Actors store the log-probability of each action, with which the learner corrects for how much its
policy has changed since. There are no Q-values, no target network and no priorities.
"""

from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from qtroupe.agents import (
    Acted,
    Algorithm,
    ExplorationContext,
    Loss,
    Network,
    TrainingBatch,
    at_action,
    greedy,
    mask_logits,
)
from qtroupe.launch import ConfigError


class ActorCriticHead(nn.Module):
    def __init__(self, features: int, actions: int) -> None:
        super().__init__()
        self.policy, self.value = nn.Linear(features, actions), nn.Linear(features, 1)
        nn.init.zeros_(self.policy.weight)  # so that the first policy is close to uniform

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"logits": self.policy(features), "value": self.value(features)[..., 0]}


def vtrace(
    values: Tensor, next_values: Tensor, rewards: Tensor, discounts: Tensor, ratios: Tensor
) -> tuple[Tensor, Tensor]:
    """The value targets (equation 1) and the policy's advantages, with ρ̄ = c̄ = 1.

    All are `[time, ...]`. `ratios` are π/μ of the actions taken, and 0 past an episode's end.
    """
    rho = ratios.clamp(max=1)
    deltas = rho * (rewards + discounts * next_values - values)
    corrections = [torch.zeros_like(values[0])]  # vₜ − V(xₜ), from the last step backwards
    for time in reversed(range(len(values))):
        corrections.append(deltas[time] + discounts[time] * rho[time] * corrections[-1])
    now, following = torch.stack(corrections[:0:-1]), torch.stack(corrections[-2::-1])
    return values + now, rho * (rewards + discounts * (next_values + following) - values)


class VTrace(Algorithm):
    items = "sequences"
    defaults: ClassVar = {
        "agent": {"n_step": 1, "burn_in": 0, "stride": 16, "network": {"core": None}},
        "replay": {"capacity": 4096, "ratio": 4, "alpha": 0},
        "learner": {"batch_size": 32, "lr": 1e-3, "publish_every": 1},
    }

    class Options(Algorithm.Options):
        entropy_weight: float = Field(0.001, ge=0)
        """Weight of the policy's entropy in the loss."""

    def make_network(self) -> nn.Module:
        if self.config.agent.n_step != 1:
            raise ConfigError("agent.n_step: V-trace sums the rewards itself, so it should be 1")
        actions = self.spec.actions
        return Network(self.network_spec, lambda n: ActorCriticHead(n, actions), values="value")

    def explore(self, outputs: dict[str, np.ndarray], context: ExplorationContext) -> Acted:
        logits = mask_logits(outputs["logits"], context.mask)
        log_probs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        action = greedy(log_probs + context.rng.gumbel(size=logits.shape), context.mask)
        return Acted(action, extras={"log_prob": at_action(log_probs, action)})

    def decide(self, outputs: dict[str, Tensor], mask: Tensor | None) -> dict[str, Tensor]:
        logits = mask_logits(outputs["logits"], mask)
        return {"action": logits.argmax(-1), "probabilities": logits.softmax(-1)}

    def loss(self, batch: TrainingBatch) -> Loss:
        outputs, next_outputs = batch.current_and_next(self.network)
        log_probs = mask_logits(outputs["logits"], batch.mask).log_softmax(-1)
        taken, values = at_action(log_probs, batch.action), outputs["value"]
        with torch.no_grad():
            ratios = (taken - batch.extras["log_prob"]).exp().where(batch.valid, 0)
            targets, advantages = vtrace(
                values, next_outputs["value"], batch.returns, batch.discounts, ratios
            )
        in_units = self.network.in_units
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        value_loss = in_units(targets - values).square() / 2
        losses = value_loss - taken * in_units(advantages) - self.options.entropy_weight * entropy
        return Loss(batch.mean(losses), metrics={"entropy": batch.mean(entropy, weighted=False)})
