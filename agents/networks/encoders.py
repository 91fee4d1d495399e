"""From one leaf of an observation, in its own dtype, to float features."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...core.spec import Leaf
from .spec import EMBEDDING_SIZE, EncoderPlan, convolved_side, image_shape
from .standardizer import Gather, Standardizer, alone

SLICE_VALUES = 2**21  # of the images that a CPU convolves at once, so that they stay in its cache
LAYOUTS = "sliced", "whole", "planar"


class Encoder(nn.Module):
    """Maps one leaf's `[n, *leaf.seen_shape]` values to `[n, features]` floats."""

    features: int

    def observe(self, values: Tensor, gather: Gather = alone) -> None:
        """Adds `[n, *seen_shape]` values to any statistics that it keeps."""

    def arrange(self, values: Tensor) -> Tensor:
        """The same `[..., *seen_shape]` values, laid out as `forward` wants them."""
        return values


class Flat(Encoder):
    """The leaf's numbers in a row, standardised or scaled."""

    def __init__(self, leaf: Leaf, plan: EncoderPlan) -> None:
        super().__init__()
        self.features = self._count(leaf, plan)
        self.standardizer = _standardizer(self.features, leaf, plan)
        self._scale = plan.scale

    def observe(self, values: Tensor, gather: Gather = alone) -> None:
        if self.standardizer:
            self.standardizer.observe(self._flatten(values), gather)

    def forward(self, values: Tensor) -> Tensor:
        values = as_bytes(self._flatten(values))
        if self.standardizer:
            return self.standardizer(values)
        return values.float() if self._scale == 1 else values.float() * self._scale

    def _count(self, leaf: Leaf, plan: EncoderPlan) -> int:
        return math.prod(leaf.seen_shape)

    def _flatten(self, values: Tensor) -> Tensor:
        return values if values.shape[1:] == (self.features,) else values.reshape(-1, self.features)


def _standardizer(features: int, leaf: Leaf, plan: EncoderPlan) -> Standardizer | None:
    return Standardizer(features, leaf.dtype, plan.soft_clip) if plan.normalize else None


def as_bytes(values: Tensor) -> Tensor:
    """Booleans as bytes, which become floats several times faster."""
    if values.dtype != torch.bool:
        return values
    return values.byte() if torch.compiler.is_exporting() else values.view(torch.uint8)


class Categorical(Encoder):
    """Categories as one-hot vectors, or as embeddings where there are many."""

    shift: Tensor
    ends: Tensor

    def __init__(self, leaf: Leaf, plan: EncoderPlan) -> None:
        super().__init__()
        sizes, self._stacked = torch.tensor(leaf.sizes * leaf.stack), leaf.stack > 1
        # Moves each element's values to a range of categories of its own.
        ends = torch.stack([sizes.cumsum(0) - sizes, sizes.cumsum(0) - 1])
        self.register_buffer("shift", ends[0] - torch.tensor(leaf.starts * leaf.stack), False)
        self.register_buffer("ends", ends, persistent=False)
        self.features = sum(leaf.sizes) * leaf.stack
        self.embedding = None
        if plan.kind == "embedding":
            self.embedding = nn.Embedding(self.features, EMBEDDING_SIZE)
            self.features = EMBEDDING_SIZE * len(sizes)

    def forward(self, values: Tensor) -> Tensor:
        categories = values.reshape(values.shape[0], -1).long() + self.shift
        if self._stacked:  # the zeros from before an episode's start may be no category
            categories = categories.maximum(self.ends[0]).minimum(self.ends[1])
        if self.embedding is not None:
            return self.embedding(categories).flatten(1)
        return torch.zeros(values.shape[0], self.features, device=values.device).scatter_(
            1, categories, 1
        )


