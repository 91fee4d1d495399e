"""An update as a CUDA graph: tried, captured once and replayed, or else run as it is."""

import contextlib
import functools
from collections.abc import Callable

import torch

from ..tensors import Tensors, moved, span
from .obstacles import State, broken_by, log_obstacle, replacement

_EAGER_UPDATES = 3  # before the capture, so that cuDNN has chosen its kernels


class CudaGraph:
    """Calls an `update` that does the same for all batches, and changes `state` in place.

    The last run before the capture is a trial, which vetoes the graph if the update exchanges
    anything with the host. By then, what is copied to the device once only is there.
    A capture that fails all the same is given up, and updates go on without a graph.
    """

    def __init__(
        self, update: Callable[[Tensors], Tensors], state: State, device: torch.device
    ) -> None:
        self.replays = self._calls = 0
        self._update, self._state, self._device = update, state, device
        self._warming = torch.cuda.Stream(device)
        self._obstacle: str | None = None
        self._log_once = functools.cache(functools.partial(log_obstacle, notice=True))
        self._inputs: Tensors = {}

    def __call__(self, tensors: Tensors) -> Tensors:
        self._calls += 1
        if self._calls <= _EAGER_UPDATES:
            return self._warm_up(tensors)
        if self._calls == _EAGER_UPDATES + 1 and not self._obstacle:
            self._capture(tensors)
        if self._obstacle or not self._copy_in(tensors):
            self._log_once(self._obstacle or "a batch has another shape than the captured one")
            return self._update(tensors)
        self._graph.replay()
        self.replays += 1
        return self._output

    def _warm_up(self, tensors: Tensors) -> Tensors:
        main, is_last = torch.cuda.current_stream(self._device), self._calls == _EAGER_UPDATES
        self._warming.wait_stream(main)
        with torch.cuda.stream(self._warming):
            output = self._try(tensors) if is_last else self._update(tensors)
        main.wait_stream(self._warming)
        return output

    def _try(self, tensors: Tensors) -> Tensors:
        try:
            from .dispatch import CaptureTrial

            trial, before = CaptureTrial(), self._state()
        except Exception as error:  # whatever has become of torch's private parts
            self._obstacle = broken_by("its trial", error)
            return self._update(tensors)
        with trial:
            output = self._update(tensors)
        self._obstacle = trial.obstacle or replacement(before, self._state())
        return output

    def _capture(self, tensors: Tensors) -> None:
        """Capturing makes no update. Prefetch threads go on uploading meanwhile."""
        self._graph = torch.cuda.CUDAGraph()  # kept after a failure: torch may refer to it
        inputs = {name: moved(tensor, torch.clone) for name, tensor in tensors.items()}
        pool, index = torch.cuda.graph_pool_handle(), self._device.index
        generator = torch.cuda.default_generators[index]
        random = generator.clone_state()
        try:
            # A capture that fails leaves its own stream as the current one.
            with (
                torch.cuda.stream(torch.cuda.current_stream(self._device)),
                torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"),
            ):
                self._inputs, self._output = inputs, self._update(inputs)
        except Exception as error:  # if it is the update's own, it comes again without the graph
            # Older versions leave the generator and the allocator in their capturing modes.
            generator.graphsafe_set_state(random)
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):
                torch._C._cuda_endAllocateToPool(index, pool)  # pyright: ignore
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            self._obstacle = f"its capture failed: {cause}"

    def _copy_in(self, tensors: Tensors) -> bool:
        """Copies a batch to where the graph reads it, whatever its strides, if it fits there."""
        if tensors.keys() != self._inputs.keys():
            return False
        for name, place in self._inputs.items():
            tensor = tensors[name]
            if tensor.shape != place.shape or tensor.dtype != place.dtype:
                return False
            if tensor.stride() == place.stride():
                span(place).copy_(span(tensor))
            elif span(place).numel() >= place.numel():
                place.copy_(tensor)
            else:  # frame stacks that overlap there
                return False
        return True
