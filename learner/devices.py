"""How arrays reach the learner's device, an update runs there, and its result comes back."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..agents.graphs.tape import State, Tapes
from ..agents.tensors import CPU, Tensors, moved, to_device, to_tensors
from ..core.experience import Arrays
from .cuda_graph import CudaGraph, Update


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
    """With `graphs`, updates replay from tapes. `state` lists the tensors that they change."""

    def __init__(self, graphs: bool = False, state: State = list) -> None:
        self.graphs, self._state = graphs, state
        self.tapes: Tapes[Tensor] | None = None

    def upload(self, arrays: Arrays) -> Delivery:
        return Delivery(to_tensors(arrays, CPU))

    def receive(self, delivery: Delivery) -> Tensors:
        return delivery.tensors

    def run(self, update: Update, tensors: Tensors, repeatable: bool) -> Result:
        if not (repeatable and self.graphs):
            return Result(update(tensors))
        self.tapes = self.tapes or Tapes(update, state=self._state)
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

    def __init__(self, device: torch.device, graphs: bool, state: State = list) -> None:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # shapes never change
        self._device, self.graphs = device, graphs
        self._uploads = torch.cuda.Stream(device)
        self.graph = CudaGraph(device, state)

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
        output = self.graph.run(update, tensors) if repeatable and self.graphs else update(tensors)
        host = torch.empty(output.shape, dtype=output.dtype, pin_memory=True)
        host.copy_(output, non_blocking=True)
        return Result(host, torch.cuda.current_stream(self._device).record_event())
