"""Random network distillation (Burda et al. 2019): Ape-X with a bonus for novel observations.

From this folder: `qtroupe train rnd.yaml`.

A predictor learns to match a fixed random network, and its error is high where it has seen little.
The learner adds that error to the returns, so the bonus is always up to date, and no score sees it.

Departures from the paper: one value function learns both rewards, and an n-step transition gets one
bonus, for the observation at which it ends.
"""

import torch
from pydantic import Field
from torch import nn

from qtroupe.agents import ApeX, Loss, Network, TrainingBatch

_AVERAGED_UPDATES = 100


class RND(ApeX):
    class Options(ApeX.Options):
        bonus: float = Field(0.1, ge=0)
        """The reward for an observation of average novelty."""
        embedding: int = Field(32, ge=1)
        """Outputs of the random network."""
        predictor_lr: float = Field(3e-4, gt=0)
        """The learning rate of the predictor's own optimiser."""

    def setup_learner(self) -> None:
        super().setup_learner()
        spec = self.network_spec.replace(core_size=0)  # novelty needs no memory

        def make_head(features: int) -> nn.Module:
            return nn.Linear(features, self.options.embedding)

        self.random = Network(spec, make_head).requires_grad_(False)
        self.predictor = Network(spec, make_head)
        self.register_buffer("usual_error", torch.zeros(()))  # a buffer, so checkpoints keep it

    def make_optimizers(self) -> dict:
        return {
            "q": self.optimizer_for(self.network.parameters()),
            "predictor": torch.optim.Adam(self.predictor.parameters(), self.options.predictor_lr),
        }

    def loss(self, batch: TrainingBatch) -> Loss:
        # Called directly, since `batch.next` would give the predictor no gradient.
        wanted, _ = self.random(batch.next_rows)
        predicted, _ = self.predictor(batch.next_rows)
        errors = (predicted["output"] - wanted["output"]).square().mean(-1)  # [time, batch, player]

        with torch.no_grad():
            mean_error = batch.whole_mean(errors)  # so that several learners keep one average
            self.usual_error.copy_(self.usual_error.where(self.usual_error > 0, mean_error))
            self.usual_error.lerp_(mean_error, 1 / min(self.updates + 1, _AVERAGED_UPDATES))
            bonus = self.options.bonus * errors / (self.usual_error + 1e-12)

        mean_bonus = batch.mean(bonus, weighted=False)
        q_loss = super().loss(batch.replace(returns=batch.returns + bonus))
        return Loss(
            {"q": q_loss.total, "predictor": batch.mean(errors)},
            errors=q_loss.errors,
            metrics={"intrinsic_reward": mean_bonus, "predictor_error": mean_error},
        )
