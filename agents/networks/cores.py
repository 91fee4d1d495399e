"""Memory cores. Each maps `[time, n, features]` inputs and an `[n, *state_shape]` state to
`[time, n, size]` outputs and the state after them. An episode starts from a state of zeros."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from ...configs.fields import Options, validate_options
from ...configs.import_paths import ImportPath
from ...core.errors import ConfigError
from ..shapes import blaming, check_pair, check_shape
from ..spec import NetworkSpec
from .encoders import dense_layer

_KEY = "agent.network.core"
_HIDDEN = -1e9  # a score that no softmax lets through
_FILTERS = 2
_SHORT_WINDOW = 64
_CHANGE_GAIN = 30  # so that a thirtieth of an input's spread already shows
_SCORE_GAIN = 10  # Adam moves a weight by about its rate, and a lag's score must move by several
_SHORTEST, _LONGEST = 1.5, 200  # steps that the averages first span


class LSTMCore(nn.LSTM):
    """Its state is each layer's hidden state, and then each one's cell state."""

    @property
    def state_shape(self) -> tuple[int, int]:
        return 2 * self.num_layers, self.hidden_size

    def forward(  # pyright: ignore
        self, inputs: Tensor, state: Tensor, table: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """With a `[category, features]` table, the inputs begin with a one-hot for those features.

        The table then goes into the first weights, which spares most of the arithmetic.
        """
        hidden, cell = state.movedim(1, 0).contiguous().chunk(2)
        if table is None:
            outputs, after = super().forward(inputs, (hidden, cell))
        else:
            first, *others = self.parameters()
            own, rest = first.tensor_split([table.shape[1]], 1)
            weights = [torch.cat([own @ table.T, rest], 1), *others]
            form = {"has_biases": True, "num_layers": self.num_layers, "dropout": 0.0}
            form |= {"train": self.training, "bidirectional": False, "batch_first": False}
            outputs, *after = torch.lstm(inputs, (hidden, cell), weights, **form)
        return outputs, torch.cat(after).movedim(0, 1)


class GRUCore(nn.GRU):
    """Its state is each layer's hidden state."""

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.num_layers, self.hidden_size

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:  # pyright: ignore
        outputs, after = super().forward(inputs, state.movedim(1, 0).contiguous())
        return outputs, after.movedim(0, 1)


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
        # Most sequences start an episode, and have no earlier ones. But looking bars a tape.
        if time > 1 and self.window > _SHORT_WINDOW and state.is_cpu:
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


