"""Python's plain values, arrays and tensors as JSON beside named arrays, with no pickle."""

import collections
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.experience import Arrays

_SCALARS = (type(None), bool, int, float, str)
_MAPPINGS = (dict, collections.Counter, collections.OrderedDict, collections.defaultdict)
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (*_SCALARS, *_MAPPINGS, list, tuple, set, collections.deque)
}


class NotPlainError(Exception):
    """A value is of a kind that only a pickle could hold."""


def encode(value: Any, arrays: Arrays) -> Any:
    """A scalar as itself, and any other value as `[kind, contents, detail]`. Adds to `arrays`."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is bytes:
        return ["bytes", value.hex(), None]
    if kind in (Tensor, np.ndarray) or isinstance(value, np.generic):
        try:
            array = np.array(value.numpy(force=True) if isinstance(value, Tensor) else value)
        except (TypeError, RuntimeError) as error:  # as for bfloat16, or a sparse tensor
            raise NotPlainError from error
        if array.dtype.kind not in "biuf":
            raise NotPlainError
        arrays[name := str(len(arrays))] = array
        if isinstance(value, Tensor):
            return ["tensor", name, value.is_cpu]
        return ["array", name, kind is np.ndarray]
    if kind not in _KINDS.values():
        raise NotPlainError
    detail = getattr(value, "maxlen", None)
    if factory := getattr(value, "default_factory", None):
        if factory not in _KINDS.values():
            raise NotPlainError
        detail = factory.__name__
    items = value.items() if kind in _MAPPINGS else value
    return [kind.__name__, [encode(one, arrays) for one in items], detail]


def decode(encoded: Any, arrays: Arrays, device: torch.device) -> Any:
    """The inverse of `encode`. A tensor that was not on the CPU goes to `device`."""
    if not isinstance(encoded, list):
        return encoded
    kind, contents, detail = encoded
    if kind == "bytes":
        return bytes.fromhex(contents)
    if kind == "tensor":
        return torch.tensor(arrays[contents], device="cpu" if detail else device)
    if kind == "array":
        return arrays[contents].copy() if detail else arrays[contents][()]
    items = [decode(one, arrays, device) for one in contents]
    if kind == "deque":
        return collections.deque(items, detail)
    if kind == "defaultdict":
        return collections.defaultdict(_KINDS.get(detail), items)
    return _KINDS[kind](dict(items) if _KINDS[kind] in _MAPPINGS else items)


def overwrite(old: Any, new: Any) -> Any:
    """`new`, written into `old` where it fits, since other names may refer to that."""
    if type(old) is not type(new):
        return new
    if isinstance(old, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
        if not old.is_contiguous():  # an expanded one cannot be written to
            return new.to(old.device)
        old.detach().copy_(new)
    elif isinstance(old, list):
        old[:] = [*map(overwrite, old, new), *new[len(old) :]]
    elif isinstance(old, dict):
        merged = {key: overwrite(old.get(key), one) for key, one in new.items()}
        old.clear()
        old.update(merged)
    else:
        return new
    return old
