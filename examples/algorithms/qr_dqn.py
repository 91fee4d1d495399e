"""QR-DQN (Dabney et al. 2018): Ape-X that learns quantiles of each action's return.

From this folder: `qtroupe train qr_dqn.yaml algorithm.kwargs.quantiles=32`.

The mean of the quantiles is the output `q`. So exploration, first priorities and the target network
stay those of `ApeX`, and only the head and the loss are new.
"""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from qtroupe.agents import ApeX, Loss, Network, TrainingBatch, at_action, greedy


class QuantileHead(nn.Linear):
    """From `[..., features]` to `[..., action, quantile]` returns, and their means."""

    def __init__(self, features: int, actions: int, quantiles: int) -> None:
        super().__init__(features, actions * quantiles)
        self.sizes = actions, quantiles

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        quantiles = super().forward(features).unflatten(-1, self.sizes)
        return {"quantiles": quantiles, "q": quantiles.mean(-1)}

    def rescale(self, factor: Tensor) -> None:
        """Keeps the returns as they are when the automatic output scale moves."""
        self.weight.mul_(factor)
        self.bias.mul_(factor)


def quantile_loss(quantiles: Tensor, samples: Tensor, kappa: float) -> Tensor:
    """The quantile Huber loss of `[..., quantile]` against `[..., sample]` returns."""
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device) + 0.5) / count
    errors = samples[..., None, :] - quantiles[..., :, None]
    weights = (levels[:, None] - (errors < 0).float()).abs()
    sizes = functional.smooth_l1_loss(
        errors, torch.zeros_like(errors), beta=kappa, reduction="none"
    )
    return (weights * sizes).mean(-1).sum(-1)


class QRDQN(ApeX):
    class Options(ApeX.Options):
        quantiles: int = Field(16, ge=1, le=1000)
        """Quantiles of each action's return."""
        kappa: float = Field(1.0, ge=0)
        """Errors below this many output units are squared, which learns faster. Only 0 gives the
        true quantiles."""

    # Its own loss reads none of Q-learning's options, so users who set one get a warning.
    config_keys = tuple(
        key for key in ApeX.config_keys if key.startswith(("actors.", "learner.")) or "scale" in key
    )

    def make_network(self) -> nn.Module:
        def make_head(features: int) -> nn.Module:
            return QuantileHead(features, self.spec.actions, self.options.quantiles)

        return Network(self.network_spec, make_head, values=["quantiles", "q"])

    def decide(self, outputs: dict[str, Tensor], mask: Tensor | None) -> dict[str, Tensor]:
        q = outputs["q"]
        return {"action": greedy(q, mask), "q_values": q, "quantiles": outputs["quantiles"]}

    def loss(self, batch: TrainingBatch) -> Loss:
        outputs, next_outputs = batch.current_and_next(self.network)
        quantiles = at_action(outputs["quantiles"], batch.action)  # [time, batch, player, quantile]

        # Double Q-learning: the online network chooses, and the target network gives the returns.
        best = greedy(next_outputs["q"], batch.next_mask)
        next_quantiles = at_action(batch.next(self.target)["quantiles"], best)
        if batch.next_mask is not None:  # a state with no legal action is worth 0
            next_quantiles = next_quantiles * batch.next_mask.any(-1, keepdim=True)
        targets = batch.returns[..., None] + batch.discounts[..., None] * next_quantiles

        in_units = self.network.in_units
        losses = quantile_loss(in_units(quantiles), in_units(targets), self.options.kappa)
        spread = quantiles.amax(-1) - quantiles.amin(-1)
        return Loss(
            batch.mean(losses),
            errors=targets.mean(-1) - quantiles.mean(-1),
            metrics={"quantile_spread": batch.mean(spread, weighted=False)},
        )
