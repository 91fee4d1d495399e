"""What the learner needs from an algorithm.

An update has two stages. `prepare` works in NumPy, ahead of time. `targets` works on tensors of
fixed shapes and never looks at their values, so a GPU runs it without waiting for the host.
"""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..core.experience import Arrays, Batch
from .networks.network import QNetwork, Tensors


class Prepared(NamedTuple):
    rows: Arrays
    extras: Arrays  # what `targets` needs beside the rows
    real: np.ndarray  # like `Targets.q`: False for padding, and for a player who is out


class Targets(NamedTuple):
    """All are `[time, batch, player]`. A VDN team has `q` and `target` as one player."""

    q: Tensor  # the online network's values of the actions taken
    target: Tensor  # without gradient
    guessing_loss: Tensor | None  # of the auxiliary task


class Algorithm(Protocol):
    def prepare(self, batch: Batch) -> Prepared: ...

    def targets(
        self, online: QNetwork, target: QNetwork, rows: Tensors, extras: Tensors
    ) -> Targets: ...
