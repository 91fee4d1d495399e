"""Heads, which turn a network's features into its outputs."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...configs.import_paths import ImportPath
from ...core.errors import ConfigError
from ...core.teams import Team
from ..shapes import blaming, check_shape, describe

_KEY = "agent.network.head"
# Beside the value's 1. Neighbouring actions differ little, and larger steps would drown that.
_SHARED_WEIGHT = 0.5
_OWN_WEIGHT = 0.1  # on which stored weights depend


class LastLayer(nn.Linear):
    """A linear layer whose outputs start near 0, since random values would drown small rewards."""

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__(features, outputs)
        with torch.no_grad():
            self.bias.zero_()
            self.weight.mul_(0.1)

    def rescale(self: nn.Linear, factor: Tensor) -> None:
        """Multiplies its outputs by `factor` from now on."""
        for parameter in self.parameters(recurse=False):
            parameter.mul_(factor)


class DuelingHead(LastLayer):
    """Q = V + A − mean(A) (Wang et al. 2016), from `[..., features]` to `[..., actions]`."""

    def __init__(self, features: int, actions: int) -> None:
        super().__init__(features, 1 + actions)

    def forward(self, input: Tensor) -> Tensor:
        value, advantages = super().forward(input).split_with_sizes([1, self.out_features - 1], -1)
        return advantages + (value - advantages.mean(-1, keepdim=True))


class SharingHead(LastLayer):
    """A dueling head whose advantages are sums of fixed `[term, action]` patterns.

    Actions with a pattern in common learn from one another. With `own_terms`, each action also has
    a term to itself.
    """

    patterns: Tensor

    def __init__(self, features: int, patterns: np.ndarray, own_terms: bool) -> None:
        super().__init__(features, 1 + len(patterns) + own_terms * patterns.shape[1])
        advantages = _SHARED_WEIGHT * (patterns - patterns.mean(1, keepdims=True))
        with_value = np.concatenate([np.ones_like(patterns[:1]), advantages])
        self.register_buffer("patterns", torch.tensor(with_value, dtype=torch.float32))

    def forward(self, input: Tensor) -> Tensor:
        count = len(self.patterns)
        shared, own = (
            super().forward(input).split_with_sizes([count, self.out_features - count], -1)
        )
        q = shared @ self.patterns
        return q.add(own, alpha=_OWN_WEIGHT) if own.shape[-1] else q


class GuessHead(nn.Linear):
    """The auxiliary task of Hu and Foerster 2019: each player guesses the kinds of what is hidden
    from it, such as its own cards."""

    def __init__(self, features: int, team: Team) -> None:
        super().__init__(features, team.guessed_cards * team.guessed_kinds)
        self._kinds = team.guessed_kinds

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """`[time, batch, player]` cross-entropies, each a mean over the cards that are held."""
        logits, absent = self(features).reshape(-1, self._kinds), self._kinds
        losses = functional.cross_entropy(
            logits, labels.long().flatten(), ignore_index=absent, reduction="none"
        )
        return losses.view_as(labels).sum(-1) / (labels != absent).sum(-1).clamp(min=1)


def rescale_head(head: nn.Module, factor: Tensor) -> None:
    """Multiplies a head's values by `factor` from now on, if it is known how."""
    if rescale := getattr(head, "rescale", None):
        rescale(factor)
    elif isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward:
        LastLayer.rescale(head, factor)


def build_custom_head(path: ImportPath, features: int, actions: int) -> nn.Module:
    """The module that `agent.network.head` names, once it has given Q-values of the right shape."""
    with blaming(_KEY, path), torch.no_grad():
        head = path.bind(_KEY)(features, actions)
        if not isinstance(head, nn.Module):
            raise ConfigError(f"{_KEY}: {path.id} should be a module, not {describe(head)}")
        q = head.eval()(torch.zeros(1, 2, 1, features))
    check_shape(f"{_KEY}: {path.id}", q, (1, 2, 1, actions), axes="time, batch, player, action")
    return head.train()
