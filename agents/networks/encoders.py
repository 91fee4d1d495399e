"""Encoders: from an observation's leaves, in their own dtypes, or an action, to float features."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...configs.import_paths import ImportPath
from ...core.action_space import ActionSpace
from ...core.errors import ConfigError
from ...core.leaves import Leaf
from ...core.spec import EnvSpec
from ...core.trees import Tree, nest
from ...games import card_beliefs
from ..actions import concatenate, join_action
from ..batch import ALONE
from ..shapes import blaming, check_shape
from ..spec import EMBEDDING_SIZE, EncoderPlan, convolve_side, image_shape
from .patches import SIDES, convolve_patches
from .scales import Gather, Standardizer

SLICE_VALUES = 2**21  # of the images that a CPU convolves at once, so that they stay in its cache
SKIPPING_VALUES = 2**18  # of the fewest images for which it pays to look for changed patches
_BACKGROUND_IMAGES = 256  # at most, since a median needs them all as floats
_CALENDAR_SECONDS = 60, 3600, 86_400, 7 * 86_400, 365.2425 * 86_400
_KEY = "agent.network.encoder"


def dense_layer(features: int, width: int, layer_norm: bool = True) -> nn.Sequential:
    layer = nn.Linear(features, width)
    nn.init.zeros_(layer.bias)  # random biases drown small observations
    return nn.Sequential(layer, *[nn.LayerNorm(width)] * layer_norm, nn.ReLU(inplace=True))


class Encoder(nn.Module):
    """Maps one leaf's `[n, *leaf.seen_shape]` values to `[n, features]` floats."""

    features: int

    def survey(self, values: Tensor, gather: Gather) -> None:
        """Sets what it takes once, from the run's first `[n, *seen_shape]` values."""

    def observe(self, values: Tensor, gather: Gather = ALONE.gather) -> None:
        """Adds `[n, *seen_shape]` values to any statistics that it keeps."""

    def arrange(self, values: Tensor) -> Tensor:
        """The same `[..., *seen_shape]` values, laid out as `forward` wants them."""
        return values


class Flat(Encoder):
    """The leaf's numbers in a row, standardised or scaled."""

    def __init__(self, leaf: Leaf, plan: EncoderPlan, features: int | None = None) -> None:
        super().__init__()
        self.features = self._values = features or math.prod(leaf.seen_shape)
        self.standardizer = _standardizer(self.features, leaf, plan)
        self._scale = plan.scale

    def observe(self, values: Tensor, gather: Gather = ALONE.gather) -> None:
        if self.standardizer:
            self.standardizer.observe(self._flatten(values), gather)

    def forward(self, values: Tensor) -> Tensor:
        values = as_bytes(self._flatten(values))
        if self.standardizer:
            return self.standardizer(values)
        return values.float() if self._scale == 1 else values.float() * self._scale

    def _flatten(self, values: Tensor) -> Tensor:
        return values if values.shape[1:] == (self._values,) else values.reshape(-1, self._values)


class Calendar(Flat):
    """A leaf with a timestamp, which becomes its phases in a minute, hour, day, week and year."""

    periods: Tensor
    others: Tensor

    def __init__(self, leaf: Leaf, plan: EncoderPlan) -> None:
        super().__init__(leaf, plan)
        assert leaf.timestamp
        self._index, self._frame = leaf.timestamp.index, math.prod(leaf.shape)
        periods = torch.tensor(_CALENDAR_SECONDS, dtype=torch.float64) * leaf.timestamp.per_second
        others = torch.arange(self._values) % self._frame != self._index
        self.register_buffer("periods", periods, persistent=False)
        self.register_buffer("others", others.float(), persistent=False)
        self.features += 2 * len(periods)

    def forward(self, values: Tensor) -> Tensor:
        newest = self._flatten(values)[:, self._index - self._frame, None]
        turns = newest.to(self.periods.dtype) / self.periods
        angles = (turns - turns.floor()).float() * math.tau
        if self._frame == 1:  # nothing but timestamps
            others = self.others.expand(values.shape[0], -1)
        else:
            others = super().forward(values) * self.others
        return torch.cat([others, angles.sin(), angles.cos()], 1)


