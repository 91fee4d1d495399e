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
from ..tensors import Tensors, indexable, to_tensor

AVERAGE, TARGET = "average", "probabilities"
_MOST_ROWS, _MOST_BYTES = 2**18, 2**25
_RECENCY = 3  # a decision's weight grows with the steps before it, to this power less 1
_INHERITED = 2**16  # decisions, for which an average counts that came without its reservoir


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
        self._names = list(columns)
        self.size = max(1, min(_MOST_ROWS, _MOST_BYTES // count_bytes(columns)))
        for index, (shape, dtype) in enumerate(columns.values()):
            column = torch.zeros(self.size, *shape, dtype=getattr(torch, dtype))
            self.register_buffer(str(index), column)
        self.seen = 0
        self._generator = torch.Generator()

    def add(self, decisions: Tensors, valid: np.ndarray) -> None:
        """Takes its share of `[time, batch, player, ...]` decisions."""
        self._generator.manual_seed(self.seen)  # so that a checkpoint needs only the count
        rows = np.flatnonzero(valid)
        places = np.arange(self.seen, self.seen + len(rows))
        self.seen += len(rows)
        drawn = torch.rand(len(rows), generator=self._generator, dtype=torch.float64).numpy()
        places = np.where(places < self.size, places, (drawn * places / _RECENCY).astype(np.int64))
        # Each place once, since it is open which of several writes to it would stand.
        places, first = np.unique(places, return_index=True)
        kept = places < self.size
        self._write(decisions, rows[first[kept]], places[kept])

    def inherit(self, decisions: Tensors, valid: np.ndarray) -> None:
        """Starts with many copies of an earlier average's decisions, which then fade as any do."""
        self.seen = min(_INHERITED, self.size)
        self._write(decisions, np.resize(np.flatnonzero(valid), self.seen), np.arange(self.seen))

    def sample(self, shape: torch.Size) -> Tensors:
        """`[*shape, ...]` decisions."""
        held = min(self.seen, self.size)
        places = torch.randint(held, [math.prod(shape)], generator=self._generator)
        drawn = {}
        for name, column in zip(self._names, self.buffers(), strict=True):
            rows = _signed(column).index_select(0, places.to(column.device))
            drawn[name] = rows.view(column.dtype).unflatten(0, shape)
        return drawn

    def _write(self, decisions: Tensors, rows: np.ndarray, places: np.ndarray) -> None:
        sources, targets = to_tensor(np.stack([rows, places]), decisions[TARGET].device)
        for name, column in zip(self._names, self.buffers(), strict=True):
            _signed(column)[targets] = _signed(decisions[name].flatten(0, 2)[sources])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The count, and only the rows that are in use."""
        destination[prefix + "seen"] = torch.tensor(self.seen)
        for name, column in self.named_buffers():
            destination[prefix + name] = column[: self.seen]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        self.seen = int(state_dict[prefix + "seen"])
        for name, column in self.named_buffers():
            column[: self.seen] = state_dict[prefix + name]


def _signed(values: Tensor) -> Tensor:
    return values.view(indexable(values.dtype))
