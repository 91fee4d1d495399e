"""Memory cores that compute all steps of a sequence at once: attention, linear, or both."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .attention import WindowAttention
from .recurrence import LinearRecurrence

Memory = LinearRecurrence | WindowAttention


def _dense(features: int, width: int) -> nn.Sequential:
    layer = nn.Linear(features, width)
    nn.init.zeros_(layer.bias)
    return nn.Sequential(layer, nn.LayerNorm(width), nn.ReLU(inplace=True))


class ParallelCore(nn.Module):
    """A dense layer, and then `layers` times: the memories side by side, and two dense layers that
    read their outputs together with their input."""

    def __init__(
        self, features: int, size: int, layers: int, memories: Sequence[Callable[[int], Memory]]
    ) -> None:
        super().__init__()
        self.embed = _dense(features, size)
        self._layers = [[make(size) for make in memories] for _ in range(layers)]
        kept = [memory for layer in self._layers for memory in layer]
        width = size + sum(memory.features for memory in self._layers[0])
        self.memories = nn.ModuleList(kept)
        self.dense = nn.ModuleList(
            _dense(width, 2 * size) + _dense(2 * size, size) for _ in range(layers)
        )
        self._sizes = [one.state_size for one in kept]
        self.state_shape = (sum(self._sizes),)
        windows = [one for one in kept if isinstance(one, WindowAttention)]
        # A recurrence that reads a window would carry on what a burn-in gets wrong at its start.
        if windows and kept[-len(windows) :] == windows:
            self.window_size = sum(one.state_size for one in windows)
            self.window_steps = sum(one.window - 1 for one in windows)

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        features, states = self._run(len(self._layers), inputs, state)
        return features, torch.cat(states, 1) if len(states) > 1 else states[0]

    def advance(self, inputs: Tensor, state: Tensor) -> Tensor:
        """The state alone, as a burn-in needs it."""
        features, states = self._run(len(self._layers) - 1, inputs, state)
        last = zip(self._layers[-1], state.split(self._sizes, 1)[len(states) :], strict=True)
        return torch.cat(states + [memory.advance(features, own) for memory, own in last], 1)

    def _run(self, layers: int, inputs: Tensor, state: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The features after so many layers, and the new states of their memories."""
        features, before, after = self.embed(inputs), state.split(self._sizes, 1), []
        for memories, dense in zip(self._layers[:layers], self.dense, strict=False):
            parts = [features]
            for memory in memories:
                outputs, own = memory(features, before[len(after)])
                parts.append(outputs)
                after.append(own)
            features = dense(torch.cat(parts, -1))
        return features, after