class Image(Encoder):
    """Convolutions over an image.

    `layout` is how: with the channels innermost, on slices of the batch or on the whole of it, or
    else `planar`, with each channel apart.
    """

    background: Tensor | None

    def __init__(self, leaf: Leaf, plan: EncoderPlan) -> None:
        super().__init__()
        axis = plan.height_axis - len(leaf.shape)
        self._axes, self._seen = (axis, axis + 1), len(leaf.seen_shape)
        self._scale, self.layout = plan.scale, LAYOUTS[0]
        height, width, channels = self._shape = image_shape(leaf, plan.height_axis)
        self.standardizer = _standardizer(channels, leaf, plan)
        # Only bytes are sure to be near the scale that the first layer's weights could take over.
        self._scales_first = plan.soft_clip and leaf.numpy_dtype.itemsize > 1
        background = torch.zeros(self._shape) if plan.subtract_background else None
        self.register_buffer("background", background)
        self.layers = nn.Sequential()
        for out, kernel, stride in plan.convolutions:
            self.layers.extend([nn.Conv2d(channels, out, kernel, stride), nn.ReLU(inplace=True)])
            channels = out
        self._convolutions: list[Any] = list(self.layers)[::2]
        if plan.subtract_background:  # so that the empty screen gives no features at first
            for layer in self._convolutions:
                nn.init.zeros_(layer.bias)
        sides = [convolved_side(side, plan.convolutions) for side in (height, width)]
        self.features = channels * math.prod(sides)

    def arrange(self, values: Tensor) -> Tensor:
        first = values.dim() - self._seen
        pixels = values.movedim(self._axes, (first, first + 1))
        if pixels.dim() > first + 2 and pixels.stride(-1) != 1:
            # Several times faster than `contiguous`, which goes byte by byte.
            pixels = torch.stack(pixels.unbind(-1), -1)
        return pixels.contiguous().movedim((first, first + 1), self._axes)

    def observe(self, values: Tensor, gather: Gather = alone) -> None:
        if self.standardizer:
            self.standardizer.observe(self._pixels(values), gather)

    def median(self, values: Tensor) -> Tensor:
        return self._pixels(values).float().median(0).values

    def forward(self, values: Tensor) -> Tensor:
        pixels = as_bytes(self._pixels(values))
        device = pixels.device.type
        mixed = device != "meta" and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if mixed else torch.float32
        layers = self._convolutions
        if self._scales_first and (standardizer := self.standardizer):
            centre = standardizer.shift if self.background is None else self.background
            pixels = standardizer.scale(pixels.to(standardizer.shift.dtype) - centre)
            weight, bias, background = layers[0].weight, layers[0].bias, None
        else:
            weight, bias, background = self._first_layer(pixels.is_floating_point())
        weights = [weight, *(layer.weight for layer in layers[1:])]
        order = torch.contiguous_format if self.layout == "planar" else torch.channels_last
        weights = [weight.to(dtype, memory_format=order) for weight in weights]
        biases = [one.to(dtype) for one in (bias, *(layer.bias for layer in layers[1:]))]
        background = None if background is None else background.to(dtype)

        def convolve(pixels: Tensor) -> Tensor:
            images = pixels.to(dtype, copy=background is not None)
            images = (images if background is None else images.sub_(background)).movedim(-1, 1)
            images = images.contiguous() if self.layout == "planar" else images
            for layer, weight, bias in zip(layers, weights, biases, strict=True):
                images = functional.conv2d(images, weight, bias, layer.stride).relu_()
            return images.flatten(1)

        size = self._slice_length()
        whole = device != "cpu" or self.layout == "whole" or torch.compiler.is_exporting()
        if whole or len(pixels) <= size:
            return convolve(pixels)
        return torch.cat([convolve(part) for part in pixels.split(size)])

    def _slice_length(self) -> int:
        return max(1, SLICE_VALUES // math.prod(self._shape))

    def _first_layer(self, floats: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """The first layer's weight and bias, and what to subtract from the pixels. Scaling the
        weights spares a pass over the images, and subtracting whole numbers keeps them exact."""
        layer, standardizer = self._convolutions[0], self.standardizer
        if standardizer is None:
            return layer.weight * self._scale, layer.bias, self.background
        weight, shift = layer.weight * standardizer.gain[:, None, None], standardizer.shift.float()
        if self.background is not None:
            return weight, layer.bias, self.background
        whole = shift if floats else shift.round()
        return weight, layer.bias - (weight * (shift - whole)[:, None, None]).sum((1, 2, 3)), whole

    def _pixels(self, values: Tensor) -> Tensor:
        return self.arrange(values).movedim(self._axes, (1, 2)).reshape(-1, *self._shape)
