"""Networks for sets: one for all items alike (Zaheer et al. 2017), and scores to pick by."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.errors import ConfigError
from ...core.leaves import MASK, ItemSet
from ..spec import NetworkSpec
from ..tensors import Tensors
from .encoders import Encoder, as_bytes, build_encoder, encode_leaves
from .heads import LastLayer
from .scales import Gather


class _EverySlot:
    """Lays `[n, slot]` values out as one row for each slot, so that no shape depends on them."""

    def __init__(self, present: Tensor) -> None:
        self.present = present

    def take(self, values: Tensor) -> Tensor:
        """From `[n, slot, ...]` to `[row, ...]`."""
        return values.flatten(0, 1)

    def put(self, values: Tensor) -> Tensor:
        """From `[row]` to `[n, slot]`, with 0 where there is no item."""
        return values.view_as(self.present).where(self.present, 0)

    def spread(self, values: Tensor) -> Tensor:
        """From `[n, feature]` to `[row, feature]`: each row gets its set's."""
        return self.take(values[:, None].expand(-1, self.present.shape[1], -1))

    def pool(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each set's sum and maximum of values that are not negative. An empty set has 0."""
        values = rows.view(*self.present.shape, rows.shape[-1]).where(self.present[..., None], 0)
        return values.sum(1), values.amax(1)


class _EveryItem(_EverySlot):
    """The same with one row for each item, so that padding costs nothing."""

    def __init__(self, present: Tensor, places: Tensor) -> None:
        self.present, self._places, self._sets = present, places, places // present.shape[1]

    def take(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, self._places)

    def put(self, values: Tensor) -> Tensor:
        empty = values.new_zeros(self.present.numel())
        return empty.scatter_(0, self._places, values).view_as(self.present)

    def spread(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._sets)

    def pool(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return _Pool.apply(rows, self._sets, len(self.present))  # pyright: ignore


class _Pool(torch.autograd.Function):
    """Sums and maxima by set. The gradient of torch's own maximum takes several times as long."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sets: Tensor, count: int) -> tuple[Tensor, Tensor]:
        total, largest = rows.new_zeros(count, rows.shape[1]), rows.new_zeros(count, rows.shape[1])
        largest.scatter_reduce_(0, sets[:, None].expand_as(rows), rows, "amax")
        ctx.save_for_backward(rows, sets, largest)
        return total.index_add_(0, sets, rows), largest

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None, None]:
        (rows, sets, largest), (of_total, of_largest) = ctx.saved_tensors, slopes
        hits = largest.index_select(0, sets).eq_(rows)
        share = of_largest / torch.zeros_like(largest).index_add_(0, sets, hits).clamp_(min=1)
        return (
            of_total.index_select(0, sets).addcmul_(hits, share.index_select(0, sets)),
            None,
            None,
        )


def _lay_out(present: Tensor) -> _EverySlot:
    """A GPU would have to wait for the number of items, and ONNX gains from plain shapes."""
    if present.is_cpu and not torch.compiler.is_exporting():
        places = present.flatten().nonzero()[:, 0]
        if len(places):
            return _EveryItem(present, places)
    return _EverySlot(present)


class Items(NamedTuple):
    """The encoded items from which the action picks. A head hands them to its `ItemScores`."""

    features: Tensor  # [row, feature]
    layout: _EverySlot
    mask: Tensor
    """`[..., action]` flags of the legal actions."""


def _linear(features: int, width: int) -> nn.Linear:
    layer = nn.Linear(features, width)
    nn.init.kaiming_normal_(layer.weight)  # with no layer norm, each would shrink its inputs
    nn.init.zeros_(layer.bias)
    return layer


class SetEncoder(nn.Module):
    """Encodes each item, and sums the set up: the mean and the maximum over its items, and the
    logarithm of their number.

    An item's first layer also reads the `context` of the other fields, and each later one the
    summary of the layer before. So items are compared, at a cost that is linear in their number.
    """

    def __init__(self, spec: NetworkSpec, items: ItemSet, context: int) -> None:
        super().__init__()
        env, self._items = spec.env, items
        self._leaves, self._further = env.leaves_of(items), env.further_actions + 1
        plans = dict(zip(env.leaves, spec.encoders, strict=True))
        encoders = [build_encoder(leaf.item, plans[leaf], env) for leaf in self._leaves]
        self.encoders = nn.ModuleList(encoders)
        widths = sum(one.features for one in encoders) + items.pick, *spec.item_hidden
        self.layers = nn.ModuleList(_linear(*pair) for pair in itertools.pairwise(widths))
        self.context = nn.Linear(context, widths[1], bias=False) if context else None
        pairs = itertools.pairwise(spec.item_hidden)
        self.summaries = nn.ModuleList(nn.Linear(2 * a + 1, b, bias=False) for a, b in pairs)
        self.features = 2 * widths[-1] + 1

    def forward(self, rows: Tensors, context: Tensor | None) -> tuple[Tensor, Items | None]:
        """`[n, features]` for `[...]` rows, and the items if the action picks one."""
        last = rows[self._items.column].dim() - 2
        present = rows[self._items.column].flatten(0, last)
        layout = _lay_out(present)
        values = [layout.take(rows[leaf.name].flatten(0, last)) for leaf in self._leaves]
        parts = list(encode_leaves(self.encoders, values))
        if self._items.pick:
            legal = layout.take(rows[MASK].flatten(0, last)[:, self._further :])
            parts.append(as_bytes(legal)[:, None].float() - 1)
        first, *others = self.layers
        hidden = first(torch.cat(parts, 1))
        if self.context:
            hidden = hidden.add_(layout.spread(self.context(context)))
        count, hidden = present.sum(1, keepdim=True).float(), hidden.relu_()
        share, size = count.clamp(min=1).reciprocal(), count.log1p()

        def summarize(hidden: Tensor) -> Tensor:
            total, largest = layout.pool(hidden)
            return torch.cat([total * share, largest, size], 1)

        for layer, summary in zip(others, self.summaries, strict=True):
            hidden = layer(hidden).add_(layout.spread(summary(summarize(hidden)))).relu_()
        return summarize(hidden), Items(hidden, layout, rows[MASK]) if self._items.pick else None

    def samples(self, observations: Tensors, gather: Gather) -> Iterator[tuple[Encoder, Tensor]]:
        """Each encoder with the items of `[n, ...]` observations, unless some learner has none."""
        present = observations[self._items.column]
        if gather(present.any().float()).amin():
            for leaf, encoder in zip(self._leaves, self.encoders, strict=True):
                assert isinstance(encoder, Encoder)
                yield encoder, observations[leaf.name][present]


class ItemScores(nn.Module):
    """A last layer for an action that picks an item. It scores each from itself and the features.

    Its `[..., action]` output lines up with the mask. A head that has one among its modules is
    called as `head(features, items)`.
    """

    def __init__(self, features: int, spec: NetworkSpec) -> None:
        super().__init__()
        if not spec.env.picked:
            raise ConfigError("ItemScores needs a set that is picked from (env.sets)")
        width = spec.item_hidden[-1]
        self.item, self.hidden = _linear(width, width), _linear(width, width)
        self.gain, self.shift = (nn.Linear(features, width, bias=False) for _ in "gs")
        self.score = LastLayer(width, 1)
        self.further = LastLayer(features, spec.env.further_actions + 1)

    def forward(self, features: Tensor, items: Items) -> Tensor:
        flat, layout = features.flatten(0, -2), items.layout
        # What matters in an item depends on the rest, so that scales it too (Perez et al. 2018).
        gain, shift = layout.spread(1 + self.gain(flat)), layout.spread(self.shift(flat))
        hidden = self.hidden(shift.addcmul(gain, self.item(items.features.float())).relu_()).relu_()
        scores = torch.cat([self.further(flat), layout.put(self.score(hidden)[:, 0])], 1)
        return scores.view_as(items.mask)

    def rescale(self, factor: Tensor) -> None:
        self.score.rescale(factor)
        self.further.rescale(factor)


class PickingHead(nn.Module):
    """A dueling head for picks. The advantages' mean is that of the legal actions."""

    def __init__(self, features: int, spec: NetworkSpec) -> None:
        super().__init__()
        self.value, self.advantages = LastLayer(features, 1), ItemScores(features, spec)

    def forward(self, features: Tensor, items: Items) -> Tensor:
        advantages, legal = self.advantages(features, items), as_bytes(items.mask).float()
        mean = (advantages * legal).sum(-1, keepdim=True) / legal.sum(-1, keepdim=True).clamp(min=1)
        return advantages + (self.value(features) - mean)

    def rescale(self, factor: Tensor) -> None:
        self.value.rescale(factor)
        self.advantages.rescale(factor)


def scores_items(module: nn.Module) -> bool:
    return any(isinstance(one, ItemScores) for one in module.modules())
