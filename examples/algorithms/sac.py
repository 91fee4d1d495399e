"""Soft actor-critic (Haarnoja et al. 2018), with twin critics and a learned temperature.

From this folder: `qtroupe train sac.yaml`.

Only the policy is the acting network. The critics and the temperature exist in the learner alone,
and each of the three has an optimiser that follows only its own loss.
"""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from qtroupe.agents import (
    Acted,
    Algorithm,
    ExplorationContext,
    Histogram,
    Loss,
    Network,
    TargetNetwork,
    TrainingBatch,
    join_action,
    split_action,
)


class GaussianHead(nn.Linear):
    def forward(self, input: Tensor) -> Any:
        mean, log_std = super().forward(input).chunk(2, -1)
        return {"mean": mean, "log_std": log_std.clamp(-5, 2)}


def sample(outputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """An action from the squashed Gaussian, and its log-probability (equation 26)."""
    noise = torch.randn_like(outputs["mean"])
    raw = outputs["mean"] + outputs["log_std"].exp() * noise
    log_density = -noise.square() / 2 - outputs["log_std"] - math.log(2 * math.pi) / 2
    log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))  # finite if tanh saturates
    return raw.tanh(), (log_density - log_slope).sum(-1)


class Critics(nn.Module):
    """Two critics that share the standardised inputs and the output scale."""

    def __init__(self, spec: Any, dimensions: int, width: int = 64) -> None:
        super().__init__()

        def make_twin(features: int) -> nn.Module:
            first = nn.Linear(features + dimensions, width), nn.LayerNorm(width), nn.SiLU()
            return nn.Sequential(*first, nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

        def make_head(features: int) -> nn.Module:
            return nn.ModuleList([make_twin(features), make_twin(features)])

        self.body: Any = Network(spec.replace(hidden=()), make_head, values="q")

    def forward(self, rows: dict[str, Tensor], action: Tensor) -> Tensor:
        """`[twin, time, batch, player]` values."""
        inputs = torch.cat([self.body.encode(rows), action], -1)
        values = torch.stack([twin(inputs)[..., 0] for twin in self.body.head])
        return values * self.body.output_scale


class SAC(Algorithm):
    defaults: ClassVar = {
        "agent": {"n_step": 1, "network": {"hidden": [64, 64]}},
        "actors": {"envs": 8},
        "replay": {"ratio": 32, "alpha": 0},
        "learner": {"batch_size": 128, "lr": 3e-3},
    }

    def make_network(self) -> nn.Module:
        dimensions = self.spec.action_space.dimensions
        return Network(self.network_spec, lambda n: GaussianHead(n, 2 * dimensions))

    def explore(self, outputs: dict[str, np.ndarray], context: ExplorationContext) -> Acted:
        raw = context.rng.normal(outputs["mean"], np.exp(outputs["log_std"]))
        return Acted(split_action(self.spec.action_space, np.tanh(raw, dtype=np.float32)))

    def decide(self, outputs: dict[str, Tensor], mask: Tensor | None) -> dict[str, Any]:
        return {"action": split_action(self.spec.action_space, outputs["mean"].tanh())}

    def setup_learner(self) -> None:
        self.critics = Critics(self.network_spec, self.spec.action_space.dimensions)
        self.target = TargetNetwork(self.critics, self.config.learner)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(0.2)))

    def make_optimizers(self) -> dict:
        return {
            "policy": self.optimizer_for(self.network.parameters()),
            "critics": self.optimizer_for(self.critics.parameters()),
            "temperature": self.optimizer_for([self.log_temperature]),
        }

    @torch.no_grad()
    def soft_target(self, batch: TrainingBatch) -> Tensor:
        """`discounts` is 0 after a termination, and still bootstraps after a truncation."""
        action, log_prob = sample(batch.next(self.network))
        value = self.target(batch.next_rows, action).amin(0) - self.log_temperature.exp() * log_prob
        return batch.returns + batch.discounts * value

    def loss(self, batch: TrainingBatch) -> Loss:
        space, in_units = self.spec.action_space, self.critics.body.in_units
        q = self.critics(batch.rows, join_action(space, batch.action))
        errors = self.soft_target(batch) - q
        action, log_prob = sample(batch.current(self.network))
        temperature = self.log_temperature.detach().exp()
        value = self.critics(batch.rows, action).amin(0) - temperature * log_prob
        surplus = space.dimensions - log_prob.detach()  # of entropy, over its goal of −dimensions
        losses = {
            "policy": -batch.mean(in_units(value)),
            "critics": batch.mean(in_units(errors).square().mean(0)),
            "temperature": batch.mean(self.log_temperature * surplus),
        }
        metrics = {"temperature": temperature, "log_prob": Histogram(log_prob, batch.valid)}
        return Loss(losses, metrics=metrics)

    def after_update(self) -> None:
        self.target.follow(self.updates)
