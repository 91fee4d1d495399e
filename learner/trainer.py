"""One gradient update: loss, clipping, Adam and the target network."""

import copy
import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..agents import td
from ..agents.agent import Algorithm
from ..agents.algorithms.apex import ApeX
from ..agents.algorithms.r2d2 import R2D2
from ..agents.custom import td_losses
from ..agents.devices import choose_device, mixes_precision
from ..agents.networks.network import QNetwork, Tensors
from ..agents.networks.spec import Blueprint
from ..configs.schema import Config
from ..core import seeds
from ..core.archive import Archive, prefixed, under
from ..core.errors import RunError
from ..core.experience import Batch
from .adam import Adam
from .calibration import Combine, calibrate, calibration_is_due
from .devices import Backend, CpuBackend, CudaBackend, Delivery, Result

_ONE_PASS_PRODUCTS = 2**19  # parameters × items, up to which calls cost more than arithmetic


class Staged(NamedTuple):
    """A batch on its way to the device."""

    batch: Batch
    real: np.ndarray
    delivery: Delivery


class Started(NamedTuple):
    """An update that the device may still be working on."""

    batch: Batch
    real: np.ndarray
    number: int
    result: Result


class Trainer:
    def __init__(self, config: Config, blueprint: Blueprint, place: int = 0) -> None:
        learner = config.learner
        self.updates = 0
        self.loss_sum = 0.0
        self.device = device = choose_device("learner.device", learner.device, place)
        self.steps_per_item = config.agent.sequence_length if config.recurrent else 1
        self._backend: Backend = (
            CudaBackend(device, learner.cuda_graphs) if device.type == "cuda" else CpuBackend()
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(
                int(seeds.generator(config.seed, "network").integers(2**63))
            )
            network = QNetwork(blueprint, mixes_precision(config, blueprint, device))
        self.target = copy.deepcopy(network).requires_grad_(False).eval().to(device)
        self.online = network.to(device)
        self._config = config
        self._parameters = [one for one in self.online.parameters() if one.requires_grad]
        self._followers: tuple[list[Tensor], list[Tensor]] = (
            list(self.target.parameters()),
            list(self.online.parameters()),
        )
        self._optimizer = Adam(self._parameters, learner)
        size = sum(parameter.numel() for parameter in self._parameters)
        one_pass = size * learner.batch_size <= _ONE_PASS_PRODUCTS and not blueprint.convolves
        self.algorithm: Algorithm = (
            R2D2(config.agent, blueprint.spec.vdn, trims=device.type == "cpu")
            if config.recurrent
            else ApeX(config.agent, blueprint.spec.vdn, one_pass)
        )

    def update(
        self, batch: Batch, share: float = 1.0, combine: Combine | None = None
    ) -> np.ndarray:
        """All three stages at once. Returns the batch's new priorities."""
        return self.finish(self.start(self.stage(batch), share, combine))

    def stage(self, batch: Batch) -> Staged:
        """Touches nothing that an update changes, so any thread may call it."""
        rows, extras, real = self.algorithm.prepare(batch)
        # The importance-weighted mean over real steps, so padding changes nothing.
        arrays = prefixed("rows", rows) | prefixed("extras", extras)
        arrays["shares"] = real * batch.weights[:, None] / np.float32(real.sum())
        return Staged(batch, real, self._backend.upload(arrays))

    def start(self, staged: Staged, share: float = 1.0, combine: Combine | None = None) -> Started:
        """In a group, `share` scales this learner's loss and `combine` adds up over all."""
        tensors = self._backend.receive(staged.delivery)
        if calibration_is_due(self.updates):
            calibrate(self.online, self.target, tensors, not self.updates, combine)
        update = functools.partial(self.gradient_step, share=share, combine=combine)
        # A batch is smaller while a shard is late.
        usual = combine is None and len(staged.batch.keys) == self._config.learner.batch_size
        result = self._backend.run(update, tensors, repeatable=usual and share == 1)
        self.updates += 1
        self._move_target()
        return Started(staged.batch, staged.real, self.updates, result)

    def finish(self, started: Started) -> np.ndarray:
        """Returns the batch's new priorities."""
        values = started.result.read()
        loss, norm = values[:2].tolist()
        if not math.isfinite(loss + norm):
            raise RunError(
                f"the loss or its gradient is not finite at update {started.number}. Lower "
                "learner.lr, or set agent.value_rescaling if returns are large."
            )
        self.loss_sum += loss
        errors = values[2:].reshape(started.real.shape)
        return td.item_priority(errors, started.real, self._config.agent.priority_eta)

    def gradient_step(self, tensors: Tensors, share: float, combine: Combine | None) -> Tensor:
        """All that the device does. Returns the loss, the gradient's norm and the errors."""
        rows = self.online.arrange(under("rows", tensors))
        extras = under("extras", tensors)
        q, goal, guessing = self.algorithm.targets(self.online, self.target, rows, extras)
        shares = tensors["shares"] if share == 1 else tensors["shares"] * share
        assert q.shape == goal.shape == shares.shape
        assert q.dtype == goal.dtype == torch.float32
        unit = self.online.unit
        sides = (q / unit.size, goal / unit.size) if unit else (q, goal)
        losses = td_losses(self.online.agent, self._config.agent.loss, *sides)
        if guessing is not None:
            guessing = guessing.mean(-1, keepdim=True) if q.shape != guessing.shape else guessing
            losses = losses + self._config.team.auxiliary_weight * guessing
        loss = (losses * shares).sum()

        # The fused kernel pairs elements by their place in memory, so layouts must be the same.
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradients = [part.contiguous() for part in gradients]
        with torch.no_grad():
            if combine:
                loss, *gradients = combine([loss.detach(), *gradients])
            norm = torch.nn.utils.get_total_norm(gradients)
            limit = self._config.learner.max_grad_norm
            divisor = (norm / limit).clamp_(min=1) if limit else None
            # Skipping on the device keeps the weights clean until the host hears of it.
            self._optimizer.step(gradients, divisor, skip=(~(loss + norm).isfinite()).float())
            return torch.cat([loss[None], norm[None], (goal - q).flatten()])

    @torch.no_grad()
    def _move_target(self) -> None:
        every, soft = self._config.learner.target_every, self._config.learner.soft_target
        if soft:
            torch._foreach_lerp_(*self._followers, 1 / every)  # pyright: ignore
        if self.updates % every == 0:
            if not soft:
                torch._foreach_copy_(*self._followers)  # pyright: ignore
            for ours, theirs in zip(self.online.buffers(), self.target.buffers(), strict=True):
                theirs.copy_(ours)

    def export_state(self) -> Archive:
        arrays = {name: value.to("cpu", copy=True).numpy() for name, value in self._state().items()}
        return Archive({"updates": self.updates}, arrays)

    def import_state(self, state: Archive) -> None:
        for name, value in self._state().items():
            value.copy_(torch.from_numpy(state.arrays[name]))
        self.updates = state.facts["updates"]

    def _state(self) -> dict[str, Tensor]:
        parts = {
            "online": self.online.state_dict(),
            "target": self.target.state_dict(),
            "adam": self._optimizer.state(),
        }
        return {f"{part}/{name}": one for part, many in parts.items() for name, one in many.items()}
