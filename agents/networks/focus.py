"""`agent.network.focus_channel`: an encoder for grids on which one channel marks the agent."""

import torch
from torch import Tensor
from torch.nn import functional

from ...core.spec import Leaf
from .encoders import Flat, as_bytes
from .spec import EncoderPlan, image_shape


class Focus(Flat):
    """A window around one channel's first maximum, and then the whole grid. What is learned about
    the window holds wherever the agent stands. Beyond the grid, it shows zeros."""

    cells: Tensor

    def __init__(self, leaf: Leaf, plan: EncoderPlan) -> None:
        super().__init__(leaf, plan)
        axis = plan.height_axis - len(leaf.shape)
        self._axes, self._channel = (axis, axis + 1), plan.focus_channel
        height, width, self._channels = image_shape(leaf, plan.height_axis)
        # For each centre, the cells that are shown. One more cell stands for all that is outside.
        self._area, radius = height * width, plan.focus_radius
        grid = torch.arange(self._area).view(height, width)
        padded = functional.pad(grid, (radius,) * 4, value=self._area)
        windows = padded.unfold(0, 2 * radius + 1, 1).unfold(1, 2 * radius + 1, 1)
        self.register_buffer("cells", windows.reshape(self._area, -1), persistent=False)

    def _count(self, leaf: Leaf, plan: EncoderPlan) -> int:
        height, width, channels = image_shape(leaf, plan.height_axis)
        return ((2 * plan.focus_radius + 1) ** 2 + height * width) * channels

    def _flatten(self, values: Tensor) -> Tensor:
        grids = as_bytes(values).movedim(self._axes, (1, 2))
        grids = grids.reshape(-1, self._area, self._channels)
        cells = self.cells[grids[..., self._channel].float().argmax(1)]
        padded = functional.pad(grids, (0, 0, 0, 1))
        windows = padded.gather(1, cells[..., None].expand(-1, -1, self._channels))
        return torch.cat([windows.flatten(1), grids.flatten(1)], 1)
