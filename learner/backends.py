"""How arrays reach the learner's device, and how an update's result comes back."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..agents.tensors import CPU, Tensors, moved, to_device, to_tensors
from ..core.experience import Arrays


class Delivery(NamedTuple):
    """Tensors that are whole once `event` has passed. Only CUDA has one."""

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


class Backend:
    """A CPU, or Apple's GPU. Only the learner's own thread uses it, and waits for each update."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload(self, arrays: Arrays) -> Delivery:
        """Starts copying arrays to the device. Any thread may call it."""
        return Delivery(to_tensors(arrays, CPU))

    def receive(self, delivery: Delivery) -> Tensors:
        if self._device == CPU:
            return delivery.tensors
        return {name: to_device(one, self._device) for name, one in delivery.tensors.items()}

    def download(self, output: Tensor) -> Result:
        """Starts copying an update's output, which the next replay of a graph would overwrite."""
        return Result(output.to(CPU, copy=True))


class CudaBackend(Backend):
    """A GPU, for which the host never waits. Uploads go through pinned memory on a side stream."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # shapes never change
        self._device, self._uploads = device, torch.cuda.Stream(device)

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

    def download(self, output: Tensor) -> Result:
        host = torch.empty(output.shape, dtype=output.dtype, pin_memory=True)
        host.copy_(output, non_blocking=True)
        return Result(host, torch.cuda.current_stream(self._device).record_event())
