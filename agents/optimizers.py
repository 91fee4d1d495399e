"""Builds the optimiser that `learner.optimizer` names."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..configs.schema import LearnerConfig
from ..core.errors import ConfigError
from ..core.import_paths import ImportPath, find
from .shapes import blaming

_KEY = "learner.optimizer"
_TORCH_NAMES = {"adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop", "sgd": "SGD"}


class FusedAdam:
    """The default optimiser: torch's fused Adam kernel, without the class around it.

    `torch.optim.Adam` imports the compiler, which takes over a second, and nearly doubles the cost
    of a small network's step.
    """

    def __init__(self, parameters: Sequence[Tensor], config: LearnerConfig) -> None:
        self.parameters = list(parameters)
        self._config = config
        self._means = [torch.zeros_like(parameter) for parameter in parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in parameters]
        self._count = torch.zeros((), device=parameters[0].device)
        self._steps = [self._count] * len(parameters)  # the kernel only reads them
        dtypes = [parameter.dtype for parameter in parameters]
        self._by_dtype = [[i for i, one in enumerate(dtypes) if one == d] for d in set(dtypes)]

    def state(self) -> dict[str, Tensor]:
        """Its own tensors, by kind and by the index of their parameter."""
        kinds = {"mean": self._means, "square": self._squares, "step": self._steps}
        return {f"{kind}/{i}": one for kind, many in kinds.items() for i, one in enumerate(many)}

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], divisor: Tensor | None, skip: Tensor) -> None:
        """One step along `gradients / divisor`, unless `skip` is 1. The device decides that."""
        # From the count on the device, so that a replayed CUDA graph follows the decay.
        rate = learning_rate(self._config, self._count)
        if _kernel_ignores_scaling(skip.device):
            if skip:
                return
            gradients = gradients if divisor is None else [one / divisor for one in gradients]
            rate, divisor = float(rate), None
        self._count.add_(1)
        for group in self._by_dtype:
            torch._fused_adam_(  # pyright: ignore
                *(
                    [many[i] for i in group]
                    for many in (self.parameters, gradients, self._means, self._squares)
                ),
                [],
                self._steps[: len(group)],
                grad_scale=divisor,
                found_inf=skip,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=rate,
                weight_decay=0.0,
                eps=self._config.adam_eps,
                maximize=False,
            )
        self._count.sub_(skip)


def _kernel_ignores_scaling(device: torch.device) -> bool:
    """Apple's takes `grad_scale` and `found_inf`, and in some versions of torch reads neither."""
    return device.type == "mps"


Optimizer = FusedAdam | torch.optim.Optimizer


def learning_rate(config: LearnerConfig, updates: Tensor) -> float | Tensor:
    """The rate of the update that follows this many: `learner.lr`, with its warm-up and decay."""
    rate, warmup = config.lr, config.lr_warmup_updates
    if config.lr_decay_updates:
        done = ((updates - warmup) / config.lr_decay_updates).clamp_(0, 1)
        if config.lr_schedule == "cosine":
            done = (1 - (math.pi * done).cos_()) / 2
        rate = rate + (config.lr_final - rate) * done
    return rate * ((updates + 1) / warmup).clamp_(max=1) if warmup else rate


def configured_optimizer(
    parameters: Iterable[Tensor], config: LearnerConfig, count_updates: Callable[[], int]
) -> Optimizer:
    trained, path = [one for one in parameters if one.requires_grad], config.optimizer
    if not trained:
        raise ConfigError("optimizer_for: none of its parameters needs a gradient")
    if path == ImportPath("adam"):
        return FusedAdam(trained, config)
    if "lr" in path.kwargs:
        raise ConfigError(f"{_KEY}.kwargs.lr: set learner.lr instead")
    named = (
        ImportPath(f"torch.optim:{_TORCH_NAMES[path.id]}", path.kwargs) if path.built_in else path
    )
    with blaming(_KEY, path):
        make, settings = named.bind(_KEY), {"lr": config.lr}
        if "eps" not in path.kwargs and "eps" in inspect.signature(find(named.id, _KEY)).parameters:
            settings["eps"] = config.adam_eps
        optimizer = make(trained, **settings)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(f"{_KEY}: {path.id} should give a torch.optim.Optimizer")

    def follow_decay(*_: Any) -> None:
        for group in optimizer.param_groups:
            group["lr"] = float(learning_rate(config, torch.tensor(count_updates())))

    if config.lr_decay_updates or config.lr_warmup_updates:
        optimizer.register_step_pre_hook(follow_decay)
    return optimizer
