"""Optimisers: the configured one, and the gradients, steps and state of all of an algorithm's."""

import functools
import inspect
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..configs.import_paths import ImportPath, find
from ..configs.roles import LearnerConfig
from ..core.errors import ConfigError, suggest
from ..storage.archive import add_prefix, strip_prefix
from . import devices
from .batch import Learners
from .shapes import blaming, check_shape, describe
from .tensors import Tensors

_KEY = "learner.optimizer"
_TORCH_NAMES = {"adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop", "sgd": "SGD"}
_BETAS = {"beta1": 0.9, "beta2": 0.999}
_KERNEL_SETTINGS = _BETAS | {"amsgrad": False, "weight_decay": 0.0, "maximize": False}
_LONGEST_SIDE = 512  # of a matrix, beyond which turning it would cost more than it gains
_COVARIANCE_RATE = 0.003
_BASES_EVERY = 128  # updates, and before that at each power of 2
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
        self._parameters, self._eps, device = parameters, config.adam_eps, parameters[0].device
        self.fused = _kernel_is_right(device) if fused is None else fused
        self._means = [torch.zeros_like(parameter) for parameter in parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in parameters]
        self._count = torch.zeros((), device=device)
        self._steps = [self._count] * len(parameters)  # the kernel only reads them
        self.param_groups: list[dict[str, Any]] = [{"params": parameters, "lr": config.lr}]
        dtypes = [parameter.dtype for parameter in parameters]
        self._by_dtype = [[i for i, one in enumerate(dtypes) if one == d] for d in set(dtypes)]

    def state(self) -> dict[str, Tensor]:
        """Its own tensors, by kind and by the index of their parameter."""
        kinds = {"mean": self._means, "square": self._squares, "step": self._steps}
        return {f"{kind}/{i}": one for kind, many in kinds.items() for i, one in enumerate(many)}

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], divisor: Tensor | None, skip: Tensor) -> None:
        """One step along `gradients / divisor`, unless `skip` is 1. The device decides that."""
        self._count.add_(1)
        rate = self.param_groups[0]["lr"]
        columns = self._parameters, gradients, self._means, self._squares
        if self.fused:
            settings = {"lr": rate, "eps": self._eps, "grad_scale": divisor, "found_inf": skip}
            settings |= _KERNEL_SETTINGS
            for group in self._by_dtype:
                lists = [[many[i] for i in group] for many in columns]
                torch._fused_adam_(*lists, [], self._steps[: len(group)], **settings)  # pyright: ignore
        else:  # Adam (Kingma and Ba 2015) in public operations
            taken, betas = 1 - skip, _BETAS.values()
            first, second = (-(self._count * math.log(beta)).expm1() for beta in betas)  # 1 − βᵗ
            mean_share, square_share = ((1 - beta) * taken for beta in betas)
            rate = rate * taken / first
            for parameter, gradient, mean, square in zip(*columns, strict=True):
                gradient = (gradient if divisor is None else gradient / divisor).where(skip == 0, 0)
                mean += mean_share * (gradient - mean)
                square += square_share * (gradient * gradient - square)
                parameter -= rate * mean / ((square / second).sqrt() + self._eps)
        self._count.sub_(skip)


