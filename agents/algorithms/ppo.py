"""Proximal policy optimisation (Schulman et al. 2017), with generalised advantage estimation.

Departures from the paper, which vanish where a rollout comes from the weights that train on it:
- The learner computes the values itself, before its first epoch.
- Ratios are clipped around the learner's policy of that moment. What lies between that and the
  actor's policy is an importance weight (Hilton et al. 2022).
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from ...configs.schema import Config
from ...core.spec import EnvSpec
from ..algorithm import Loss
from ..batch import TrainingBatch
from ..defaults import Defaults, observation_kind
from ..rollouts import Minibatch, Rollouts
from ..tensors import Tensors
from .policy_gradient import PolicyGradient
from .td import gae

# An update on images costs more than new steps do.
BY_OBSERVATION: dict[str, Defaults] = {
    "vectors": {},
    "grids": {"algorithm.kwargs.epochs": 2},
    "frames": {"algorithm.kwargs.epochs": 3},
}
# So does one on sets, and a pick among many needs a large batch to stand out from luck.
SETS: Defaults = {
    "actors.envs": 128,
    "agent.rollout_length": 32,
    "algorithm.kwargs.epochs": 2,
    "algorithm.kwargs.trace": 0.9,
    "learner.optimizer": "soap",  # which finds relations among the items far sooner
    "learner.lr": 1.5e-3,
    # Instances differ more than late policies do, so a few would choose a lucky one as the best.
    "evaluation.episodes": 128,
    "evaluation.envs": 128,
}
_LARGEST_WEIGHT = 2.0


class PPO(PolicyGradient):
    """Some epochs of the clipped objective on each batch of rollouts."""

    class Options(PolicyGradient.Options):
        epochs: Annotated[int, Field(ge=1, le=1000)] = 8
        """How often each step is trained on."""
        clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
        """The change in an action's probability, as a share, beyond which a batch gains nothing."""

    cuda_graphs = True
    figures: Tensor  # of the newest batch: its explained variance, and the actor's KL from it

    @classmethod
    def defaults_for(cls, spec: EnvSpec, config: Config) -> dict[str, Any]:
        kind = observation_kind(spec)
        return SETS if spec.sets and kind == "vectors" else BY_OBSERVATION[kind]

    def setup_learner(self) -> None:
        self.register_buffer("figures", torch.zeros(2), persistent=False)

    def minibatches(self, rollouts: Rollouts) -> Iterator[Minibatch]:
        outputs, next_outputs = rollouts.current_and_next(self.network)
        errors, valid = self.td_errors(rollouts, outputs, next_outputs), rollouts.valid
        advantages = gae(errors, rollouts.discounts, valid, self.options.trace)
        targets = outputs["value"] + advantages
        proximal, _ = self.distribution.log_prob_and_entropy(outputs, rollouts)
        lag = (proximal - rollouts.extras["log_prob"]).where(valid, 0)

        mean, variance = _moments(advantages, valid)
        explained = 1 - variance / (_moments(targets, valid)[1] + 1e-30)
        self.figures.copy_(torch.stack([explained, _moments(lag.expm1() - lag, valid)[0]]))
        scaled = (advantages - mean) / (variance.sqrt() + 1e-30)
        scaled = (scaled * lag.exp().clamp(max=_LARGEST_WEIGHT)).where(valid, 0)
        yield from self.epochs(
            rollouts, outputs, advantage=scaled, target=targets, proximal=proximal
        )

    def epochs(self, rollouts: Rollouts, outputs: Tensors, **extras: Tensor) -> Iterator[Minibatch]:
        """All minibatches of a batch, on which the network gave these `outputs` before them."""
        for _ in range(self.options.epochs):
            yield from rollouts.in_steps(**extras)

    def regularizer(self, batch: TrainingBatch, outputs: Tensors, entropy: Tensor) -> Tensor:
        """`[time, batch, player]` terms to add to the loss."""
        return -self.options.entropy_weight * entropy

    def loss(self, batch: TrainingBatch) -> Loss:
        options, extras, outputs = self.options, batch.extras, batch.current(self.network)
        log_prob, entropy = self.distribution.log_prob_and_entropy(outputs, batch)
        change = (log_prob - extras["proximal"]) * batch.valid
        ratio, advantage = change.exp(), extras["advantage"]
        with torch.no_grad():
            excess = ratio - 1
            # The gradient of the clipped objective: 0 where the ratio has gone far enough its way.
            slope = advantage * (excess * advantage.sign() <= options.clip)
        value_loss = self.network.in_units(outputs["value"] - extras["target"]).square()
        losses = value_loss * options.value_weight - slope * ratio
        metrics = {
            "kl": batch.mean(excess - change.detach()),
            "clip_share": batch.mean(excess.abs() > options.clip),
            "entropy": batch.mean(entropy.detach()),
            "value_loss": batch.mean(value_loss.detach()),
            "explained_variance": self.figures[0],
            "actor_kl": self.figures[1],
        }
        return Loss(batch.mean(losses + self.regularizer(batch, outputs, entropy)), metrics=metrics)


class RecurrentPPO(PPO):
    """The same with a memory core, which learns from the sequences within each rollout."""

    cuda_graphs = True
    defaults: ClassVar[dict[str, Any]] = {
        "agent.network.core": {"id": "hybrid", "kwargs": {"window": 48, "changes": True}},
        "agent.network.hidden": [],
        "learner.batch_size": 512,
    }


def _moments(values: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the valid ones."""
    weights = valid / valid.sum()
    mean = (values * weights).sum()
    return mean, ((values - mean).square() * weights).sum()
