"""Builds the optimiser that `learner.optimizer` names."""

import functools
import inspect
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..configs.import_paths import ImportPath, find
from ..configs.schema import LearnerConfig
from ..core.errors import ConfigError
from .shapes import blaming

_KEY = "learner.optimizer"
_TORCH_NAMES = {"adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop", "sgd": "SGD"}
_BETAS = 0.9, 0.999
SCHEDULED = "scheduled"  # marks a group of parameters whose rate follows the config
_log = logging.getLogger(__name__)


class FusedAdam:
    """The default optimiser: torch's fused Adam kernel, without the class around it.

    `torch.optim.Adam` imports the compiler, which takes over a second, and nearly doubles the cost
    of a small network's step. The kernel is private, so it is used only where it passes a check.
    """

    def __init__(
        self, parameters: Sequence[Tensor], config: LearnerConfig, fused: bool | None = None
    ) -> None:
        self.parameters = list(parameters)
        self._config, device = config, parameters[0].device
        self.fused = _kernel_is_right(device) if fused is None else fused
        self._means = [torch.zeros_like(parameter) for parameter in parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in parameters]
        self._count = torch.zeros((), device=device)
        self._steps = [self._count] * len(parameters)  # the kernel only reads them
        # A rate that changes is a tensor, so that a replayed graph follows it.
        self._rate = torch.zeros((), device=device) if _is_scheduled(config) else config.lr
        self.follow_schedule(0)
        dtypes = [parameter.dtype for parameter in parameters]
        self._by_dtype = [[i for i, one in enumerate(dtypes) if one == d] for d in set(dtypes)]

    def state(self) -> dict[str, Tensor]:
        """Its own tensors, by kind and by the index of their parameter."""
        kinds = {"mean": self._means, "square": self._squares, "step": self._steps}
        return {f"{kind}/{i}": one for kind, many in kinds.items() for i, one in enumerate(many)}

    def follow_schedule(self, updates: int) -> None:
        """Sets the learning rate for the update that follows this many. Call it outside a graph."""
        if isinstance(self._rate, Tensor):
            self._rate.fill_(learning_rate(self._config, updates))

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], divisor: Tensor | None, skip: Tensor) -> None:
        """One step along `gradients / divisor`, unless `skip` is 1. The device decides that."""
        self._count.add_(1)
        (self._fused_step if self.fused else self._plain_step)(gradients, divisor, skip)
        self._count.sub_(skip)

    def _fused_step(
        self, gradients: Sequence[Tensor], divisor: Tensor | None, skip: Tensor
    ) -> None:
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
                beta1=_BETAS[0],
                beta2=_BETAS[1],
                lr=self._rate,
                weight_decay=0.0,
                eps=self._config.adam_eps,
                maximize=False,
            )

    def _plain_step(
        self, gradients: Sequence[Tensor], divisor: Tensor | None, skip: Tensor
    ) -> None:
        """Adam (Kingma and Ba 2015) in public operations."""
        taken, skipped = 1 - skip, skip.bool()
        first, second = (-(self._count * math.log(beta)).expm1() for beta in _BETAS)  # 1 − βᵗ
        mean_share, square_share = ((1 - beta) * taken for beta in _BETAS)
        rate = self._rate * taken / first
        columns = self.parameters, gradients, self._means, self._squares
        for parameter, gradient, mean, square in zip(*columns, strict=True):
            gradient = (gradient if divisor is None else gradient / divisor).masked_fill(skipped, 0)
            mean += mean_share * (gradient - mean)
            square += square_share * (gradient * gradient - square)
            parameter -= rate * mean / ((square / second).sqrt() + self._config.adam_eps)


@functools.cache
def _kernel_is_right(device: torch.device) -> bool:
    """Whether the fused kernel steps as the plain arithmetic does, in this torch on this device.

    Apple's, for one, takes `grad_scale` and `found_inf`, and in some versions reads neither.
    """

    def weights_after_steps(config: LearnerConfig, fused: bool) -> Tensor:
        weights = torch.linspace(-1, 1, 37, device=device)
        adam, zero = FusedAdam([weights], config, fused), weights.new_zeros(())
        adam.step([weights.cos()], zero + 4, zero)
        adam.step([weights * math.nan], None, zero + 1)
        adam.step([weights.sin()], None, zero)
        return weights

    configs = [LearnerConfig(lr=0.1, adam_eps=0.1, lr_warmup_updates=one) for one in (0, 2)]
    problem = "gives other weights"
    try:
        pairs = [[weights_after_steps(one, fused) for fused in (True, False)] for one in configs]
        if all(torch.allclose(fused, plain, atol=1e-5) for fused, plain in pairs):
            return True
    except Exception as error:  # whatever has become of a private function
        problem = f"fails with {error!r}"
    _log.info("plain Adam, since the fused kernel of torch %s %s", torch.__version__, problem)
    return False


Optimizer = FusedAdam | torch.optim.Optimizer


def learning_rate(config: LearnerConfig, updates: int) -> float:
    """The rate of the update that follows this many: `learner.lr`, with its warm-up and decay."""
    rate, warmup = config.lr, config.lr_warmup_updates
    if updates < warmup:
        return rate * (updates + 1) / warmup
    if not config.lr_decay_updates:
        return rate
    done = min(1, (updates - warmup) / config.lr_decay_updates)
    if config.lr_schedule == "cosine":
        done = (1 - math.cos(math.pi * done)) / 2
    return rate + (config.lr_final - rate) * done


def _is_scheduled(config: LearnerConfig) -> bool:
    return bool(config.lr_decay_updates or config.lr_warmup_updates)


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
            group["lr"] = learning_rate(config, count_updates())

    if _is_scheduled(config):
        optimizer.register_step_pre_hook(follow_decay)
        for group in optimizer.param_groups:
            group[SCHEDULED] = True
    return optimizer
