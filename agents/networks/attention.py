"""Attention over a window of the latest steps."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_HIDDEN = -1e9  # a score that no softmax lets through
_FILTERS = 2
_SCORE_GAIN = 10  # Adam moves a weight by about its rate, and a lag's score must move by several


class WindowAttention(nn.Module):
    """Causal attention over `window` steps, the present one included.

    Each step leaves one short memory, which is the key and the value for all heads. A head scores
    it by its content, and by a learned number for its lag (Raffel et al. 2020).

    Two further heads weigh the memories by their lag alone, with no softmax. A softmax can shut
    out the right lag by chance, before anything has learned to read it, and then never finds it.

    The state is how many memories the episode has left so far, and then those, oldest first.
    """

    def __init__(self, features: int, size: int, window: int, heads: int) -> None:
        super().__init__()
        self.window, self._size, self._heads = window, size, heads
        self.state_size, self.features = 1 + (window - 1) * size, (heads + _FILTERS) * size
        self.write = nn.Linear(features, size)
        self.query = nn.Linear(features, heads * size)
        # Both have the longest lag first, as the memories do.
        self.lag_scores = nn.Parameter(torch.zeros(heads, window))
        self.lag_weights = nn.Parameter(torch.randn(_FILTERS, window) * window**-0.5)

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`[time, n, features]` inputs and an `[n, state_size]` state, to outputs and the state."""
        time, earlier = len(inputs), self.window - 1
        memories, after = self._append(inputs, state)
        if time > 1 and state.is_cpu:  # most sequences start an episode, and have no earlier ones
            earlier = int(state[:, 0].max())
            memories = memories[:, self.window - 1 - earlier :]
        length = earlier + time

        scores = _by_place(_SCORE_GAIN * self.lag_scores, time, length, _HIDDEN)
        if earlier:
            empty = torch.arange(length, device=state.device) < earlier - state[:, :1]
            scores = scores + _HIDDEN * empty[:, None]
        queries = (self.query(inputs) * self._size**-0.5).unflatten(-1, (self._heads, -1))
        weights = torch.baddbmm(scores, queries.permute(1, 2, 0, 3).flatten(1, 2), memories.mT)
        filters = _by_place(self.lag_weights, time, length, 0)
        outputs = torch.cat([weights.softmax(-1) @ memories, filters @ memories], 1)
        return outputs.unflatten(1, (-1, time)).permute(2, 0, 1, 3).flatten(2), after

    def advance(self, inputs: Tensor, state: Tensor) -> Tensor:
        """The state alone, which needs no attention."""
        return self._append(inputs, state)[1]

    def _append(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The `[n, window − 1 + time, size]` old and new memories, and the state after them."""
        time, old = len(inputs), state[:, 1:].unflatten(1, (self.window - 1, self._size))
        memories = torch.cat([old, self.write(inputs).transpose(0, 1)], 1)
        count = (state[:, :1] + time).clamp(max=self.window - 1)
        return memories, torch.cat([count, memories[:, time:].flatten(1)], 1)


def _by_place(by_lag: Tensor, time: int, length: int, outside: float) -> Tensor:
    """`[head × time, length]` from `[head, window]`, for the last `time` of `length` steps."""
    if time == 1:
        return by_lag
    padded = functional.pad(by_lag, (length - by_lag.shape[1], time - 1), value=outside)
    return padded.unfold(1, length, 1).flip(1).flatten(0, 1)
