"""`agent.custom`: one small class that replaces Q-learning's head, bootstrap value or loss."""

import torch
from torch import Tensor, nn

from ...configs.import_paths import ImportPath
from ...core.errors import ConfigError
from ..shapes import blaming, check_shape
from ..td import double_q_value


class Agent:
    """Changes to Q-learning, for `agent.custom`. Override any method.

    Each process makes its own instance, so keep weights in the head.
    """

    def head(self, features: int, actions: int) -> nn.Module | None:
        """A module from `[..., features]` to `[..., actions]` Q-values, or None for dueling."""
        return None

    def value(self, online_q: Tensor, target_q: Tensor, mask: Tensor) -> Tensor:
        """`[...]` values to bootstrap from, given both networks' `[..., action]` Q-values there."""
        return double_q_value(online_q, target_q, mask)

    def loss(self, q: Tensor, target: Tensor) -> Tensor | None:
        """A loss for each element. None is `agent.loss`."""
        return None


class CustomAgent:
    """A user's `Agent`, in the form of the hooks that `ApeX` has."""

    def __init__(self, path: ImportPath) -> None:
        with blaming("agent.custom", path):
            self._agent = path.bind("agent.custom")()
        if not isinstance(self._agent, Agent):
            raise ConfigError(
                f"agent.custom: {path.id} should be a subclass of qtroupe.agents.Agent"
            )
        self.head = self._agent.head

    def value(self, online_q: Tensor, target_q: Tensor, mask: Tensor | None) -> Tensor:
        mask = torch.ones_like(online_q, dtype=torch.bool) if mask is None else mask
        # An agent need not know about states without a legal action, which are worth 0.
        over = ~mask.any(-1)
        with torch.no_grad():
            value = self._agent.value(online_q, target_q, mask | over[..., None])
        return check_shape("agent.custom: value", value, over.shape).masked_fill(over, 0)

    def loss(self, q: Tensor, target: Tensor) -> Tensor | None:
        losses = self._agent.loss(q, target)
        if (
            losses is not None
            and not check_shape("agent.custom: loss", losses, q.shape).requires_grad
        ):
            raise ConfigError("agent.custom: loss should depend on q, and not be detached from it")
        return losses