def encode_leaves(encoders: Iterable[nn.Module], leaves: list[Tensor]) -> Iterator[Tensor]:
    """The leaves' features in parts. Flat neighbours of one dtype are standardised in one go."""

    def kind(pair: tuple[Any, Tensor]) -> object:
        return type(pair[0]) is Flat and pair[0].standardizer and pair[1].dtype

    for joins, pairs in itertools.groupby(zip(encoders, leaves, strict=True), kind):
        run: list[tuple[Any, Tensor]] = list(pairs)
        if joins and len(run) > 1:
            values = torch.cat([encoder._flatten(one) for encoder, one in run], 1)
            yield Standardizer.join([one.standardizer for one, _ in run], as_bytes(values))
        else:
            yield from (encoder(one) for encoder, one in run)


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

    def __init__(self, leaf: Leaf, plan: EncoderPlan, padded: bool = False) -> None:
        super().__init__()
        sizes, self._padded = torch.tensor(leaf.sizes * leaf.stack), padded or leaf.stack > 1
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
        if self._padded:  # the zeros of absent items, or before an episode, may be no category
            categories = categories.maximum(self.ends[0]).minimum(self.ends[1])
        if self.embedding is not None:
            return self.embedding(categories).flatten(1)
        zeros = torch.zeros(values.shape[0], self.features, device=values.device)
        return zeros.scatter_(1, categories, 1)


