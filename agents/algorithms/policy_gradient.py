"""What the on-policy algorithms share: a stochastic policy and a value, in one network."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from ...configs.schema import Config
from ...core.errors import ConfigError
from ...core.experience import Arrays
from ...core.spec import EnvSpec
from ...core.trees import Tree
from ..algorithm import Algorithm
from ..batch import Steps
from ..defaults import Defaults, observation_kind
from ..exploration import Acted, ExplorationContext
from ..networks.encoders import dense_layer
from ..networks.heads import LastLayer
from ..networks.network import Network
from ..networks.sets import Items, ItemScores
from ..spec import NetworkSpec
from ..tensors import Tensors
from .distributions import Distribution
from .td import mean_over_players, playing_value

BY_OBSERVATION: dict[str, Defaults] = {
    "vectors": {"agent.gamma": 0.995, "agent.rollout_length": 64, "agent.network.hidden": [64, 64]},
    "grids": {
        "agent.network.egocentric": True,
        "actors.envs": 64,
        "learner.batch_size": 512,
        "learner.lr": 2e-3,
        "algorithm.kwargs.entropy_weight": 0.01,
    },
    "frames": {
        "agent.gamma": 0.98,
        "learner.batch_size": 128,
        "learner.lr": 3e-4,  # frames look alike at first, and a higher rate fixes on one action
        "algorithm.kwargs.entropy_weight": 0.01,
    },
}


def _tower(features: int, widths: tuple[int, ...], layer_norm: bool) -> nn.Sequential:
    sizes = itertools.pairwise((features, *widths))
    layers = [dense_layer(*pair, layer_norm) for pair in sizes]
    for layer in () if layer_norm else layers:  # or each would shrink its inputs, and learn slowly
        nn.init.orthogonal_(layer.get_parameter("0.weight"), math.sqrt(2))
    return nn.Sequential(*layers)


class PolicyValueHead(nn.Module):
    """A policy and a value, each with hidden layers of these `widths` to itself.

    The policy starts out uniform, whatever its inputs. Its deviations are the same in all states.
    """

    def __init__(
        self,
        features: int,
        policy: Distribution,
        widths: tuple[int, ...],
        layer_norm: bool,
        std: float,
        picking: NetworkSpec | None = None,
    ) -> None:
        super().__init__()
        self.policy_layers, self.value_layers = (_tower(features, widths, layer_norm) for _ in "pv")
        features, self._sizes = (features, *widths)[-1], [policy.logits, policy.means]
        self.policy = (
            ItemScores(features, picking) if picking else LastLayer(features, sum(self._sizes))
        )
        self.value = LastLayer(features, 1)
        for layer in self.policy.modules():
            if isinstance(layer, LastLayer):
                nn.init.zeros_(layer.weight)
        self.log_std = (
            nn.Parameter(torch.full([policy.means], math.log(std))) if policy.means else None
        )

    def forward(self, features: Tensor, *items: Items) -> Tensors:
        policy = self.policy(self.policy_layers(features), *items)
        outputs = {"value": self.value(self.value_layers(features)).squeeze(-1)}
        if self.log_std is None:
            return outputs | {"logits": policy}
        if self._sizes[0]:
            outputs["logits"], policy = policy.split_with_sizes(self._sizes, -1)
        return outputs | {"mean": policy, "log_std": self.log_std.expand_as(policy)}

    def rescale(self, factor: Tensor) -> None:
        self.value.rescale(factor)


class PolicyGradient(Algorithm):
    """An actor–critic on rollouts, for any action space. A subclass adds the `loss`.

    On vectors, the policy and the value have a network each, as their gradients would interfere.
    They share convolutions and memory, which cost more.
    """

    class Options(Algorithm.Options):
        trace: Annotated[float, Field(ge=0, le=1)] = 0.95
        """λ, by which each further step counts less in an advantage."""
        entropy_weight: Annotated[float, Field(ge=0)] = 0.003
        """Of the policy's entropy, beside advantages with a standard deviation of 1."""
        value_weight: Annotated[float, Field(gt=0)] = 0.5
        """Of the value's squared error, in the unit of `agent.network.output_scale`."""
        initial_std: Annotated[float, Field(gt=0, le=10)] = 0.7
        """The first standard deviation of continuous actions, which span −1 to 1."""
        stochastic: bool | None = None
        """Whether evaluation and deployment draw the categorical choices, or take the most likely.
        `null` draws them against opponents who move at once or have hidden information."""

    items = "rollouts"
    config_keys: ClassVar[tuple[str, ...]] = (
        *("agent.network.output_scale", "agent.network.scale_factor"),
    )
    defaults: ClassVar[dict[str, Any]] = {
        "agent.n_step": 1,
        "agent.network.core": None,
        "agent.network.scale_factor": 3.0,
        "agent.rollout_length": 32,
        "agent.sequence_length": 32,
        "replay.compression": "lz4",
        "learner.lr": 1e-3,
        "learner.lr_decay_updates": "auto",
        "learner.adam_eps": 1e-5,
        "learner.max_grad_norm": 0.5,
    }
    network: Any

    @classmethod
    def defaults_for(cls, spec: EnvSpec, config: Config) -> dict[str, Any]:
        return BY_OBSERVATION[observation_kind(spec)]

    @cached_property
    def distribution(self) -> Distribution:
        return Distribution(self.spec.action_space)

    @cached_property
    def stochastic(self) -> bool:  # pyright: ignore[reportIncompatibleMethodOverride]
        """An opponent would exploit the most likely action, unless it sees all anyway."""
        sides, chosen = self.spec.sides, self.options.stochastic
        mixes = bool(sides and sides.count > 1 and not sides.perfect_information)
        return bool(self.distribution.logits) and (mixes if chosen is None else chosen)

    def make_network(self) -> nn.Module:
        if self.spec.vdn:
            raise ConfigError(
                f"team.method: {self.config.algorithm.id} has no Q-values to add up. Set it to "
                "independent. With team.average_rewards, each player learns the team's return."
            )
        return self.actor_critic(Network)

    def actor_critic(self, kind: Callable[..., Network]) -> Network:
        """The network of the policy and the value, as this class."""
        spec = self.network_spec
        shares = spec.core_size or observation_kind(self.spec) != "vectors"
        own = () if shares else spec.hidden, spec.layer_norm, self.options.initial_std
        own = *own, spec if spec.env.picked else None
        spec = spec if shares else spec.replace(hidden=())
        return kind(spec, lambda n: PolicyValueHead(n, self.distribution, *own), values="value")

    def explore(self, outputs: Arrays, context: ExplorationContext) -> Acted:
        return self.distribution.sample(outputs, context.mask, context.rng)

    def decide(self, outputs: Tensors, mask: Tensor | None) -> dict[str, Tree]:
        pure = bool(self.spec.sides) and not self.stochastic
        value = self.with_origin(outputs["value"])
        return self.distribution.mode(outputs, mask, pure) | {"value": value}

    def value_estimate(self, outputs: Arrays, action: Any, mask: np.ndarray | None) -> np.ndarray:
        return self.with_origin(mean_over_players(outputs["value"], mask))

    def td_errors(self, steps: Steps, outputs: Tensors, next_outputs: Tensors) -> Tensor:
        """`[time, batch, player]` one-step errors of the values, without gradients."""
        following = playing_value(next_outputs["value"], steps.next_mask)
        return (steps.returns + steps.discounts * following - outputs["value"]).detach()
