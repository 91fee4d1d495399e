"""NumPy arrays as tensors, and a module's weights as NumPy arrays."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ..core.experience import Arrays

Tensors = dict[str, Tensor]
CPU = torch.device("cpu")
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def indexable(dtype: torch.dtype) -> torch.dtype:
    """A dtype of the same width that torch can gather and scatter. A cast back loses nothing."""
    return _SIGNED.get(dtype, dtype)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    narrows = tensor.dtype == torch.float64 and not has_float64(device)
    return (tensor.float() if narrows else tensor).to(device)


def to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    # A frame from the wire may start at any address, and torch assumes alignment.
    if not (array.flags.aligned and array.flags.writeable):
        array = array.copy()
    tensor = torch.from_numpy(array)
    return tensor if device is CPU else to_device(tensor, device)


def to_tensors(arrays: Arrays, device: torch.device) -> Tensors:
    return {name: to_tensor(array, device) for name, array in arrays.items()}


def to_arrays(tensors: Tensors) -> Arrays:
    """Copies in C order, as files and other processes expect them."""
    plain = {"copy": True, "memory_format": torch.contiguous_format}
    return {name: one.detach().to(CPU, **plain).numpy() for name, one in tensors.items()}


def export_weights(module: nn.Module) -> Arrays:
    return to_arrays(module.state_dict())


def agree(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors are equal, but for sums that were taken in another order."""
    alike = one.shape == other.shape and one.dtype == other.dtype
    return alike and (
        torch.equal(one, other) or torch.allclose(one, other, 1e-5, 1e-7, equal_nan=True)
    )


def span(tensor: Tensor) -> Tensor:
    """The memory under a view, flat. Overlapping frame stacks are moved once, not once each."""
    length = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((length if tensor.numel() else 0,), (1,))


def moved(tensor: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """The same view of a copy."""
    return move(span(tensor)).as_strided(tensor.shape, tensor.stride())
