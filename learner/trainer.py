"""One gradient update: loss, clipping, Adam and the target network."""

import copy
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..agents import td
from ..agents.agent import Algorithm
from ..agents.apex import apex_targets
from ..agents.blueprint import Blueprint
from ..agents.network import QNetwork, to_tensor
from ..agents.r2d2 import r2d2_targets
from ..configs.schema import Config
from ..core import seeds
from ..core.archive import Archive
from ..core.errors import ConfigError, RunError
from ..core.experience import Batch
from .adam import Adam

Combine = Callable[[list[Tensor]], list[Tensor]]
ALGORITHMS: dict[str, Algorithm] = {"apex": apex_targets, "r2d2": r2d2_targets}


def choose_device(name: str, place: int = 0) -> torch.device:
    """`place` counts the learners on this host, which take the GPUs in turn."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    found = torch.cuda.device_count()
    if name != "cpu" and int(name.partition(":")[2] or 0) >= found:
        raise ConfigError(
            f"learner.device: {name} was asked for, but torch finds {found} CUDA devices"
        )
    return torch.device(f"cuda:{place % found}" if name == "cuda" else name)


class Trainer:
    def __init__(self, config: Config, blueprint: Blueprint, place: int = 0) -> None:
        self.updates = 0
        self.loss_sum = 0.0
        self.device = choose_device(config.learner.device, place)
        self.steps_per_item = config.agent.sequence_length if config.recurrent else 1
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(
                int(seeds.generator(config.seed, "network").integers(2**63))
            )
            network = QNetwork(blueprint)
        self.target = copy.deepcopy(network).requires_grad_(False).to(self.device)
        self.online = network.to(self.device)
        self._config = config
        self._algorithm = ALGORITHMS[config.algorithm]
        self._parameters = list(self.online.parameters())
        self._optimizer = Adam(self._parameters, config.learner.lr, config.learner.adam_eps)

    def update(
        self, batch: Batch, share: float = 1.0, combine: Combine | None = None
    ) -> np.ndarray:
        """Returns the batch's new priorities.

        With several learners, `share` scales this one's loss and `combine` adds up over them all.
        """
        agent, learner = self._config.agent, self._config.learner
        q, goal, real = self._algorithm(self.online, self.target, batch, agent, self.device)
        assert q.shape == goal.shape and real.shape == (*q.shape[:2], 1)
        if agent.loss == "huber":
            losses = functional.huber_loss(q, goal, reduction="none")
        else:
            losses = functional.mse_loss(q, goal, reduction="none") / 2
        # The importance-weighted mean over real steps, so padding changes nothing.
        shares = real * batch.weights[:, None] / np.float32(real.sum() * q.shape[2] / share)
        loss = (losses * to_tensor(shares, self.device)).sum()

        # The fused kernel pairs elements by their place in memory, so layouts must be the same.
        gradients = [part.contiguous() for part in torch.autograd.grad(loss, self._parameters)]
        if combine:
            loss, *gradients = combine([loss.detach(), *gradients])
        loss_value, norm = (
            loss.item(),
            torch.nn.utils.get_total_norm(gradients, foreach=True).item(),
        )
        if not math.isfinite(loss_value + norm):  # before the step, so the weights stay clean
            raise RunError(
                f"the loss or its gradient is not finite at update {self.updates + 1}. Lower "
                "learner.lr, or set agent.value_rescaling if returns are large."
            )
        self._optimizer.step(gradients, max(1.0, norm / (learner.max_grad_norm or math.inf)))

        self.updates += 1
        self.loss_sum += loss_value
        if self.updates % learner.target_every == 0:
            self.target.load_state_dict(self.online.state_dict())
        return td.item_priority((goal - q.detach()).cpu().numpy(), real, agent.priority_eta)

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