class Image(Encoder):
    """Convolutions over an image, with its channels innermost."""

    background: Tensor | None

    def __init__(self, leaf: Leaf, plan: EncoderPlan) -> None:
        super().__init__()
        axis = plan.height_axis - len(leaf.shape)
        self._axes, self._seen = (axis, axis + 1), len(leaf.seen_shape)
        self._scale = plan.scale
        height, width, channels = self._shape = image_shape(leaf, plan.height_axis)
        self.standardizer = _standardizer(channels, leaf, plan)
        # Only bytes are sure to be near the scale that the first layer's weights could take over.
        self._scales_first = plan.soft_clip and leaf.numpy_dtype.itemsize > 1
        background = torch.zeros(self._shape) if plan.subtract_background else None
        self.register_buffer("background", background)
        self.layers = nn.Sequential()
        (height, above), (width, beside) = (convolve_side(side, plan) for side in (height, width))
        for (out, kernel, stride), y, x in zip(plan.convolutions, above, beside, strict=True):
            layer = nn.Conv2d(channels, out, kernel, stride, (y, x))
            self.layers.extend([layer, nn.ReLU(inplace=True)])
            channels = out
        self._convolutions: list[Any] = list(self.layers)[::2]
        if plan.subtract_background:  # so that the empty screen gives no features at first
            for layer in self._convolutions:
                nn.init.zeros_(layer.bias)
        self.features = channels * height * width
        _, kernel, stride = plan.convolutions[0]
        tiles = kernel == stride in SIDES and not any(side % stride for side in self._shape[:2])
        planar = math.prod(leaf.seen_shape[:axis]) == self._shape[2] > 1  # one alone gains little
        self._patched = tiles and planar and plan.subtract_background and leaf.dtype == "uint8"

    def arrange(self, values: Tensor) -> Tensor:
        return values if self._skips_background(values) else self._interleave(values)

    def _skips_background(self, values: Tensor) -> bool:
        """Whether the first layer reads the values as they lie, and only the changed patches."""
        if not self._patched or torch.compiler.is_compiling():  # or exporting
            return False
        return values.is_cpu and values.dtype == torch.uint8 and values.numel() >= SKIPPING_VALUES

    def _interleave(self, values: Tensor) -> Tensor:
        first = values.dim() - self._seen
        pixels = values.movedim(self._axes, (first, first + 1))
        if pixels.dim() > first + 2 and pixels.stride(-1) != 1:
            # Several times faster than `contiguous`, which goes byte by byte.
            pixels = torch.stack(pixels.unbind(-1), -1)
        return pixels.contiguous().movedim((first, first + 1), self._axes)

    def observe(self, values: Tensor, gather: Gather = ALONE.gather) -> None:
        if self.standardizer:
            self.standardizer.observe(self._pixels(values), gather)

    def survey(self, values: Tensor, gather: Gather) -> None:
        if self.background is not None:
            some = self._pixels(values[:: -(-len(values) // _BACKGROUND_IMAGES)])
            self.background.copy_(gather(some.float().median(0).values).median(0).values)

    def forward(self, values: Tensor) -> Tensor:
        skips = self._skips_background(values)
        pixels = values if skips else as_bytes(self._pixels(values))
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
        stages = [(layers[0], weight, bias), *((one, one.weight, one.bias) for one in layers[1:])]
        stages = [
            (layer, weight.to(dtype, memory_format=torch.channels_last), bias.to(dtype))
            for layer, weight, bias in stages[skips:]
        ]
        background = background if skips or background is None else background.to(dtype)

        def convolve(pixels: Tensor) -> Tensor:
            if skips:
                assert background is not None
                still = background.movedim(-1, 0)
                images = convolve_patches(pixels.reshape(-1, *still.shape), still, weight, bias)
                images = images.to(dtype).relu_()
            else:
                images = pixels.to(dtype, copy=background is not None)
                images = (images if background is None else images.sub_(background)).movedim(-1, 1)
            for layer, kernels, offsets in stages:
                images = functional.conv2d(
                    images, kernels, offsets, layer.stride, layer.padding
                ).relu_()
            return images.flatten(1)

        size = max(1, SLICE_VALUES // math.prod(self._shape))
        if device != "cpu" or torch.compiler.is_exporting() or len(pixels) <= size:
            return convolve(pixels)
        return torch.cat([convolve(part) for part in pixels.split(size)])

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
        return self._interleave(values).movedim(self._axes, (1, 2)).reshape(-1, *self._shape)


class Focus(Flat):
    """For a grid on which one cell is the agent: `egocentric`, or `focus_channel`.

    It gives a window around one channel's first maximum, and then the whole grid. What is learned
    about the window holds wherever the agent stands. Beyond the grid, it shows zeros.
    """

    channel: Tensor
    countdown: Tensor
    corners: Tensor
    lines: Tensor

    def __init__(self, leaf: Leaf, plan: EncoderPlan) -> None:
        height, width, channels = self._shape = image_shape(leaf, plan.height_axis)
        super().__init__(leaf, plan, ((2 * plan.focus_radius + 1) ** 2 + height * width) * channels)
        axis = plan.height_axis - len(leaf.shape)
        self._axes, self._radius = (axis, axis + 1), plan.focus_radius
        self._finds = plan.focus_channel is None
        self.register_buffer("channel", torch.tensor([plan.focus_channel or 0]), self._finds)
        # Places in a padded grid: where each cell's window starts, and each line of a window.
        line = (width + 2 * self._radius) * channels
        corners = line * torch.arange(height)[:, None] + channels * torch.arange(width)
        self.register_buffer("corners", corners.flatten().flip(0), persistent=False)
        self.register_buffer("lines", line * torch.arange(2 * self._radius + 1), persistent=False)
        self.register_buffer("countdown", torch.arange(height * width - 1.0, -1, -1), False)

    def survey(self, values: Tensor, gather: Gather) -> None:
        """Takes the first of the channels in which these grids most often have one cell alone."""
        if self._finds:
            alone = ((self._grids(values) != 0).sum((1, 2)) == 1).sum(0)
            self.channel.copy_(gather(alone.float()).sum(0).argmax())

    def _flatten(self, values: Tensor) -> Tensor:
        grids, radius = self._grids(values), self._radius
        marks = grids.flatten(1, 2).mT.index_select(1, self.channel).flatten(1).float()
        # Ten times as quick as `argmax`.
        from_last = (marks - marks.amax(1, keepdim=True)).sign_().add_(1).mul_(self.countdown)
        starts = self.corners[from_last.amax(1).long()][:, None] + self.lines
        padded = functional.pad(grids, (0, 0, *[radius] * 4)).flatten(1)
        window = _runs(padded, starts, len(self.lines) * self._shape[2])
        return torch.cat([window, grids.flatten(1)], 1)

    def _grids(self, values: Tensor) -> Tensor:
        return as_bytes(values).movedim(self._axes, (1, 2)).reshape(-1, *self._shape)


def _runs(values: Tensor, starts: Tensor, length: int) -> Tensor:
    """From `[n, value]`, the `length` values at each of `[n, run]` starts, side by side."""
    if torch.compiler.is_exporting():
        return values.gather(1, (starts[..., None] + torch.arange(length)).flatten(1))
    # Copies whole runs, where `gather` would go value by value.
    rows = torch.arange(0, values.numel(), values.shape[1], device=values.device)
    runs = values.flatten().unfold(0, length, 1)
    return runs.index_select(0, (starts + rows[:, None]).flatten()).view(len(values), -1)


def build_encoder(leaf: Leaf, plan: EncoderPlan, env: EnvSpec) -> Any:
    """An `Encoder`, or a game's own module, which has `features` and keeps no statistics."""
    if plan.kind == "beliefs":
        return card_beliefs(env)
    if plan.kind in ("one_hot", "embedding"):
        return Categorical(leaf, plan, padded=bool(env.sets))
    kinds = {"flat": Flat, "calendar": Calendar, "image": Image, "focus": Focus}
    return kinds[plan.kind](leaf, plan)


class CustomEncoder(nn.Module):
    """`agent.network.encoder`, which gets the observation's tree of `[n, ...]` tensors as it is."""

    def __init__(self, path: ImportPath, spec: EnvSpec) -> None:
        super().__init__()
        if not (leaves := spec.plain_leaves):
            raise ConfigError(f"{_KEY}: is for the fields beside sets, and here there are none")
        self._paths = [leaf.path for leaf in leaves]
        example = [torch.from_numpy(leaf.example(2)) for leaf in leaves]
        with blaming(_KEY, path), torch.no_grad():
            self.module = path.bind(_KEY)(self._tree(example))
            # This also gives lazy layers their sizes.
            features = self.module.eval()(self._tree(example))
            self.module.train()
        self.features = features.shape[-1] if isinstance(features, Tensor) and features.dim() else 0
        check_shape(f"{_KEY}: {path.id}, for 2 observations,", features, (2, self.features))

    def forward(self, leaves: list[Tensor]) -> Tensor:
        return self.module(self._tree(leaves))

    def _tree(self, leaves: list[Tensor]) -> Tree:
        return nest(dict(zip(self._paths, leaves, strict=True)))


class ActionEncoder(nn.Module):
    """An action as one-hot categories, and then continuous values. No action at all is zeros."""

    dimensions: Tensor
    choices: Tensor

    def __init__(self, space: ActionSpace) -> None:
        super().__init__()
        self._categorical, self._continuous = space.categorical, space.continuous
        self.features = space.flags + self._continuous.dimensions
        dimensions = np.repeat(np.arange(len(space.sizes)), space.sizes)
        choices = np.arange(space.flags) - space.offsets[dimensions]
        self.register_buffer("dimensions", torch.from_numpy(dimensions), persistent=False)
        self.register_buffer("choices", torch.from_numpy(choices), persistent=False)

    def forward(self, action: Tree) -> Tensor:
        parts = []
        if count := self._categorical.dimensions:
            indices = join_action(self._categorical, action)
            indices = indices if count == 1 else indices[..., self.dimensions]
            parts.append((indices == self.choices).float())
        if self._continuous.leaves:
            parts.append(join_action(self._continuous, action))
        return concatenate(parts)


class PickEncoder(ActionEncoder):
    """The same for picks, where all items count as one action, since their order means nothing."""

    def __init__(self, further_actions: int) -> None:
        super().__init__(ActionSpace.discrete(further_actions + 2))

    def forward(self, action: Tree) -> Tensor:
        return super().forward(action.clamp(max=self.features - 1))
