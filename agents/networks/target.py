"""A target network: a frozen copy that follows the trained one."""

import copy
from typing import Any, Self

import torch
from torch import nn

from ...configs.schema import LearnerConfig
from ...core.errors import ConfigError


class TargetNetwork(nn.Module):
    """A copy of any module, which is called like it, and stays in evaluation mode.

    `follow` moves it as `learner.target_every` and `learner.soft_target` say.
    """

    def __init__(self, network: nn.Module, config: LearnerConfig) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False).eval()
        self.state_shape = getattr(network, "state_shape", None)
        self._every, self._soft = config.target_every, config.soft_target
        self.has_followed = False
        self._source = [network]  # in a list, or it would count as a part of this module
        self._pairs = list(self.network.parameters()), list(network.parameters())

    @property
    def source(self) -> nn.Module:
        return self._source[0]

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.network(*inputs, **named)

    def train(self, mode: bool = True) -> Self:
        return self

    @torch.no_grad()
    def follow(self, updates: int) -> None:
        """Call it after each update, with their count."""
        if not isinstance(updates, int):
            raise ConfigError(
                f"TargetNetwork.follow takes self.updates, not {updates!r}. "
                "Its speed is learner.target_every."
            )
        if not self.has_followed:  # setting a module's attribute is slow
            self.has_followed = True
        if self._soft:
            torch._foreach_lerp_(*self._pairs, 1 / self._every)  # pyright: ignore
        if updates % self._every == 0:
            if not self._soft:
                torch._foreach_copy_(*self._pairs)  # pyright: ignore
            for ours, theirs in zip(self.network.buffers(), self.source.buffers(), strict=True):
                ours.copy_(theirs)
