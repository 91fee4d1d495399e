"""Watches the kernels that code runs, to record a tape or to try it for a CUDA graph.

It rests on private parts of torch. So its users import it late, and do without it if it fails.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .recorded import broken_by

Call = Callable[[], object]
_SWAPPED_BYTES = 2**14
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # not in older versions
_aten = torch.ops.aten
_LEAVES_AS_IS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class _Watch(TorchDispatchMode):
    obstacle: str | None = None  # the first that it has seen

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or it would import the compiler, which takes seconds


class CaptureTrial(_Watch):
    """Finds what no CUDA graph can hold in code that runs on a GPU: any exchange with the host."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        try:
            self.obstacle = self.obstacle or _exchange_with_host(func, args, kwargs, result)
        except Exception as error:  # which must not break off an update halfway
            self.obstacle = broken_by("its trial", error)
        return result


def _exchange_with_host(func: Any, args: Any, kwargs: Any, result: Any) -> str | None:
    tensors = [one for one in tree_leaves((args, kwargs, result)) if isinstance(one, Tensor)]
    on_host = [one for one in tensors if one.is_cpu and one.numel()]
    if func is _aten.lift_fresh.default and (result.dim() or not result.is_cpu):
        return "the code makes a tensor from Python's values"
    if len(on_host) == len(tensors):
        return None
    if _reads_values(func, args):
        return f"the code reads a tensor's values ({func})"
    # A scalar on the host is passed to most kernels by value.
    copies = func in (_aten._to_copy.default, _aten.copy_.default)
    if any(copies or one.dim() for one in on_host):
        return f"the code moves a tensor between the host and the device ({func})"
    return None


class Recorder(_Watch):
    """Notes the calls that repeat each kernel on a CPU, while its results fit into `room` bytes."""

    def __init__(self, room: int) -> None:
        super().__init__()
        self.room = room
        self.calls: list[Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.lift_fresh.default:  # a constant, which the function may go on to change
            func = _aten.clone.default
        if self.obstacle:
            return func(*args, **(kwargs or {}))
        given = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if _reads_values(func, args):
            self.obstacle = f"the code reads a tensor's values ({func})"
        elif torch.Tag.inplace_view not in func.tags:
            results = tree_map_only(Tensor, Tensor.detach, tree_leaves(result))
            self._note(func, given[0], given[1], results)
        if self.room <= 0:
            self.obstacle = "the results are too large to gain from a tape"
        if self.obstacle:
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
