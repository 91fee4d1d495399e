"""Code that is recorded once and replayed: as a CUDA graph, or as a tape on a CPU.

A graph replays kernels and runs no Python. It would silently freeze a counter, a random number
from NumPy or a branch. So all code that is neither ours nor a layer of torch's must opt in.
"""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.trees import flatten
from ..algorithm import Algorithm
from ..devices import first_line
from ..tensors import Tensors, agree, moved, span

State = Callable[[], list[Tensor]]  # lists the tensors that a function may change
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_EAGER_UPDATES = 3  # before the capture, so that cuDNN has chosen its kernels
_MOST_BYTES = 2**26  # of all tapes' results. Beyond that, the kernels take all the time anyway.
_MOST_FORMS = 256
_log = logging.getLogger(__name__)


def graph_obstacles(algorithm: Algorithm) -> list[str]:
    """Names for the parts that rule a graph out."""
    found = []
    for module in algorithm.modules():
        name, own = type(module).__name__, vars(module)
        # Not inherited: a subclass may do what its parent does not.
        allowed = own.get("cuda_graphs", vars(type(module)).get("cuda_graphs"))
        if not (_is_known(module) if allowed is None else allowed):
            found.append(name)
        elif not own.get("cuda_graphs") and _has_added_code(module):
            found.append(f"a hook or function added to {name}")
    return list(dict.fromkeys(found))


def _replacement(before: list[Tensor], after: list[Tensor]) -> str | None:
    """The obstacle, if a call has replaced a state's tensor: a replay would use the old one."""
    same = list(map(id, before)) == list(map(id, after))
    return None if same else "the code assigns a new tensor to an attribute"


def broken_by(step: str, error: Exception) -> str:
    """The obstacle, if a step that rests on private parts of torch has raised an error."""
    return f"{step} fails in torch {torch.__version__} with {error!r}"


def log_obstacle(obstacle: str, notice: bool = False) -> None:
    """Says in the role's log why there is no graph. A `notice` reaches the terminal too."""
    text = "computing without a graph, which affects only the speed: %s"
    _log.debug(text, obstacle, extra={"notice": notice})


def _is_known(module: nn.Module) -> bool:
    """A scripted or traced module has a class of torch's too, but not from `torch.nn`."""
    known = type(module).__module__.startswith(("qtroupe.", "torch.nn."))
    return known and not isinstance(module, Algorithm)


def _has_added_code(module: nn.Module) -> bool:
    hooks = [getattr(module, kind) for kind in _MODULE_HOOKS]
    hooks += [one._backward_hooks for one in module.parameters(recurse=False)]
    return any(hooks) or "forward" in vars(module)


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
        self._obstacle = trial.obstacle or _replacement(before, self._state())
        return output

    def _capture(self, tensors: Tensors) -> None:
        """Capturing makes no update. Prefetch threads go on uploading meanwhile."""
        self._graph = torch.cuda.CUDAGraph()  # kept after a failure: torch may refer to it
        inputs = {name: moved(tensor, torch.clone) for name, tensor in tensors.items()}
        pool, index = torch.cuda.graph_pool_handle(), self._device.index
        generator = torch.cuda.default_generators[index]
        random = generator.clone_state()
        try:
            # It takes the stream of the warm-up, whose autograd nodes may still be alive. A capture
            # that fails leaves that as the current stream.
            with (
                torch.cuda.stream(torch.cuda.current_stream(self._device)),
                torch.cuda.graph(
                    self._graph, pool, self._warming, capture_error_mode="thread_local"
                ),
            ):
                self._inputs, self._output = inputs, self._update(inputs)
        except Exception as error:  # if it is the update's own, it comes again without the graph
            # Older versions leave the generator and the allocator in their capturing modes.
            generator.graphsafe_set_state(random)
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):
                torch._C._cuda_endAllocateToPool(index, pool)  # pyright: ignore
            self._obstacle = f"its capture failed: {first_line(error.__context__ or error)}"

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


