"""The average of all policies of a run, which approaches an equilibrium while they circle it.

A network of its own learns it from a reservoir of past decisions, as in neural fictitious self-play
(Heinrich and Silver 2016). Its targets are whole distributions, and later ones count more.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core.experience import Column, count_bytes
from ...core.spec import MASK, EnvSpec
from ..networks.heads import LastLayer
from ..networks.network import Network
from ..spec import NetworkSpec
from ..tensors import Tensors

AVERAGE, TARGET = "average", "probabilities"
_MOST_ROWS, _MOST_BYTES = 2**18, 2**25
_RECENCY = 3  # a decision's weight grows with the steps before it, to this power less 1


class AveragedNetwork(Network):
    """A network whose outputs also have the average policy's logits.

    Those come from a network with the `whole` spec, which shares nothing with the rest.
    """

    shows_average = True  # which the learner has no use for

    def __init__(
        self, spec: NetworkSpec, *arguments: Any, whole: NetworkSpec, **named: Any
    ) -> None:
        super().__init__(spec, *arguments, **named)
        self.average = Network(whole, lambda n: LastLayer(n, spec.env.action_space.flags))

    def forward(self, rows: Tensors, state: Tensor | None = None) -> tuple[Tensors, Tensor | None]:
        outputs, state = super().forward(rows, state)
        return outputs | ({AVERAGE: self.average_logits(rows)} if self.shows_average else {}), state

    def average_logits(self, rows: Tensors) -> Tensor:
        return self.average(rows)[0]["output"]


class Reservoir(nn.Module):
    """A sample of a run's observations, each with the probabilities that its policy had there.

    It draws by the count of decisions alone, so several learners keep the same.
    """

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        columns = {one.name: Column(one.seen_shape, one.dtype) for one in spec.leaves}
        columns |= {MASK: Column((spec.actions,), "bool")} if spec.mask_source else {}
        columns[TARGET] = Column((spec.action_space.flags,), "float32")
        self._names, self._size = (
            list(columns),
            max(1, min(_MOST_ROWS, _MOST_BYTES // count_bytes(columns))),
        )
        for index, (shape, dtype) in enumerate(columns.values()):
            self.register_buffer(
                str(index), torch.zeros(self._size, *shape, dtype=getattr(torch, dtype))
            )
        self.seen = 0
        self._generator = torch.Generator()

    def add(self, decisions: Tensors, valid: Tensor) -> None:
        """Takes its share of `[time, batch, player, ...]` decisions."""
        self._generator.manual_seed(self.seen)
        rows = valid.flatten().nonzero()[:, 0]
        places = torch.arange(self.seen, self.seen + len(rows))
        self.seen += len(rows)
        drawn = torch.rand(len(rows), generator=self._generator, dtype=torch.float64)
        places = places.where(places < self._size, (drawn * places / _RECENCY).long())
        # Each place once, since it is open which of several writes to it would stand.
        distinct, first = np.unique(places.numpy(), return_index=True)
        kept = torch.from_numpy(first[distinct < self._size])
        rows, places = rows[kept.to(rows.device)], places[kept].to(rows.device)
        for name, column in zip(self._names, self.buffers(), strict=True):
            column[places] = decisions[name].flatten(0, 2)[rows]

    def sample(self, shape: torch.Size) -> Tensors:
        """`[*shape, ...]` decisions."""
        places = torch.randint(
            min(self.seen, self._size), [math.prod(shape)], generator=self._generator
        )
        return {
            name: column.index_select(0, places.to(column.device)).unflatten(0, shape)
            for name, column in zip(self._names, self.buffers(), strict=True)
        }
