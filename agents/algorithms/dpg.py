"""Ape-X DPG (Horgan et al. 2018): a deterministic policy that climbs an n-step critic.

Departures from the paper:
- The policy and the critics read the features of one network, which only the critics train. So they
  share one memory and its stored state, and an update needs fewer passes.
- The critic gives a mean and no distribution. It is layer-normalised (Ball et al. 2023). TD3's
  lower of two critics and its noise on target actions (Fujimoto et al. 2018) are options.
- The policy has no tanh that could saturate. It learns to move its action a step along the critic's
  gradient, within the bounds, and that step has one size in all states.
- Environments differ in their noise, as they do in epsilon for Q-learning.
"""

from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from ...core.errors import ConfigError
from ...core.experience import Arrays
from ..actions import concatenate, join_action, split_action
from ..algorithm import Algorithm, Loss
from ..batch import Steps, TrainingBatch
from ..exploration import Acted, ExplorationContext
from ..networks.heads import LastLayer
from ..networks.network import Network, TargetNetwork
from ..networks.sides import for_each_side
from .td import error_loss, mean_over_players, playing_value, td_target
from .time_baseline import TimeBaseline

_STEP = 0.1  # towards a better action, as the root mean square over its dimensions


class Critic(nn.Module):
    """Two hidden layers. The first has two halves, so that the larger one serves for any action."""

    def __init__(self, features: int, dimensions: int, width: int) -> None:
        super().__init__()
        self.from_state = nn.Linear(features, width)
        self.from_action = nn.Linear(2 * dimensions, width, bias=False)
        self.hidden = nn.Linear(width, width // 4)
        self.last = LastLayer(width // 4, 1)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """`[..., 1]` values, given what `from_state` made of the features."""
        # With its squares, a layer easily has a peak, or a cost of control.
        hidden = state + self.from_action(torch.cat([action, action * action], -1))
        # A smooth activation, since the best action of a ReLU critic is always at one of its kinks.
        hidden = functional.silu(functional.layer_norm(hidden, hidden.shape[-1:]))
        return self.last(functional.silu(self.hidden(hidden)))


class ActorCritic(nn.Module):
    """A head with a policy and some critics. Only a target network's has a `noise`."""

    def __init__(self, features: int, dimensions: int, width: int, critics: int) -> None:
        super().__init__()
        self.noise = 0.0
        self.policy = nn.Sequential(
            nn.Linear(features, width // 2),
            nn.ReLU(inplace=True),
            LastLayer(width // 2, dimensions),
        )
        self.critics: Any = nn.ModuleList(
            Critic(features, dimensions, width) for _ in range(critics)
        )

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        proposal = self.policy(features.detach())
        state = concatenate([critic.from_state(features) for critic in self.critics])
        action = proposal.detach().clamp(-1, 1)
        if self.noise:
            action = action.add_(torch.randn_like(action), alpha=self.noise).clamp_(-1, 1)
        if not self.training:
            return {"action": action, "value": self.values(state, action).amin(-1)}
        value = self.values(state.detach(), action.requires_grad_()).mean(-1)
        learning = {"proposal": proposal, "state": state}
        # Here, since no gradient leads from one output to another once the sides' are joined.
        if value.requires_grad:
            (learning["slope"],) = torch.autograd.grad(value.sum(), action)
        return {"action": action.detach(), "value": value.detach()} | learning

    def values(self, state: Tensor, action: Tensor) -> Tensor:
        """`[..., critic]` values of an action, before the network's output scale."""
        states = state.chunk(len(self.critics), -1) if len(self.critics) > 1 else [state]
        return concatenate(
            [one(own, action) for one, own in zip(self.critics, states, strict=True)]
        )

    def rescale(self, factor: Tensor) -> None:
        for critic in self.critics:
            critic.last.rescale(factor)


class DPG(Algorithm):
    """For `Box` actions. The network's outputs are the `action` as one vector, and its `value`."""

    class Options(Algorithm.Options):
        noise: Annotated[float, Field(gt=0, le=10)] = 0.4
        """The standard deviation of the noisiest environment's actions, which span −1 to 1."""
        least_noise: Annotated[float, Field(gt=0, le=10)] = 0.1
        """That of the quietest. The others lie between them, in equal ratios."""
        noise_correlation: Annotated[float, Field(ge=0, lt=1)] = 0.5
        """Of the noise from one step to the next."""
        noise_decay_updates: Annotated[int, Field(ge=0)] = 600
        """Updates over which a floor under all noise falls from 1 to 0."""
        critics: Annotated[int, Field(ge=1, le=16)] = 1
        """Targets take the lowest of their values."""
        target_noise: Annotated[float, Field(ge=0, le=1)] = 0.0
        """The standard deviation of noise on the actions that targets value, as in TD3."""
        centring: Annotated[float, Field(ge=0, lt=_STEP)] = 0.02
        """The share of the way to the middle of its range that an action moves with each step."""
        width: Annotated[int, Field(ge=4, le=65536)] = 128
        """Of a critic's first layer. Its second has a quarter of that, and the policy's half."""

    config_keys = (
        *("agent.loss", "agent.network.output_scale", "agent.network.scale_factor"),
        *("agent.time_baseline", "learner.target_every", "learner.soft_target"),
    )
    defaults: ClassVar[dict[str, Any]] = {
        "agent.gamma": 0.997,
        "agent.gamma_warmup": 60,  # or merely staying up would soon pay more than learning to move
        "agent.n_step": 3,
        "agent.time_baseline": 0.9,
        "agent.network.hidden": [128],
        "agent.network.scale_factor": 0.5,
        "replay.alpha": 0.3,
        "learner.lr": 2e-3,
        "learner.lr_decay_updates": "auto",
        "learner.target_every": 10,
    }
    cuda_graphs = True
    network: Any

    def make_network(self) -> nn.Module:
        space, options = self.spec.action_space, self.options
        if categorical := [leaf for leaf in space.leaves if leaf.sizes]:
            raise ConfigError(
                f"algorithm: {self.config.algorithm.id} needs continuous actions, and "
                f"{categorical[0].name} of {self.config.env.id} is discrete. Use algorithm=apex, "
                "or r2d2 for memory: they take any mix of the two."
            )
        sizes = space.dimensions, options.width, options.critics
        return Network(self.network_spec, lambda width: ActorCritic(width, *sizes), values="value")

    def explore(self, outputs: Arrays, context: ExplorationContext) -> Acted:
        options, action = self.options, outputs["action"]
        size = options.noise * (options.least_noise / options.noise) ** context.position
        size = np.maximum(size, context.floor(options.noise_decay_updates))
        noise = context.carry("noise", action.shape[2:])
        kept = np.where(context.first, 0, options.noise_correlation)[:, None, None]
        noise[:] = kept * noise + np.sqrt(1 - kept**2) * context.rng.standard_normal(noise.shape)
        action = np.clip(action + size[:, None, None] * noise, -1, 1).astype(np.float32)
        return Acted(split_action(self.spec.action_space, action))

    def decide(self, outputs: dict[str, Tensor], mask: Tensor | None) -> dict[str, Any]:
        action = split_action(self.spec.action_space, outputs["action"])
        return {"action": action, "value": self.with_origin(outputs["value"])}

    def setup_learner(self) -> None:
        self.target = TargetNetwork(self.network, self.config.learner)
        for head in self.target.modules():
            if isinstance(head, ActorCritic):
                head.noise = self.options.target_noise
        self.time_baseline = TimeBaseline(self.spec, self.config.agent.time_baseline)

    def loss(self, batch: TrainingBatch) -> Loss:
        network, outputs = self.network, batch.current(self.network)
        target = self._target(batch, batch.next(self.target)["value"])
        taken = join_action(self.spec.action_space, batch.action)
        q = for_each_side(network, batch.rows, lambda one: one.head.values(outputs["state"], taken))
        q = q * network.output_scale
        excess = q - target[..., None]
        scaled, errors = network.in_units(excess), -excess.detach().mean(-1)
        losses = error_loss(self.config.agent.loss, scaled, torch.zeros_like(scaled)).sum(-1)
        if self.config.agent.loss == "huber" and network.unit:
            losses = losses * batch.tail_weights(errors, network.unit.size)
        if baseline := getattr(self, "time_baseline", None):  # a variant may set up its own modules
            unit = network.unit.size if network.unit else 1.0
            losses, errors = baseline(batch, losses, errors, scaled, unit)
        critic_loss, value = batch.mean(losses), batch.mean(outputs["value"].detach(), False)
        policy_loss = self._policy_loss(batch, outputs)
        if batch.imitation is not None:
            distances = (outputs["proposal"] - taken).square().mean(-1)
            policy_loss = policy_loss + batch.mean(batch.imitation * distances)
        return Loss(critic_loss + policy_loss, errors, {"critic_loss": critic_loss, "value": value})

    def after_update(self) -> None:
        self.target.follow(self.updates)

    def first_errors(self, steps: Steps, outputs: Arrays, next_outputs: Arrays) -> np.ndarray:
        """TD errors, with the value of the policy's own action standing in for the noisy one's."""
        return self._target(steps, next_outputs["value"]) - outputs["value"]

    def value_estimate(self, outputs: Arrays, action: Any, mask: np.ndarray | None) -> np.ndarray:
        return self.with_origin(mean_over_players(outputs["value"], mask))

    def _target(self, steps: Steps, next_value: Any) -> Any:
        next_value = playing_value(next_value, steps.next_mask)
        return td_target(steps.returns, steps.discounts, next_value, rescaling=False)

    def _policy_loss(self, batch: TrainingBatch, outputs: dict[str, Tensor]) -> Tensor:
        slope = outputs["slope"]
        # A step of one size in every state, or those next to a fall would take all the attention.
        typical = slope.square().mean(-1, keepdim=True).sqrt()
        # Dimensions that hardly matter drift to the middle, where noise can try both sides.
        centred = outputs["action"].detach() * (1 - self.options.centring)
        better = (centred + _STEP * slope / (typical + 1e-30)).clamp_(-1, 1)
        return batch.mean((outputs["proposal"] - better).square().mean(-1), weighted=False) / 2


class RDPG(DPG):
    """The same on sequences, with a memory core below the policy and the critics (Heess 2015)."""

    items = "sequences"
    cuda_graphs = True
    defaults: ClassVar[dict[str, Any]] = {"agent.n_step": 2, "learner.batch_size": 32}
