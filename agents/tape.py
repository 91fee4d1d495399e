"""A CPU's counterpart of a CUDA graph: a function's kernels, recorded once and then replayed.

A replay runs none of the function's Python and no autograd. Each kernel writes where it wrote
before, so views cost nothing and little is allocated. Small networks spend much of their time on
those things.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .tensors import Tensors, moved, span

Output = TypeVar("Output")
Call = Callable[[], object]
_MOST_BYTES = 2**26  # of all results together. Beyond that, the kernels take all the time anyway.
_MOST_FORMS = 256
_SWAPPED_BYTES = 2**14
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # not in older versions
_aten = torch.ops.aten
_LEAVES_AS_IS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Tapes(Generic[Output]):
    """Calls `function`, or replays its tape for inputs whose form has had its `sightings`.

    The function must do the same for all inputs of one form, and change other tensors only in
    place. A replay's output is overwritten by the next.
    """

    def __init__(self, function: Callable[[Tensors], Output], sightings: int = 3) -> None:
        self.replays = 0
        self._function, self._room, self._worthwhile = function, _MOST_BYTES, sightings
        self._sightings: dict[Hashable, int] = {}
        self._tapes: dict[Hashable, tuple[list[Tensor], list[Call], Output]] = {}

    def __call__(self, tensors: Tensors) -> Output:
        form = tuple((name, one.shape, one.stride(), one.dtype) for name, one in tensors.items())
        if tape := self._tapes.get(form):
            places, calls, output = tape
            self.replays += 1
            with torch.inference_mode():
                for place, tensor in zip(places, tensors.values(), strict=True):
                    place.copy_(tensor if place.shape == tensor.shape else span(tensor))
                for call in calls:
                    call()
            return output
        if self._room > 0 and (form in self._sightings or len(self._sightings) < _MOST_FORMS):
            self._sightings[form] = self._sightings.get(form, 0) + 1
            if self._sightings[form] == self._worthwhile:
                return self._record(form, tensors)
        return self._function(tensors)

    def _record(self, form: Hashable, tensors: Tensors) -> Output:
        # Inference mode would show composite operators whole, and hide what they read.
        grad_mode = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
            inputs = {name: moved(one, torch.clone) for name, one in tensors.items()}
            with _Recorder(self._room) as recorder:
                output = self._function(inputs)
        self._room = recorder.room
        if recorder.room > 0:
            places = [one if one.is_contiguous() else span(one) for one in inputs.values()]
            self._tapes[form] = places, recorder.calls, output
        return output


class _Recorder(TorchDispatchMode):
    """Notes the calls that repeat each kernel. It gives up by leaving no `room`."""

    def __init__(self, room: int) -> None:
        super().__init__()
        self.room = room
        self.calls: list[Call] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or it would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.lift_fresh.default:  # a constant, which the function may go on to change
            func = _aten.clone.default
        if self.room <= 0:
            return func(*args, **(kwargs or {}))
        given = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if _reads_values(func, args):
            self.room = 0
        elif torch.Tag.inplace_view not in func.tags:
            results = tree_map_only(Tensor, Tensor.detach, tree_leaves(result))
            self._note(func, given[0], given[1], results)
        if self.room <= 0:
            self.calls.clear()
        return result

    def _note(self, func: Any, args: Any, kwargs: Any, results: list[Any]) -> None:
        known = {_memory(one) for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)}
        new = [i for i, one in enumerate(results) if isinstance(one, Tensor) and one.numel()]
        new = [i for i in new if _memory(results[i]) not in known]
        self.room -= sum(results[i].nbytes for i in new)
        compute, mutates = functools.partial(func._op, *args, **kwargs), func._schema.is_mutable
        if not new or func.overloadpacket in _LEAVES_AS_IS:
            self.calls += [compute] * mutates
            return
        if len(new) == len(results) and (write := _writer(func, args, kwargs, results)):
            self.calls.append(write)
            return
        if func is _aten.mkldnn_rnn_layer.default and torch.is_grad_enabled():
            compute = torch.enable_grad()(compute)  # or it keeps nothing for the backward pass

        def compute_anew() -> None:
            fresh = compute()
            for i in new:
                _take_over(results[i], fresh if isinstance(fresh, Tensor) else fresh[i])

        copies = func in (_aten.clone.default, _aten._to_copy.default)
        self.calls.append(functools.partial(results[0].copy_, args[0]) if copies else compute_anew)


def _take_over(place: Tensor, fresh: Tensor) -> None:
    """Gives `place`, and with it all of its views, the values of a tensor that is like it."""
    if _CAN_SWAP and place.nbytes >= _SWAPPED_BYTES:
        place.untyped_storage()._swap_data_ptr_(fresh.untyped_storage())  # pyright: ignore
    else:
        place.copy_(fresh)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _reads_values(func: Any, args: Any) -> bool:
    """Whether the values of its inputs reach Python, or decide a shape."""
    if func is _aten.index.Tensor:
        return any(one is not None and one.dtype in (torch.bool, torch.uint8) for one in args[1])
    return any(tag in func.tags for tag in _READS_VALUES)


def _writer(func: Any, args: Any, kwargs: Any, results: list[Tensor]) -> Call | None:
    """A call that writes straight into `results`, once it has been seen to give the same."""
    if not (form := _writing_form(func)):
        return None
    write, names = functools.partial(form[0], *args, **kwargs), form[1]
    trials = [torch.empty_like(one) for one in results]
    write(**dict(zip(names, trials, strict=True)))
    if not all(map(torch.equal, trials, results)):
        return None
    return functools.partial(write, **dict(zip(names, results, strict=True)))


@functools.cache
def _writing_form(func: Any) -> tuple[Callable[..., Any], list[str]] | None:
    """The overload that writes into given tensors, with their names, unless it only copies."""
    wanted = [(one.name, one.type) for one in func._schema.arguments]
    if func._schema.is_mutable or torch.Tag.nondeterministic_seeded in func.tags:
        return None  # it cannot be tried without effect
    if "reduction" in dict(wanted):  # losses resize their output, and use it as scratch
        return None
    for name in func.overloadpacket.overloads():
        other = getattr(func.overloadpacket, name)
        arguments = other._schema.arguments
        outs = [one.name for one in arguments if one.is_out]
        fits = [(one.name, one.type) for one in arguments if not one.is_out] == wanted
        if fits and outs and torch.Tag.generated not in other.tags:
            return other._op, outs
    return None
