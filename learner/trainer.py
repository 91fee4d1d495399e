"""One gradient update: loss, clipping, Adam and the target network."""

import copy
import math

import numpy as np
import torch
from torch.nn import functional

from ..agents import td
from ..agents.agent import Algorithm
from ..agents.apex import apex_targets
from ..agents.blueprint import Blueprint
from ..agents.network import QNetwork, to_tensor
from ..agents.r2d2 import r2d2_targets
from ..configs.schema import Config
from ..core import seeds
from ..core.errors import ConfigError, RunError
from ..core.experience import Batch
from .adam import Adam

ALGORITHMS: dict[str, Algorithm] = {"apex": apex_targets, "r2d2": r2d2_targets}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    found = torch.cuda.device_count()
    if name != "cpu" and int(name.partition(":")[2] or 0) >= found:
        raise ConfigError(
            f"learner.device: {name} was asked for, but torch finds {found} CUDA devices"
        )
    return torch.device(name)


class Trainer:
    def __init__(self, config: Config, blueprint: Blueprint) -> None:
        self.updates = 0
        self.loss_sum = 0.0
        self.device = choose_device(config.learner.device)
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

    def update(self, batch: Batch) -> np.ndarray:
        """Returns the batch's new priorities."""
        agent, learner = self._config.agent, self._config.learner
        q, goal, real = self._algorithm(self.online, self.target, batch, agent, self.device)
        assert q.shape == goal.shape and real.shape == (*q.shape[:2], 1)
        if agent.loss == "huber":
            losses = functional.huber_loss(q, goal, reduction="none")
        else:
            losses = functional.mse_loss(q, goal, reduction="none") / 2
        # The importance-weighted mean over real steps, so padding changes nothing.
        shares = real * batch.weights[:, None] / np.float32(real.sum() * q.shape[2])
        loss = (losses * to_tensor(shares, self.device)).sum()

        # The fused kernel pairs elements by their place in memory, so layouts must be the same.
        gradients = [part.contiguous() for part in torch.autograd.grad(loss, self._parameters)]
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
