"""What the learner needs from an algorithm."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..configs.schema import AgentConfig
from ..core.experience import Batch
from .network import QNetwork


class Targets(NamedTuple):
    q: Tensor  # [time, batch, player]: the online network's values of the actions taken
    target: Tensor  # the same shape, without gradient
    real: np.ndarray  # [time, batch, 1]: False for padding


class Algorithm(Protocol):
    def __call__(
        self,
        online: QNetwork,
        target: QNetwork,
        batch: Batch,
        config: AgentConfig,
        device: torch.device,
    ) -> Targets: ...
