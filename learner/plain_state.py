"""The state of a user's algorithm that lies outside its weights and buffers, for checkpoints.

That is its plain attributes, such as a counter, its schedulers, and its optimisers' `param_groups`.
Only what training has changed is kept, so all other values follow the config and the code.
"""

import collections
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..agents.optimizers import SCHEDULED, Optimizer
from ..core.experience import Arrays
from ..storage.archive import Archive

_SCALARS = (type(None), bool, int, float, str)
_MAPPINGS = (dict, collections.Counter, collections.OrderedDict, collections.defaultdict)
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (*_SCALARS, *_MAPPINGS, list, tuple, set, collections.deque)
}
_KEPT_ELSEWHERE = {*vars(nn.Module()), "updates", "progress"}
_log = logging.getLogger(__name__)

# Something with named values: its own name, the values, and a function that changes some.
_Holder = tuple[str, Mapping[str, Any], Callable[[dict[str, Any]], Any]]


class PlainState:
    """Exports and restores that state. Make it before the first update."""

    def __init__(
        self, algorithm: nn.Module, optimizers: dict[str, Optimizer], device: torch.device
    ) -> None:
        self._algorithm, self._optimizers, self._device = algorithm, optimizers, device
        self._first = {
            name: {key: _digest(value) for key, value in values.items()}
            for name, values, _ in self._holders()
        }
        self._warn_once = functools.cache(_log.warning)

    def export(self) -> Archive:
        facts: dict[str, Any] = {}
        arrays: Arrays = {}
        for name, values, _ in self._holders():
            if (first := self._first.get(name)) is None:
                continue
            now = {key: _digest(value) for key, value in values.items()}
            changed = [key for key, digest in now.items() if digest and digest != first.get(key)]
            were_plain = [key for key in now if first.get(key, True)]  # or were not there
            # A flag may say that such an object has been made, so neither is kept.
            if made := [key for key in were_plain if not (now[key] or _is_ours(type(values[key])))]:
                if changed:
                    self._warn_once(
                        f"no checkpoint keeps {name}.{changed[0]}, since it cannot keep {made[0]}. "
                        "Make that in setup_learner, or use register_buffer."
                    )
            elif changed:
                facts[name] = {
                    key: [first.get(key), _encode(values[key], arrays)] for key in changed
                }
        return Archive(facts, arrays)

    def load(self, state: Archive) -> None:
        """A value that now starts from another number, such as a new `learner.lr`, stays new."""
        for name, values, write in list(self._holders()):
            changes = {
                key: _overwrite(values.get(key), _decode(encoded, state.arrays, self._device))
                for key, (start, encoded) in state.facts.get(name, {}).items()
                if start == self._first.get(name, {}).get(key)
                or isinstance(values.get(key), Tensor | np.ndarray)  # which may start at random
            }
            if changes:
                write(changes)

    def _holders(self) -> Iterator[_Holder]:
        for name, optimizer in self._optimizers.items():
            groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else []
            for index, group in enumerate(groups):
                left_out = ("params", "lr") if group.get(SCHEDULED) else ("params",)
                values = {key: one for key, one in group.items() if key not in left_out}
                yield f"optimizers.{name}.{index}", values, group.update
        for name, module in self._algorithm.named_modules(prefix="algorithm"):
            kinds = type(module).__mro__[: 1 if module is self._algorithm else None]
            if not (any(map(_is_ours, kinds)) or type(module).__module__.startswith("torch.")):
                values = _attributes(module, _KEPT_ELSEWHERE)
                yield name, values, vars(module).update
                yield from _objects(name, values)


def _attributes(owner: Any, left_out: set[str]) -> dict[str, Any]:
    return {
        key: value
        for key, value in vars(owner).items()
        if key not in left_out
        and not isinstance(getattr(type(owner), key, None), functools.cached_property)
    }


def _objects(name: str, values: Mapping[Any, Any], depth: int = 2) -> Iterator[_Holder]:
    """Those with a `state_dict`, and those that hold only plain values, as a running mean does."""
    for key, one in values.items():
        place, kind = f"{name}.{key}", type(one)
        if isinstance(one, nn.Module | torch.optim.Optimizer | Tensor | type) or _is_ours(kind):
            continue
        if hasattr(one, "state_dict") and hasattr(one, "load_state_dict"):
            if isinstance(state := one.state_dict(), dict):
                yield place, state, lambda new, a=one, b=state: a.load_state_dict(b | new)
        elif isinstance(one, dict | list | tuple):
            if depth:
                inner = one if isinstance(one, dict) else dict(enumerate(one))
                yield from _objects(place, inner, depth - 1)
        elif getattr(one, "__dict__", None) and all(map(_digest, vars(one).values())):
            yield place, _attributes(one, set()), vars(one).update


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("qtroupe.")


def _digest(value: Any) -> str | None:
    """A hash of a plain value, and None for any other."""
    arrays: Arrays = {}
    try:
        digest = hashlib.sha256(json.dumps(_encode(value, arrays)).encode())
    except (TypeError, RuntimeError):  # as for bfloat16, a sparse tensor or a circle
        return None
    for array in arrays.values():
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def _encode(value: Any, arrays: Arrays) -> Any:
    """A scalar as itself, and any other value as `[kind, contents, detail]`. Adds to `arrays`.

    Raises TypeError for what only a pickle could hold.
    """
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is bytes:
        return ["bytes", value.hex(), None]
    if kind in (Tensor, np.ndarray) or isinstance(value, np.generic):
        array = np.array(value.numpy(force=True) if isinstance(value, Tensor) else value)
        if array.dtype.kind not in "biuf":
            raise TypeError
        arrays[name := str(len(arrays))] = array
        if isinstance(value, Tensor):
            return ["tensor", name, value.is_cpu]
        return ["array", name, kind is np.ndarray]
    factory = getattr(value, "default_factory", None) if kind in _MAPPINGS else None
    if kind not in _KINDS.values() or factory not in (None, *_KINDS.values()):
        raise TypeError
    detail = factory.__name__ if factory else getattr(value, "maxlen", None)
    items = value.items() if kind in _MAPPINGS else value
    return [kind.__name__, [_encode(one, arrays) for one in items], detail]


def _decode(encoded: Any, arrays: Arrays, device: torch.device) -> Any:
    """The inverse of `_encode`. A tensor that was not on the CPU goes to `device`."""
    if not isinstance(encoded, list):
        return encoded
    kind, contents, detail = encoded
    if kind == "bytes":
        return bytes.fromhex(contents)
    if kind == "tensor":
        return torch.tensor(arrays[contents], device="cpu" if detail else device)
    if kind == "array":
        return arrays[contents].copy() if detail else arrays[contents][()]
    items = [_decode(one, arrays, device) for one in contents]
    if kind == "deque":
        return collections.deque(items, detail)
    if kind == "defaultdict":
        return collections.defaultdict(_KINDS.get(detail), items)
    return _KINDS[kind](dict(items) if _KINDS[kind] in _MAPPINGS else items)


def _overwrite(old: Any, new: Any) -> Any:
    """`new`, written into `old` where it fits, since other names may refer to that."""
    if type(old) is not type(new):
        return new
    if isinstance(old, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
        if not old.is_contiguous():  # an expanded one cannot be written to
            return new.to(old.device)
        old.detach().copy_(new)
    elif isinstance(old, list):
        old[:] = [*map(_overwrite, old, new), *new[len(old) :]]
    elif isinstance(old, dict):
        merged = {key: _overwrite(old.get(key), one) for key, one in new.items()}
        old.clear()
        old.update(merged)
    else:
        return new
    return old
