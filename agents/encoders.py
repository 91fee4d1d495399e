"""From one leaf of an observation, in its own dtype, to float features."""

import math

import torch
from torch import Tensor, nn

from ..core.spec import Leaf
from .blueprint import EncoderPlan, convolved_side

_EMBEDDING_SIZE = 32


class Encoder(nn.Module):
    """`[n, *leaf.shape]` to `[n, features]`."""

    features: int


class Flat(Encoder):
    def __init__(self, leaf: Leaf, plan: EncoderPlan) -> None:
        super().__init__()
        self.features = math.prod(leaf.shape)
        self._scale = plan.scale

    def forward(self, values: Tensor) -> Tensor:
        values = values.reshape(-1, self.features).float()
        return values if self._scale == 1 else values * self._scale


class Categorical(Encoder):
    shift: Tensor

    def __init__(self, leaf: Leaf, plan: EncoderPlan) -> None:
        super().__init__()
        sizes = torch.tensor(leaf.sizes)
        # Moves each element's values to a range of categories of its own.
        shift = sizes.cumsum(0) - sizes - torch.tensor(leaf.starts)
        self.register_buffer("shift", shift, persistent=False)
        self.features = sum(leaf.sizes)
        self.embedding = None
        if plan.kind == "embedding":
            self.embedding = nn.Embedding(self.features, _EMBEDDING_SIZE)
            self.features = _EMBEDDING_SIZE * len(leaf.sizes)

    def forward(self, values: Tensor) -> Tensor:
        categories = values.reshape(len(values), -1).long() + self.shift
        if self.embedding is not None:
            return self.embedding(categories).flatten(1)
        return torch.zeros(len(values), self.features, device=values.device).scatter_(
            1, categories, 1
        )


class Image(Encoder):
    def __init__(self, leaf: Leaf, plan: EncoderPlan) -> None:
        super().__init__()
        self._axes = (plan.height_axis + 1, plan.height_axis + 2)
        self._scale = plan.scale
        height, width = leaf.shape[plan.height_axis : plan.height_axis + 2]
        channels = math.prod(leaf.shape) // (height * width)
        self._shape = (-1, channels, height, width)
        self.layers = nn.Sequential()
        for out, kernel, stride in plan.convolutions:
            self.layers.extend([nn.Conv2d(channels, out, kernel, stride), nn.ReLU(inplace=True)])
            channels = out
        sides = [convolved_side(side, plan.convolutions) for side in (height, width)]
        self.features = channels * math.prod(sides)

    def forward(self, values: Tensor) -> Tensor:
        images = values.movedim(self._axes, (-2, -1)).reshape(self._shape).float()
        return self.layers(images if self._scale == 1 else images * self._scale).flatten(1)


def build_encoder(leaf: Leaf, plan: EncoderPlan) -> Encoder:
    kinds = {"flat": Flat, "one_hot": Categorical, "embedding": Categorical, "image": Image}
    return kinds[plan.kind](leaf, plan)
