"""An observation that is one of a few categories, each of which need be encoded only once."""

import torch
from torch import Tensor

from ...core.spec import Leaf
from ..tensors import Tensors
from .spec import NetworkSpec

_ROWS_PER_CATEGORY = 16


class Categories:
    """The values of an observation that is one `Discrete`."""

    def __init__(self, leaf: Leaf) -> None:
        self._name, self._start, self.count = leaf.name, leaf.starts[0], leaf.sizes[0]

    @classmethod
    def of(cls, spec: NetworkSpec) -> "Categories | None":
        """None for another observation, or a network with no dense layer to spare."""
        leaf, *others = spec.env.leaves
        single = leaf.sizes and not (others or leaf.seen_shape or spec.custom_encoder)
        return cls(leaf) if single and spec.hidden else None

    def are_few(self, rows: Tensors) -> bool:
        if torch.compiler.is_exporting():  # whose batch has no size yet
            return False
        return _ROWS_PER_CATEGORY * self.count <= rows[self._name].numel()

    def every(self, rows: Tensors) -> Tensor:
        """One observation of each, on the device of these rows."""
        return torch.arange(self._start, self._start + self.count, device=rows[self._name].device)

    def indices(self, rows: Tensors) -> Tensor:
        return rows[self._name].long() - self._start

    def one_hot(self, rows: Tensors) -> Tensor:
        return (rows[self._name][..., None] == self.every(rows)).float()
