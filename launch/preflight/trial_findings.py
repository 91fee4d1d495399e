"""The mistakes in an algorithm that raise no error by themselves, as its trial shows them."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from ...agents.networks.network import TargetNetwork
from ...core.errors import ConfigError
from ...learner.trainer import Trainer


class LearnerWatch:
    """Notes what a trainer's updates reach. Make it before the first."""

    def __init__(self, trainer: Trainer) -> None:
        self._algorithm, self._optimizers = trainer.algorithm, trainer.optimizers.parameters
        self._reached: set[torch.Tensor] = set()
        owned = set(self._algorithm.parameters())
        for name, parameters in self._optimizers.items():
            if not owned.issuperset(parameters):
                raise ConfigError(
                    f"algorithm: the optimiser {name} has a tensor that no checkpoint would keep. "
                    "Make it an attribute, as an nn.Parameter or within a module."
                )
            for one in parameters:
                one.register_hook(lambda _, one=one: self._reached.add(one))

    def warnings(self) -> Iterator[str]:
        algorithm = self._algorithm
        during = f"in the trial's {algorithm.updates} updates"
        trained = {one for many in self._optimizers.values() for one in many}
        named = algorithm.named_parameters()
        if left := [name for name, one in named if one.requires_grad and one not in trained]:
            more = f" and {len(left) - 1} more" * (len(left) > 1)
            yield (
                f"No optimiser has {left[0]}{more}. Add them in make_optimizers, or freeze them "
                "with requires_grad_(False)."
            )
        for name, parameters in self._optimizers.items():
            if self._reached.isdisjoint(parameters):
                yield f"No gradient reached the optimiser {name} {during}. Check its loss."
        for name, module in algorithm.named_modules():
            if isinstance(module, TargetNetwork) and not module.has_followed:
                yield f"The target {name} never moved {during}. Call its follow in after_update."


@contextlib.contextmanager
def watching_global_generators(warnings: list[str]) -> Iterator[None]:
    """Adds a warning if acting draws from the global generator of `random`, NumPy or torch."""

    def states() -> tuple[object, ...]:
        _, keys, position, *_ = np.random.get_state(legacy=True)  # noqa: NPY002  # pyright: ignore
        torchs = torch.get_rng_state().numpy().tobytes()
        return random.getstate(), np.asarray(keys).tobytes(), position, torchs

    before = states()
    yield
    if states() != before:
        warnings.append(
            "Acting draws from a global generator, which actors share in an inference server and "
            "ONNX cannot export. Draw from context.rng in explore, and not at all in decide."
        )
