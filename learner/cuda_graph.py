"""An update as a CUDA graph: tried, captured once and replayed, or else run as it is."""

import contextlib
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from ..agents.graphs.tape import State, replacement
from ..agents.tensors import Tensors, moved, span

Update = Callable[[Tensors], Tensor]
_EAGER_UPDATES = 3  # before the capture, so that cuDNN has chosen its kernels
_log = logging.getLogger(__name__)


class CudaGraph:
    """Runs an update that does the same for all batches, and changes `state` in place.

    The last run before the capture is a trial, which vetoes the graph if the update exchanges
    anything with the host. By then, what is copied to the device once only is there.
    A capture that fails all the same is given up, and updates go on without a graph.
    """

    def __init__(self, device: torch.device, state: State) -> None:
        self.replays = 0
        self._device, self._state = device, state
        self._warming = torch.cuda.Stream(device)
        self._eager, self._vetoed, self._has_missed = 0, False, False
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: Tensors = {}
        self._output: Tensor | None = None

    def run(self, update: Update, tensors: Tensors) -> Tensor:
        if self._eager < _EAGER_UPDATES:
            return self._warm_up(update, tensors)
        if self._graph is None and not self._vetoed:
            self._capture(update, tensors)
        if self._graph is None or self._output is None:
            return update(tensors)
        if not self._copy_in(tensors):
            if not self._has_missed:
                self._has_missed = True
                _notify("no graph for a batch of another shape than the captured one")
            return update(tensors)
        self._graph.replay()
        self.replays += 1
        return self._output

    def _warm_up(self, update: Update, tensors: Tensors) -> Tensor:
        self._eager += 1
        main = torch.cuda.current_stream(self._device)
        self._warming.wait_stream(main)
        with torch.cuda.stream(self._warming):
            is_last = self._eager == _EAGER_UPDATES
            output = self._try(update, tensors) if is_last else update(tensors)
        main.wait_stream(self._warming)
        return output

    def _try(self, update: Update, tensors: Tensors) -> Tensor:
        try:
            from ..agents.graphs.dispatch import CaptureTrial

            trial = CaptureTrial()
        except Exception as error:  # whatever has become of torch's private parts
            self._veto(f"its trial fails in torch {torch.__version__} with {error!r}")
            return update(tensors)
        before = self._state()
        with trial:
            output = update(tensors)
        if obstacle := trial.obstacle or replacement(before, self._state()):
            self._veto(obstacle)
        return output

    def _capture(self, update: Update, tensors: Tensors) -> None:
        """Capturing makes no update. Prefetch threads go on uploading meanwhile."""
        self._graph = graph = torch.cuda.CUDAGraph()  # kept after a failure: torch may refer to it
        inputs = {name: moved(tensor, torch.clone) for name, tensor in tensors.items()}
        pool, index = torch.cuda.graph_pool_handle(), self._device.index
        generator = torch.cuda.default_generators[index]
        random = generator.clone_state()
        try:
            # A capture that fails leaves its own stream as the current one.
            with (
                torch.cuda.stream(torch.cuda.current_stream(self._device)),
                torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
            ):
                output = update(inputs)
        except Exception as error:  # if it is the update's own, it comes again without the graph
            # Older versions leave the generator and the allocator in their capturing modes.
            generator.graphsafe_set_state(random)
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):
                torch._C._cuda_endAllocateToPool(index, pool)  # pyright: ignore
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            self._veto(f"its capture failed: {cause}")
        else:
            self._inputs, self._output = inputs, output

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

    def _veto(self, obstacle: str) -> None:
        self._vetoed = True
        _notify(f"no graph of the update, because {obstacle}")


def _notify(text: str) -> None:
    _log.info("%s", text, extra={"notice": True})
