"""Memory cores. Each maps `[time, n, features]` inputs and an `[n, *state_shape]` state to
`[time, n, size]` outputs and the state after them. An episode starts from a state of zeros."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from ...configs.fields import Options, validate_options
from ...configs.import_paths import ImportPath
from ...core.errors import ConfigError
from ..shapes import blaming, check_shape, describe
from .parallel_core import LinearRecurrence, ParallelCore, WindowAttention
from .plan import NetworkSpec

_KEY = "agent.network.core"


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


class WindowOptions(Options):
    """The `kwargs` of the cores with attention."""

    window: int = Field(128, ge=2, le=10_000)
    heads: int = Field(1, ge=1, le=64)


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
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ConfigError(f"{source} should give (outputs, state), not {describe(result)}")
    size = getattr(result[0], "shape", (0,))[-1]
    check_shape(f"{source} as its outputs", result[0], (3, 2, size), axes="time, n, size")
    check_shape(f"{source} as its state", result[1], (2, *shape), axes="n, *state_shape")
    return core, size