class Tapes:
    """Calls `function`, or replays its tape for inputs whose form has had its `sightings`.

    A replay runs no autograd, and each kernel writes where it wrote before. So views cost nothing
    and little is allocated, on which small networks spend much of their time.

    The function must do the same for all inputs of one form. It may change the tensors that `state`
    lists, in place. A replay's output is overwritten by the next.

    Recording rests on private parts of torch. So each tape's first replay is compared with the
    function itself. After a difference or an error, only the function runs.
    """

    def __init__(
        self, function: Callable[[Tensors], Any], sightings: int = 3, state: State = list
    ) -> None:
        self.replays = 0
        self._function, self._worthwhile, self._state = function, sightings, state
        self._room = _MOST_BYTES  # 0 once nothing more is recorded
        self._sightings: Counter[Hashable] = Counter()
        self._unchecked: dict[Hashable, _Tape] = {}
        self._tapes: dict[Hashable, _Tape] = {}

    def __call__(self, tensors: Tensors) -> Any:
        form = tuple((name, one.shape, one.stride(), one.dtype) for name, one in tensors.items())
        if tape := self._tapes.get(form):
            self.replays += 1
            return tape.replay(tensors)
        if form in self._unchecked:
            return self._check(form, tensors)
        if self._room and (form in self._sightings or len(self._sightings) < _MOST_FORMS):
            self._sightings[form] += 1
            if self._sightings[form] == self._worthwhile:
                return self._record(form, tensors)
        return self._function(tensors)

    def _record(self, form: Hashable, tensors: Tensors) -> Any:
        # Inference mode would show composite operators whole, and hide what they read.
        grad_mode, saved = torch.is_grad_enabled(), _Saved(self._state())
        try:
            from .dispatch import Recorder

            with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
                inputs = {name: moved(one, torch.clone) for name, one in tensors.items()}
                with Recorder(self._room) as recorder:
                    output = self._function(inputs)
        except Exception as error:  # if it is the function's own, it comes again below
            self._give_up(broken_by("recording", error))
            saved.restore()
            return self._function(tensors)
        if obstacle := recorder.obstacle or _replacement(saved.tensors, self._state()):
            self._room = 0
            log_obstacle(f"for further shapes, {obstacle}" if self._tapes else obstacle)
        else:
            places = [one if one.is_contiguous() else span(one) for one in inputs.values()]
            self._room, self._unchecked[form] = recorder.room, _Tape(places, recorder.calls, output)
        return output

    def _check(self, form: Hashable, tensors: Tensors) -> Any:
        """Runs a tape and then the function, from the same state. The function's results stand."""
        tape, saved = self._unchecked.pop(form), _Saved(self._state())
        replayed, obstacle = None, "a replay gave other values than the code itself"
        try:
            replayed = [*_leaves(tape.replay(tensors)), *_Saved(saved.tensors).values]
        except Exception as error:
            obstacle = broken_by("a replay", error)
        saved.restore()
        output = self._function(tensors)
        if replayed is not None and all(map(agree, replayed, [*_leaves(output), *self._state()])):
            self._tapes[form] = tape
            self.replays += 1
        else:
            self._give_up(obstacle)
        return output

    def _give_up(self, obstacle: str) -> None:
        self._tapes, self._unchecked, self._room = {}, {}, 0
        log_obstacle(obstacle)


class _Tape(NamedTuple):
    places: list[Tensor]  # where its calls read the inputs
    calls: list[Callable[[], object]]
    output: Any

    def replay(self, tensors: Tensors) -> Any:
        with torch.inference_mode():
            for place, tensor in zip(self.places, tensors.values(), strict=True):
                place.copy_(tensor if place.shape == tensor.shape else span(tensor))
            for call in self.calls:
                call()
        return self.output


class _Saved:
    """The present values of some tensors, and the state of torch's generator."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.values = tensors, [one.detach().clone() for one in tensors]
        self._random = torch.get_rng_state()

    def restore(self) -> None:
        torch.set_rng_state(self._random)
        for tensor, values in zip(self.tensors, self.values, strict=True):
            if not torch.equal(tensor, values):
                tensor.detach().copy_(values)


def _leaves(output: object) -> list[Tensor]:
    return [one for one in flatten("", output).values() if isinstance(one, Tensor)]