class LinearRecurrence(nn.Module):
    """Gated moving averages (minGRU, Feng et al. 2024) and running maxima (Beck et al. 2020).

    The slow averages count, and the fast ones filter. A maximum keeps an event that happened once
    at its full strength, however long ago that was.
    """

    gains: Tensor

    def __init__(self, features: int, size: int) -> None:
        super().__init__()
        self._averages, self._maxima = size, max(1, size // 4)
        self.state_size = self.features = self._averages + self._maxima
        self.write = nn.Linear(features, size + self.features)
        spans = torch.logspace(math.log10(_SHORTEST), math.log10(_LONGEST), size)
        with torch.no_grad():
            self.write.bias.zero_()
            self.write.bias[:size] = -(spans - 1).log()
        # An average of k independent values is √k times smaller than they are.
        self.register_buffer("gains", spans.sqrt(), persistent=False)

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`[time, n, features]` inputs and an `[n, state_size]` state, to outputs and the state."""
        sizes = [self._averages, self._maxima]
        gates, values, peaks = self.write(inputs).split_with_sizes([self._averages, *sizes], -1)
        averages, maxima = state.split_with_sizes(sizes, -1)
        shares = gates.sigmoid()
        averages = linear_scan(1 - shares, shares * values * self.gains, averages)
        maxima = (peaks if len(peaks) == 1 else peaks.cummax(0).values).maximum(maxima)
        outputs = torch.cat([averages, maxima], -1)
        return outputs, outputs[-1]

    def advance(self, inputs: Tensor, state: Tensor) -> Tensor:
        return self(inputs, state)[1]


class ParallelCore(nn.Module):
    """A core that computes all steps of a sequence at once: attention, linear, or both.

    It has a dense layer, and then `layers` times: the memories side by side, and two dense layers
    that read their outputs together with their input.
    """

    def __init__(
        self,
        features: int,
        size: int,
        layers: int,
        memories: Sequence[Callable[[int], LinearRecurrence | WindowAttention]],
    ) -> None:
        super().__init__()
        self.embed = dense_layer(features, size)
        self._layers = [[make(size) for make in memories] for _ in range(layers)]
        kept = [memory for layer in self._layers for memory in layer]
        width = size + sum(memory.features for memory in self._layers[0])
        self.memories = nn.ModuleList(kept)
        self.dense = nn.ModuleList(
            dense_layer(width, 2 * size) + dense_layer(2 * size, size) for _ in range(layers)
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


class WithChanges(nn.Module):
    """A core that also gets the change of each input since the step before, on a logarithmic scale.

    A hidden speed is a small difference between large inputs, which a core is slow to find.
    The state is the last input, and then the core's own.
    """

    def __init__(self, features: int, core: ParallelCore) -> None:
        super().__init__()
        self.core, self._sizes = core, [features, *core.state_shape]
        self.state_shape = (sum(self._sizes),)
        if hasattr(core, "window_size"):
            self.window_size, self.window_steps = core.window_size, core.window_steps

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        features, after = self.core(*self._extend(inputs, state))
        return features, torch.cat([inputs[-1], after], 1)

    def advance(self, inputs: Tensor, state: Tensor) -> Tensor:
        return torch.cat([inputs[-1], self.core.advance(*self._extend(inputs, state))], 1)

    def _extend(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        last, own = state.split(self._sizes, 1)
        changes = inputs - torch.cat([last[None], inputs[:-1]])
        sizes = (changes.abs() * _CHANGE_GAIN).log1p()
        return torch.cat([inputs, changes.sign() * sizes / 2], -1), own


def linear_scan(decays: Tensor, inputs: Tensor, before: Tensor) -> Tensor:
    """Every hₜ = aₜ·hₜ₋₁ + bₜ, in about 2·log₂(time) rounds, for `[time, ...]` decays a and
    inputs b, and the `[...]` h before the first."""
    if len(inputs) == 1:  # acting, and the ONNX graph
        return torch.addcmul(inputs, decays, before)
    return _Scan.apply(decays, inputs, before)


class _Scan(torch.autograd.Function):
    """Its gradient is the same recurrence backwards, so none of the rounds is recorded."""

    @staticmethod
    def forward(ctx: Any, decays: Tensor, inputs: Tensor, before: Tensor) -> Tensor:
        values = inputs.clone()
        values[0].addcmul_(decays[0], before)
        _scan_in_place(decays.clone(), values)
        ctx.save_for_backward(decays, values, before)
        return values

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        decays, values, before = ctx.saved_tensors
        total = gradients[0].flip(0)
        _scan_in_place(decays.roll(-1, 0).flip(0), total)
        total = total.flip(0)
        return total * torch.cat([before[None], values[:-1]]), total, total[0] * decays[0]


def _scan_in_place(decays: Tensor, values: Tensor) -> None:
    """From a state of 0. Spans are joined in pairs up a tree, and filled in on the way down
    (Brent and Kung 1982)."""
    time, span = len(values), 1
    while 2 * span <= time:
        ends, middles = slice(2 * span - 1, None, 2 * span), slice(span - 1, time - span, 2 * span)
        values[ends].addcmul_(decays[ends], values[middles])
        decays[ends].mul_(decays[middles])
        span *= 2
    while span := span // 2:
        ends, done = slice(3 * span - 1, None, 2 * span), slice(2 * span - 1, time - span, 2 * span)
        values[ends].addcmul_(decays[ends], values[done])


class WindowOptions(Options):
    """The `kwargs` of the cores with attention."""

    window: int = Field(128, ge=2, le=10_000)
    heads: int = Field(1, ge=1, le=64)
    changes: bool = False


_RECURRENT = {"lstm": LSTMCore, "gru": GRUCore}
_ATTENDING = ("attention", "hybrid")
_BUILT_IN = (*_RECURRENT, "linear", *_ATTENDING)


def _built_in(path: ImportPath, features: int, size: int, layers: int) -> nn.Module:
    if path.kwargs and path.id not in _ATTENDING:
        raise ConfigError(f"{_KEY}.kwargs: {path.id} has none. Its size is agent.network.lstm.")
    if path.id in _RECURRENT:
        return _RECURRENT[path.id](features, size, layers)
    memories = []
    if path.id != "attention":
        memories.append(lambda width: LinearRecurrence(width, size))
    if path.id in _ATTENDING:
        options: Any = validate_options(WindowOptions, path.kwargs, f"{_KEY}.kwargs.", "core")
        memories.append(
            lambda width: WindowAttention(width, -(-size // 4), options.window, options.heads)
        )
        if options.changes:
            return WithChanges(features, ParallelCore(2 * features, size, layers, memories))
    return ParallelCore(features, size, layers, memories)


def build_core(spec: NetworkSpec, features: int) -> tuple[Any, int]:
    """The core for inputs of this width, and the width of its outputs."""
    path = spec.core
    if path.id in _BUILT_IN:
        return _built_in(path, features, spec.core_size, spec.core_layers), spec.core_size
    with blaming(_KEY, path), torch.no_grad():
        core = path.bind(_KEY)(features)
        shape = getattr(core, "state_shape", None)
        if not (isinstance(core, nn.Module) and isinstance(shape, tuple) and shape and all(shape)):
            raise ConfigError(f"{_KEY}: {path.id} should be a module with a tuple as state_shape")
        result = core.eval()(torch.zeros(3, 2, features), torch.zeros(2, *shape))
        core.train()
    source = f"{_KEY}: {path.id}, for 3 steps of 2 episodes,"
    check_pair(source, result)
    size = getattr(result[0], "shape", (0,))[-1]
    check_shape(f"{source} as its outputs", result[0], (3, 2, size), axes="time, n, size")
    check_shape(f"{source} as its state", result[1], (2, *shape), axes="n, *state_shape")
    return core, size
