"""The average of all policies of a run, which approaches an equilibrium while they circle it.

A network of its own learns it from a reservoir of past decisions, as in neural fictitious self-play
(Heinrich and Silver 2016). Its targets are whole distributions, and later ones count more.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core.experience import Column, ragged_columns, seen_columns
from ...core.leaves import MASK
from ...core.spec import EnvSpec
from ..networks.heads import LastLayer
from ..networks.network import Network
from ..networks.sets import ItemScores
from ..spec import NetworkSpec
from ..tensors import Tensors, indexable, to_tensor

AVERAGE, TARGET = "average", "probabilities"
_MOST_ROWS, _MOST_BYTES = 2**18, 2**25
_RECENCY = 3  # a decision's weight grows with the steps before it, to this power less 1
_INHERITED = 2**16  # places, which an average fills that came without its reservoir


class AveragedNetwork(Network):
    """A network whose outputs also have the average policy's logits.

    Those come from a network with the `whole` spec, which shares nothing with the rest.
    """

    shows_average = True  # which the learner has no use for

    def __init__(
        self, spec: NetworkSpec, *arguments: Any, whole: NetworkSpec, **named: Any
    ) -> None:
        super().__init__(spec, *arguments, **named)
        flags, picks = spec.env.action_space.flags, spec.env.picked
        self.average = Network(
            whole, lambda n: ItemScores(n, whole) if picks else LastLayer(n, flags)
        )

    def forward(self, rows: Tensors, state: Tensor | None = None) -> tuple[Tensors, Tensor | None]:
        outputs, state = super().forward(rows, state)
        return outputs | ({AVERAGE: self.average_logits(rows)} if self.shows_average else {}), state

    def average_logits(self, rows: Tensors) -> Tensor:
        return self.average(rows)[0]["output"]


class Reservoir(nn.Module):
    """A sample of a run's observations, each with the probabilities that its policy had there.

    It draws by the count of decisions alone, so several learners keep the same. With sets, it is as
    wide as the most items so far, and holds the fewer rows the wider it gets.
    """

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        columns = {one.name: Column(one.seen_shape, one.dtype) for one in spec.plain_leaves}
        columns |= {MASK: Column((spec.actions,), "bool")} if spec.mask_source else {}
        columns[TARGET] = Column((spec.action_space.flags,), "float32")
        seen = seen_columns(spec)
        for name in ragged_columns(spec):
            columns[name] = Column((1, *seen[name].shape[2:]), seen[name].dtype)
        columns |= {TARGET: Column((1,), "float32")} if spec.picked else {}
        self._names, self.size = list(columns), 0
        for index, (shape, dtype) in enumerate(columns.values()):
            self.register_buffer(str(index), torch.zeros(0, *shape, dtype=getattr(torch, dtype)))
        self._make_room(shape for shape, _ in columns.values())
        self.seen = 0
        self._generator = torch.Generator()

    @property
    def _held(self) -> int:
        return min(-(-self.seen // _RECENCY), self.size)

    def add(self, decisions: Tensors, valid: np.ndarray) -> None:
        """Takes its share of `[time, batch, player, ...]` decisions."""
        self._make_room(decisions[name].shape[3:] for name in self._names)
        self._generator.manual_seed(self.seen)  # so that a checkpoint needs only the count
        rows = np.flatnonzero(valid)
        counts = np.arange(self.seen, self.seen + len(rows))
        self.seen += len(rows)
        drawn = torch.rand(len(rows), generator=self._generator, dtype=torch.float64).numpy()
        # While there is room, one in every few takes a new place. The others replace earlier ones.
        grows = (counts % _RECENCY == 0) & (counts < _RECENCY * self.size)
        places = (np.where(grows, counts, drawn * counts) // _RECENCY).astype(np.int64)
        # Each place once, since it is open which of several writes to it would stand.
        places, first = np.unique(places, return_index=True)
        kept = places < self.size
        self._write(decisions, rows[first[kept]], places[kept])

    def inherit(self, decisions: Tensors, valid: np.ndarray) -> None:
        """Starts with many copies of an earlier average's decisions, which then fade as any do."""
        self._make_room(decisions[name].shape[3:] for name in self._names)
        held = min(_INHERITED, self.size)
        self.seen = _RECENCY * held
        self._write(decisions, np.resize(np.flatnonzero(valid), held), np.arange(held))

    def sample(self, shape: torch.Size) -> Tensors:
        """`[*shape, ...]` decisions."""
        places = torch.randint(self._held, [math.prod(shape)], generator=self._generator)
        drawn = {}
        for name, column in zip(self._names, self.buffers(), strict=True):
            rows = _signed(column).index_select(0, places.to(column.device))
            drawn[name] = rows.view(column.dtype).unflatten(0, shape)
        return drawn

    def _make_room(self, shapes: Iterable[Sequence[int]]) -> None:
        """Makes each column's rows at least this large, and keeps as many as then fit."""
        columns = list(self.buffers())
        pairs = zip(columns, shapes, strict=True)
        pairs = [(one, tuple(map(max, one.shape[1:], shape))) for one, shape in pairs]
        row_bytes = sum(one.element_size() * math.prod(shape) for one, shape in pairs)
        self.size = max(1, min(_MOST_ROWS, _MOST_BYTES // row_bytes))
        for index, (column, shape) in enumerate(pairs):
            if column.shape != (self.size, *shape):
                self.register_buffer(str(index), _padded(column[: self.size], (self.size, *shape)))

    def _write(self, decisions: Tensors, rows: np.ndarray, places: np.ndarray) -> None:
        sources, targets = to_tensor(np.stack([rows, places]), decisions[TARGET].device)
        for name, column in zip(self._names, self.buffers(), strict=True):
            values = _signed(decisions[name].flatten(0, 2)[sources])
            _signed(column)[targets] = _padded(values, (len(rows), *column.shape[1:]))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The count, and only the rows that are in use."""
        destination[prefix + "seen"] = torch.tensor(self.seen)
        for name, column in self.named_buffers():
            destination[prefix + name] = column[: self._held]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        self.seen = int(state_dict[prefix + "seen"])
        stored = [state_dict[prefix + name] for name, _ in self.named_buffers()]
        self._make_room(one.shape[1:] for one in stored)
        for column, rows in zip(self.buffers(), stored, strict=True):
            column[: self._held] = _padded(rows[: self.size], column[: self._held].shape)


def _padded(values: Tensor, shape: Sequence[int]) -> Tensor:
    if values.shape == shape:
        return values
    padded = values.new_zeros(shape)
    padded[tuple(map(slice, values.shape))] = values
    return padded


def _signed(values: Tensor) -> Tensor:
    return values.view(indexable(values.dtype))
