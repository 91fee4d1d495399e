"""An encoder for grids on which one cell is the agent: `egocentric`, or `focus_channel`."""

import torch
from torch import Tensor
from torch.nn import functional

from ...core.spec import Leaf
from .encoders import Flat, as_bytes
from .spec import EncoderPlan, image_shape
from .standardizer import Gather


class Focus(Flat):
    """A window around one channel's first maximum, and then the whole grid. What is learned about
    the window holds wherever the agent stands. Beyond the grid, it shows zeros."""

    channel: Tensor
    countdown: Tensor
    corners: Tensor
    lines: Tensor

    def __init__(self, leaf: Leaf, plan: EncoderPlan) -> None:
        super().__init__(leaf, plan)
        axis = plan.height_axis - len(leaf.shape)
        self._axes, self._radius = (axis, axis + 1), plan.focus_radius
        height, width, channels = self._shape = image_shape(leaf, plan.height_axis)
        self._finds = plan.focus_channel is None
        self.register_buffer("channel", torch.tensor([plan.focus_channel or 0]), self._finds)
        # Places in a padded grid: where each cell's window starts, and each line of a window.
        line = (width + 2 * self._radius) * channels
        corners = line * torch.arange(height)[:, None] + channels * torch.arange(width)
        self.register_buffer("corners", corners.flatten().flip(0), persistent=False)
        self.register_buffer("lines", line * torch.arange(2 * self._radius + 1), persistent=False)
        self.register_buffer("countdown", torch.arange(height * width - 1.0, -1, -1), False)

    def find_channel(self, values: Tensor, gather: Gather) -> None:
        """Takes the first of the channels in which these grids most often have one cell alone."""
        if self._finds:
            alone = ((self._grids(values) != 0).sum((1, 2)) == 1).sum(0)
            self.channel.copy_(gather(alone.float()).sum(0).argmax())

    def _count(self, leaf: Leaf, plan: EncoderPlan) -> int:
        height, width, channels = image_shape(leaf, plan.height_axis)
        return ((2 * plan.focus_radius + 1) ** 2 + height * width) * channels

    def _flatten(self, values: Tensor) -> Tensor:
        grids, radius = self._grids(values), self._radius
        marks = grids.flatten(1, 2).mT.index_select(1, self.channel).flatten(1).float()
        # Ten times as quick as `argmax`.
        from_last = (marks - marks.amax(1, keepdim=True)).sign_().add_(1).mul_(self.countdown)
        starts = self.corners[from_last.amax(1).long()][:, None] + self.lines
        padded = functional.pad(grids, (0, 0, *[radius] * 4)).flatten(1)
        return torch.cat(
            [_runs(padded, starts, len(self.lines) * self._shape[2]), grids.flatten(1)], 1
        )

    def _grids(self, values: Tensor) -> Tensor:
        return as_bytes(values).movedim(self._axes, (1, 2)).reshape(-1, *self._shape)


def _runs(values: Tensor, starts: Tensor, length: int) -> Tensor:
    """From `[n, value]`, the `length` values at each of `[n, run]` starts, side by side."""
    if torch.compiler.is_exporting():
        return values.gather(1, (starts[..., None] + torch.arange(length)).flatten(1))
    # Copies whole runs, where `gather` would go value by value.
    starts = (
        starts + torch.arange(0, values.numel(), values.shape[1], device=values.device)[:, None]
    )
    return (
        values.flatten()
        .unfold(0, length, 1)
        .index_select(0, starts.flatten())
        .view(len(values), -1)
    )