class Soap(FusedAdam):
    """SOAP (Vyas et al. 2024): Adam in the eigenbases of each weight matrix's gradients.

    So a direction that few samples show is learned as quickly as a common one.
    """

    def __init__(self, parameters: Sequence[Tensor], config: LearnerConfig) -> None:
        self._weights = {i: one for i, one in enumerate(parameters) if one.dim() > 1}
        # Adam steps these from 0, in place of the weights.
        changes = {i: one.new_zeros(one.flatten(1).shape) for i, one in self._weights.items()}
        super().__init__([changes.get(i, one) for i, one in enumerate(parameters)], config)
        self.param_groups[0]["params"] = parameters
        self._bases = {
            (i, axis): torch.eye(size, dtype=one.dtype, device=one.device)
            for i, one in changes.items()
            for axis, size in enumerate(one.shape)
            if 1 < size <= _LONGEST_SIDE
        }
        self._covariances = {key: torch.zeros_like(one) for key, one in self._bases.items()}

    def state(self) -> dict[str, Tensor]:
        found = super().state()
        for kind, many in {"basis": self._bases, "covariance": self._covariances}.items():
            found |= {f"{kind}/{i}/{axis}": one for (i, axis), one in many.items()}
        return found

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], divisor: Tensor | None, skip: Tensor) -> None:
        turned, kept = list(gradients), 1 - _COVARIANCE_RATE * (1 - skip)
        for i in self._weights:
            turned[i] = gradients[i].flatten(1).where(skip == 0, 0).contiguous()
            self._parameters[i].zero_()
        for (i, axis), covariance in self._covariances.items():
            rows = (turned[i] if divisor is None else turned[i] / divisor).movedim(axis, 0)
            covariance.mul_(kept).addmm_(rows, rows.T)
        for (i, axis), basis in self._bases.items():
            turned[i] = _in_basis(turned[i], basis, axis)
        super().step(turned, divisor, skip)
        changes = list(self._parameters)
        for (i, axis), basis in self._bases.items():
            changes[i] = _in_basis(changes[i], basis.T, axis)
        for i, weight in self._weights.items():
            weight.add_(changes[i].view(weight.shape))

    @torch.no_grad()
    def renew_bases(self, updates: int) -> None:
        """Finds the eigenbases anew if that is due, and turns Adam's moments into them."""
        if not updates or updates % min(_BASES_EVERY, 1 << updates.bit_length() - 1):
            return
        for (i, axis), basis in self._bases.items():
            new = _eigenvectors(self._covariances[i, axis], basis)
            turn = basis.T @ new
            self._means[i].copy_(_in_basis(self._means[i], turn, axis))
            self._squares[i].copy_(_in_basis(self._squares[i], turn.square(), axis))
            basis.copy_(new)


def _eigenvectors(covariance: Tensor, earlier: Tensor) -> Tensor:
    covariance = covariance / (covariance.diagonal().sum() + 1e-30)
    covariance.diagonal().add_(1e-8)  # or many eigenvalues of 0 could make it fail
    if devices.has_float64(covariance.device):
        return torch.linalg.eigh(covariance.double()).eigenvectors.to(earlier.dtype)
    # Apple's GPU has no `eigh` either, so it takes one step of the power iteration.
    return torch.linalg.qr(covariance @ earlier).Q


def _in_basis(matrix: Tensor, basis: Tensor, axis: int) -> Tensor:
    return matrix @ basis if axis else basis.T @ matrix


_OWN = {"adam": FusedAdam, "soap": Soap}


@functools.cache
def _kernel_is_right(device: torch.device) -> bool:
    """Whether the fused kernel steps as the plain arithmetic does, in this torch on this device.

    Apple's, for one, takes `grad_scale` and `found_inf`, and in some versions reads neither.
    """

    def weights_after_steps(fused: bool) -> Tensor:
        weights, zero = torch.linspace(-1, 1, 37, device=device), torch.zeros((), device=device)
        adam = FusedAdam([weights], LearnerConfig(lr=0.1, adam_eps=0.1), fused)
        adam.step([weights.cos()], zero + 4, zero)
        adam.step([weights * math.nan], None, zero + 1)
        adam.param_groups[0]["lr"] = zero + 0.2  # as under a schedule
        adam.step([weights.sin()], None, zero)
        return weights

    try:
        right = torch.allclose(weights_after_steps(True), weights_after_steps(False), atol=1e-5)
    except Exception:  # whatever has become of a private function
        right = False
    if not right:
        _log.info("plain Adam, since the fused kernel of torch %s fails a check", torch.__version__)
    return right


Optimizer = FusedAdam | torch.optim.Optimizer


