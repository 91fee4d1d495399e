"""Gradients, their exchange and clipping, and the steps and state of an algorithm's optimisers."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..agents.batch import Learners
from ..agents.optimizers import FusedAdam, Optimizer
from ..agents.shapes import check_shape, describe
from ..agents.tensors import Tensors
from ..core.errors import ConfigError, suggest
from ..storage.archive import add_prefix, strip_prefix


class Optimizers:
    """An algorithm's optimisers. `owner` names its class in errors."""

    def __init__(self, named: dict[str, Optimizer], max_norm: float | None, owner: str) -> None:
        valid = isinstance(named, dict) and all(isinstance(o, Optimizer) for o in named.values())
        if not (valid and named and all(isinstance(name, str) for name in named)):
            raise ConfigError(
                f"{owner}.make_optimizers should give a dict of optimisers by name, "
                f"not {describe(named)}"
            )
        self.named, self._max_norm, self._owner = named, max_norm, owner
        self.parameters = {name: _parameters_of(one) for name, one in named.items()}
        self._fused = [one for one in named.values() if isinstance(one, FusedAdam)]

    @property
    def stay_on_device(self) -> bool:
        """Whether a step reads nothing on the host, as a CUDA graph needs."""
        return len(self._fused) == len(self.named)

    def follow_schedule(self, updates: int) -> None:
        """Sets the rates that a graph reads. torch's optimisers set theirs as they step."""
        for optimizer in self._fused:
            optimizer.follow_schedule(updates)

    def step(
        self, total: Tensor | dict[str, Tensor], share: float, learners: Learners
    ) -> tuple[Tensor, Tensor]:
        """Steps along the gradients of all learners' `total × share`.

        Returns that loss, and the norm of all gradients before any is clipped. None is used unless
        both are finite, so the weights are clean when the host hears of it.
        """
        losses = [(total, list(self.named))]
        if isinstance(total, dict) and total:
            losses = [(loss, [name]) for name, loss in total.items()]
        found = [self._gradients(loss, names, share, len(losses) > 1) for loss, names in losses]
        loss = functools.reduce(torch.add, [own[0] for own in found])
        gradients = [gradient for own in found for gradient in own[1]]
        with torch.no_grad():
            if learners.several:
                loss, *gradients = _summed(learners, [loss, *gradients])
            parts, remaining = [], iter(gradients)
            for name in [name for _, names in losses for name in names]:
                own = [_laid_out_like(one, next(remaining)) for one in self.parameters[name]]
                parts.append((name, own, torch.nn.utils.get_total_norm(own)))
            norm = functools.reduce(torch.hypot, [part[2] for part in parts])
            skip = (loss + norm).mul_(0).ne_(0)  # 1 for NaN and infinity, in few operations
            for name, own, own_norm in parts:
                divisor = (own_norm / self._max_norm).clamp_(min=1) if self._max_norm else None
                self._apply(name, own, divisor, skip)
        return loss, norm

    def export(self) -> tuple[Tensors, dict[str, Any]]:
        """Their state by `NAME/…`: the tensors, and all other values."""
        state: dict[str, Any] = {}
        for name, optimizer in self.named.items():
            if isinstance(optimizer, FusedAdam):
                state |= add_prefix(name, optimizer.state())
                continue
            for index, own in optimizer.state_dict()["state"].items():
                state |= add_prefix(f"{name}/{index}", own)
        tensors = {name: one for name, one in state.items() if isinstance(one, Tensor)}
        return tensors, {name: one for name, one in state.items() if name not in tensors}

    def load(self, state: dict[str, Any]) -> None:
        """Restores what `export` gave. Settings such as the learning rate stay the config's."""
        for name, optimizer in self.named.items():
            stored = strip_prefix(name, state)
            if isinstance(optimizer, FusedAdam):
                for key, tensor in optimizer.state().items():
                    tensor.copy_(stored[key])
                continue
            by_index: dict[int, dict[str, Any]] = {}
            for key, value in stored.items():
                index, _, kind = key.partition("/")
                by_index.setdefault(int(index), {})[kind] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": by_index})

    def _gradients(
        self, loss: Any, names: list[str], share: float, retain: bool
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`loss × share`, and its gradients for the optimisers with these names."""
        source = f"{self._owner}.loss"
        if names[0] not in self.named:
            hint = suggest(str(names[0]), self.named) or f" There are {', '.join(self.named)}."
            raise ConfigError(f"{source} gave a loss for {names[0]}, which is no optimiser.{hint}")
        check_shape(f"{source}, as its total,", loss, (), axes="a scalar, as from batch.mean")
        if not getattr(loss, "requires_grad", False):
            raise ConfigError(
                f"{source}, for {' and '.join(names)}, should depend on the weights, and "
                "not be detached. The outputs of batch.next have no gradients."
            )
        loss = loss if share == 1 else loss * share
        trained = [one for name in names for one in self.parameters[name]]
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True, retain_graph=retain)
        return loss.detach(), gradients

    def _apply(
        self, name: str, gradients: list[Tensor], divisor: Tensor | None, skip: Tensor
    ) -> None:
        optimizer = self.named[name]
        if isinstance(optimizer, FusedAdam):
            optimizer.step(gradients, divisor, skip)
            return
        # To spare the wait for a GPU's verdict, a bad gradient becomes 0, which torch's own
        # optimisers can take. A user's might divide by it.
        waits = skip.is_cpu or not type(optimizer).__module__.startswith("torch.optim.")
        if waits and skip:
            return
        for parameter, gradient in zip(self.parameters[name], gradients, strict=True):
            gradient = gradient if divisor is None else gradient / divisor
            parameter.grad = gradient if waits else gradient.where(skip == 0, 0)
        optimizer.step()
        optimizer.zero_grad()


def _summed(learners: Learners, tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's sum over the learners, from one exchange."""
    flat = learners.sum(torch.cat([tensor.reshape(-1) for tensor in tensors]))
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """The gradient with the parameter's strides. Fused kernels pair elements by their address."""
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    if isinstance(optimizer, FusedAdam):
        return optimizer.parameters
    return [one for group in optimizer.param_groups for one in group["params"] if one.requires_grad]
