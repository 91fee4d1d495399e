"""What a loss shares among several learners, and the check that they keep the same state."""

import itertools
from typing import Protocol

import torch
from torch import Tensor, nn

from ..agents.batch import Learners
from ..agents.tensors import Tensors
from ..core.errors import ConfigError


class Exchange(Protocol):
    """The part of a `Group` that an update uses."""

    def sum(self, tensors: list[Tensor]) -> list[Tensor]: ...

    def gather(self, tensor: Tensor) -> Tensor: ...


class SeveralLearners(Learners):
    """The `Learners` of a group."""

    several = True

    def __init__(self, group: Exchange) -> None:
        self._group = group

    def sum(self, tensor: Tensor) -> Tensor:
        return self._group.sum([tensor.detach()])[0]

    def gather(self, tensor: Tensor) -> Tensor:
        return self._group.gather(tensor.detach())


def named_state(algorithm: nn.Module) -> Tensors:
    """Its buffers and parameters, which all learners must hold alike."""
    return dict(itertools.chain(algorithm.named_buffers(), algorithm.named_parameters()))


def unshared_state(what: str) -> ConfigError:
    return ConfigError(
        f"learner.count: {what} follows each learner's own part of a batch, so the learners would "
        "drift apart. Update it from batch.whole_mean or batch.learners (in place of batch "
        "normalisation, use LayerNorm), or set learner.count=1."
    )


class DriftCheck:
    """Compares the learners' states, for a difference that begins too late for the run's trial."""

    def __init__(self, algorithm: nn.Module, device: torch.device) -> None:
        self._algorithm, self._device = algorithm, device
        self._random = self._random_state()

    def check(self, group: Exchange) -> None:
        state = named_state(self._algorithm)
        sums = [one.detach().float().abs().sum().to(self._device) for one in state.values()]
        drew = sums[0].new_tensor(self._random_state() != self._random)
        every = group.gather(torch.stack([*sums, drew])).cpu()
        if every[:, -1].any():  # a buffer may then hold noise, which is rightly each learner's own
            return
        alike = every.isclose(every[0], rtol=1e-4, equal_nan=True).all(0).tolist()
        if not all(alike):
            raise unshared_state(list(state)[alike.index(False)])

    def _random_state(self) -> list[bytes]:
        states = [torch.get_rng_state()]
        if self._device.type != "cpu":
            states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        return [one.numpy().tobytes() for one in states]