def learning_rate(config: LearnerConfig, updates: int, progress: float = 0.0) -> float:
    """The rate of the update that follows this many: `learner.lr`, with its warm-up and decay.

    `progress` is the share of its stop rule that the run has used up.
    """
    rate, final, warmup = config.lr, config.lr_final, config.lr_warmup_updates
    if updates < warmup:
        return rate * (updates + 1) / warmup
    if not config.lr_decay_updates:
        return rate
    if config.lr_decay_updates == "auto":  # which nobody asked for, so it must never raise a rate
        done, final = progress, min(final, rate)
    else:
        done = min(1, (updates - warmup) / config.lr_decay_updates)
    if config.lr_schedule == "cosine":
        done = (1 - math.cos(math.pi * done)) / 2
    return rate + (final - rate) * done


def configured_optimizer(parameters: Iterable[Tensor], config: LearnerConfig) -> Optimizer:
    trained = [one for one in parameters if one.requires_grad]
    if not trained:
        raise ConfigError("optimizer_for: none of its parameters needs a gradient")
    fused = None if config.optimizer.kwargs else _OWN.get(config.optimizer.id)
    optimizer = (fused or _torch_optimizer)(trained, config)
    if config.lr_decay_updates or config.lr_warmup_updates:
        for group in optimizer.param_groups:
            group[SCHEDULED] = True
            if fused:  # a tensor, so that a replayed graph follows it
                group["lr"] = torch.tensor(config.lr, device=trained[0].device)
    return optimizer


def _torch_optimizer(trained: list[Tensor], config: LearnerConfig) -> torch.optim.Optimizer:
    path = config.optimizer
    if "lr" in path.kwargs:
        raise ConfigError(f"{_KEY}.kwargs.lr: set learner.lr instead")
    if path.id == "soap":
        raise ConfigError(f"{_KEY}.kwargs: soap takes none. Its ε is learner.adam_eps.")
    name = f"torch.optim:{_TORCH_NAMES[path.id]}" if path.built_in else path.id
    with blaming(_KEY, path):
        make, settings = ImportPath(name, path.kwargs).bind(_KEY), {"lr": config.lr}
        if "eps" not in path.kwargs and "eps" in inspect.signature(find(name, _KEY)).parameters:
            settings["eps"] = config.adam_eps
        optimizer = make(trained, **settings)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(f"{_KEY}: {path.id} should give a torch.optim.Optimizer")
    return optimizer


class Optimizers:
    """An algorithm's optimisers. `owner` names its class in errors."""

    def __init__(self, named: dict[str, Optimizer], config: LearnerConfig, owner: str) -> None:
        valid = isinstance(named, dict) and all(isinstance(o, Optimizer) for o in named.values())
        if not (valid and named and all(isinstance(name, str) for name in named)):
            raise ConfigError(
                f"{owner}.make_optimizers should give a dict of optimisers by name, "
                f"not {describe(named)}"
            )
        self.named, self._config, self._owner = named, config, owner
        self.parameters = {name: _parameters_of(one) for name, one in named.items()}
        self.stay_on_device = all(isinstance(one, FusedAdam) for one in named.values())
        """Whether a step reads nothing on the host, as a CUDA graph needs."""

    def follow_schedule(self, updates: int, progress: float = 0.0) -> None:
        """Sets the rates and bases for the update after this many. Call it outside a graph."""
        for one in self.named.values():
            if isinstance(one, Soap):
                one.renew_bases(updates)
        groups = [group for one in self.named.values() for group in one.param_groups]
        for group in [one for one in groups if one.get(SCHEDULED)]:
            rate = learning_rate(self._config, updates, progress)
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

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
                loss, *gradients = devices.as_one(learners.sum, [loss, *gradients])
            parts, remaining = [], iter(gradients)
            for name in [name for _, names in losses for name in names]:
                own = [_laid_out_like(one, next(remaining)) for one in self.parameters[name]]
                parts.append((name, own, torch.nn.utils.get_total_norm(own)))
            norm = functools.reduce(torch.hypot, [part[2] for part in parts])
            skip = (loss + norm).mul_(0).ne_(0)  # 1 for NaN and infinity, in few operations
            limit = self._config.max_grad_norm
            for name, own, own_norm in parts:
                divisor = (own_norm / limit).clamp_(min=1) if limit else None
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


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """The gradient with the parameter's strides. Fused kernels pair elements by their address."""
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [one for group in optimizer.param_groups for one in group["params"] if one.requires_grad]
