"""How arrays reach the learner's device, an update runs there, and its result comes back."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..agents.tape import Tapes
from ..agents.tensors import CPU, Tensors, moved, span, to_device, to_tensors
from ..core.experience import Arrays

Update = Callable[[Tensors], Tensor]
_EAGER_UPDATES = 3  # before a graph is captured, so that cuDNN has chosen its kernels


class Delivery(NamedTuple):
    """Tensors that are whole once `event` has passed. On a CPU there is none."""

    tensors: Tensors
    event: Any = None


class Result(NamedTuple):
    """An update's output on the host, which is whole once `event` has passed."""

    tensor: Tensor
    event: Any = None

    @property
    def ready(self) -> bool:
        return self.event is None or self.event.query()

    def read(self) -> np.ndarray:
        if self.event is not None:
            self.event.synchronize()
        return self.tensor.numpy()


class Backend(Protocol):
    """Moves batches to one kind of device, and runs updates there."""

    graphs: bool  # whether it replays updates

    def upload(self, arrays: Arrays) -> Delivery:
        """Starts copying arrays to the device. Any thread may call it."""
        ...

    def receive(self, delivery: Delivery) -> Tensors: ...

    def run(self, update: Update, tensors: Tensors, repeatable: bool) -> Result:
        """Runs `update`. If `repeatable`, it does the same for any tensors of these shapes."""
        ...


class CpuBackend:
    """With `graphs`, updates replay from tapes."""

    def __init__(self, graphs: bool = False) -> None:
        self.graphs = graphs
        self.tapes: Tapes[Tensor] | None = None

    def upload(self, arrays: Arrays) -> Delivery:
        return Delivery(to_tensors(arrays, CPU))

    def receive(self, delivery: Delivery) -> Tensors:
        return delivery.tensors

    def run(self, update: Update, tensors: Tensors, repeatable: bool) -> Result:
        if not (repeatable and self.graphs):
            return Result(update(tensors))
        self.tapes = self.tapes or Tapes(update)
        return Result(self.tapes(tensors).clone())


class MpsBackend(CpuBackend):
    """Apple's GPU. Only the learner's own thread uses it, and waits for each update."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def receive(self, delivery: Delivery) -> Tensors:
        return {name: to_device(one, self._device) for name, one in delivery.tensors.items()}

    def run(self, update: Update, tensors: Tensors, repeatable: bool) -> Result:
        return Result(update(tensors).cpu())


class CudaBackend:
    """A GPU, for which the host never waits. With `graphs`, updates replay as one CUDA graph.

    Uploads go through pinned memory on a side stream, in their own dtype.
    """

    def __init__(self, device: torch.device, graphs: bool) -> None:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # shapes never change
        torch.backends.cudnn.allow_tf32 = False  # or float32 would keep only 10 bits
        self._device, self.graphs = device, graphs
        self._uploads, self._warming = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._eager = 0
        self._graph: tuple[torch.cuda.CUDAGraph, Tensors, Tensor] | None = None

    def upload(self, arrays: Arrays) -> Delivery:
        def send(flat: Tensor) -> Tensor:
            # torch keeps a pinned block from reuse until its copy has finished.
            return flat.pin_memory().to(self._device, non_blocking=True)

        with torch.cuda.device(self._device), torch.cuda.stream(self._uploads):
            tensors = {name: moved(one, send) for name, one in to_tensors(arrays, CPU).items()}
            return Delivery(tensors, self._uploads.record_event())

    def receive(self, delivery: Delivery) -> Tensors:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(delivery.event)
        for tensor in delivery.tensors.values():
            tensor.record_stream(stream)  # or the side stream could reuse its memory too soon
        return delivery.tensors

    def run(self, update: Update, tensors: Tensors, repeatable: bool) -> Result:
        output = self._replay(update, tensors) if repeatable and self.graphs else update(tensors)
        host = torch.empty(output.shape, dtype=output.dtype, pin_memory=True)
        host.copy_(output, non_blocking=True)
        return Result(host, torch.cuda.current_stream(self._device).record_event())

    def _replay(self, update: Update, tensors: Tensors) -> Tensor:
        if self._eager < _EAGER_UPDATES:
            self._eager += 1
            main = torch.cuda.current_stream(self._device)
            self._warming.wait_stream(main)
            with torch.cuda.stream(self._warming):
                output = update(tensors)
            main.wait_stream(self._warming)
            return output
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            inputs = {name: moved(tensor, torch.clone) for name, tensor in tensors.items()}
            # Prefetch threads go on uploading meanwhile. Capturing makes no update.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._graph = graph, inputs, update(inputs)
        graph, inputs, output = self._graph
        if _forms(tensors) != _forms(inputs):
            return update(tensors)
        for name, tensor in tensors.items():
            span(inputs[name]).copy_(span(tensor))
        graph.replay()
        return output


def _forms(tensors: Tensors) -> list[tuple[torch.Size, tuple[int, ...]]]:
    return [(tensor.shape, tensor.stride()) for tensor in tensors.values()]
