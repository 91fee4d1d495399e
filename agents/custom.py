"""The places where a user's own network and learning rule plug in."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..core.errors import ConfigError
from ..core.import_paths import ImportPath
from ..core.spec import EnvSpec, Leaf, nest
from . import td


class Agent:
    """Override any method. Each process makes its own instance, so keep weights in the head."""

    def head(self, features: int, actions: int) -> nn.Module | None:
        """From `[..., features]` to `[..., actions]` Q-values. None is the dueling head."""
        return None

    def value(self, online_q: Tensor, target_q: Tensor, mask: Tensor) -> Tensor:
        """`[...]` values to bootstrap from, given both networks' `[..., action]` Q-values there."""
        return td.double_q_value(online_q, target_q, mask)

    def loss(self, q: Tensor, target: Tensor) -> Tensor | None:
        """One for each element. None is `agent.loss`."""
        return None


def make_agent(part: ImportPath | None) -> Agent | None:
    if part is None:
        return None
    with blaming("agent.custom", part):
        agent = part.bind("agent.custom")()
    if not isinstance(agent, Agent):
        raise ConfigError(f"agent.custom: {part.id} should be a subclass of qtroupe.agents.Agent")
    return agent


def bootstrap_value(
    agent: Agent | None, online_q: Tensor, target_q: Tensor, mask: Tensor | None
) -> Tensor:
    if agent is None:
        return td.double_q_value(online_q, target_q, mask)
    mask = torch.ones_like(online_q, dtype=torch.bool) if mask is None else mask
    # An agent need not know about states without a legal action, which are worth 0.
    over = ~mask.any(-1)
    value = agent.value(online_q, target_q, mask | over[..., None])
    return shaped("agent.custom: value", value, over.shape).masked_fill(over, 0)


def td_losses(agent: Agent | None, kind: str, q: Tensor, target: Tensor) -> Tensor:
    if agent and (own := agent.loss(q, target)) is not None:
        if not shaped("agent.custom: loss", own, q.shape).requires_grad:
            raise ConfigError("agent.custom: loss should depend on q, and not be detached from it")
        return own
    if kind == "huber":
        return functional.huber_loss(q, target, reduction="none")
    return functional.mse_loss(q, target, reduction="none") / 2


class CustomEncoder(nn.Module):
    """Gives the user's module the observation's tree, as `[n, ...]` tensors in their own dtypes."""

    def __init__(self, part: ImportPath, spec: EnvSpec) -> None:
        super().__init__()
        self._paths = [leaf.path for leaf in spec.leaves]
        example = [example_of(leaf, 2) for leaf in spec.leaves]
        with blaming("agent.network.encoder", part), torch.no_grad():
            self.module = part.bind("agent.network.encoder")(self._tree(example))
            # This also gives lazy layers their sizes.
            features = self.module.eval()(self._tree(example))
            self.module.train()
        self.features = features.shape[-1] if isinstance(features, Tensor) and features.dim() else 0
        shaped(
            f"agent.network.encoder: {part.id}, for 2 observations,", features, (2, self.features)
        )

    def forward(self, leaves: list[Tensor]) -> Tensor:
        return self.module(self._tree(leaves))

    def _tree(self, leaves: list[Tensor]) -> object:
        return nest(dict(zip(self._paths, leaves, strict=True)))


def example_of(leaf: Leaf, count: int) -> Tensor:
    """Zeros, or each category's first."""
    lowest = np.reshape(leaf.starts, leaf.shape) if leaf.starts else 0
    return torch.from_numpy(np.full((count, *leaf.seen_shape), lowest, leaf.dtype))


def shaped(what: str, result: object, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != shape:
        found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ConfigError(f"{what} should give a tensor of shape {list(shape)}, not {found}")
    return result


@contextlib.contextmanager
def blaming(key: str, part: ImportPath) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{key}: {part.id} could not be built: {error!r}") from error
