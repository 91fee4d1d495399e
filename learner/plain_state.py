"""The state of a user's algorithm that lies outside its weights and buffers, for checkpoints.

That is its plain attributes, such as a counter, its schedulers, and its optimisers' `param_groups`.
Only what training has changed is kept, so all other values follow the config and the code.
"""

import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..agents.optimizers import SCHEDULED, Optimizer
from ..core.experience import Arrays
from ..storage.archive import Archive
from .plain_values import NotPlainError, decode, encode, overwrite

_KEPT_ELSEWHERE = {*vars(nn.Module()), "updates"}
_log = logging.getLogger(__name__)


class _Holder(NamedTuple):
    """Something with named values."""

    name: str
    values: Mapping[str, Any]
    write: Callable[[dict[str, Any]], Any]


class PlainState:
    """Exports and restores that state. Make it before the first update."""

    def __init__(
        self, algorithm: nn.Module, optimizers: dict[str, Optimizer], device: torch.device
    ) -> None:
        self._algorithm, self._optimizers, self._device = algorithm, optimizers, device
        self._first: dict[str, dict[str, str | None]] = {
            holder.name: {key: _digest(value) for key, value in holder.values.items()}
            for holder in self._holders()
        }
        self._warned: set[str] = set()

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
                if changed and name not in self._warned:
                    self._warned.add(name)
                    _log.warning(
                        "no checkpoint keeps %s.%s, since it cannot keep %s. Make that in "
                        "setup_learner, or use register_buffer.",
                        *(name, changed[0], made[0]),
                    )
            elif changed:
                facts[name] = {
                    key: [first.get(key), encode(values[key], arrays)] for key in changed
                }
        return Archive(facts, arrays)

    def load(self, state: Archive) -> None:
        """A value that now starts from another number, such as a new `learner.lr`, stays new."""
        for name, values, write in list(self._holders()):
            changes = {
                key: overwrite(values.get(key), decode(encoded, state.arrays, self._device))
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
                yield _Holder(f"optimizers.{name}.{index}", values, group.update)
        for name, module in self._algorithm.named_modules(prefix="algorithm"):
            kinds = type(module).__mro__[: 1 if module is self._algorithm else None]
            if not (any(map(_is_ours, kinds)) or type(module).__module__.startswith("torch.")):
                yield (holder := _attributes(name, module, _KEPT_ELSEWHERE))
                yield from _objects(name, holder.values)


def _attributes(name: str, owner: Any, left_out: set[str]) -> _Holder:
    values = {
        key: value
        for key, value in vars(owner).items()
        if key not in left_out
        and not isinstance(getattr(type(owner), key, None), functools.cached_property)
    }
    return _Holder(name, values, vars(owner).update)


def _objects(name: str, values: Mapping[Any, Any], depth: int = 2) -> Iterator[_Holder]:
    """Those with a `state_dict`, and those that hold only plain values, as a running mean does."""
    for key, one in values.items():
        place = f"{name}.{key}"
        if isinstance(one, nn.Module | torch.optim.Optimizer | Tensor | type) or _is_ours(
            type(one)
        ):
            continue
        if hasattr(one, "state_dict") and hasattr(one, "load_state_dict"):
            if isinstance(state := one.state_dict(), dict):
                yield _Holder(place, state, lambda new, a=one, b=state: a.load_state_dict(b | new))
        elif isinstance(one, dict | list | tuple):
            if depth:
                inner = one if isinstance(one, dict) else dict(enumerate(one))
                yield from _objects(place, inner, depth - 1)
        elif getattr(one, "__dict__", None) and all(map(_digest, vars(one).values())):
            yield _attributes(place, one, set())


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("qtroupe.")


def _digest(value: Any) -> str | None:
    """A hash of a plain value, and None for any other."""
    arrays: Arrays = {}
    try:
        digest = hashlib.sha256(json.dumps(encode(value, arrays)).encode())
    except (NotPlainError, RecursionError):
        return None
    for array in arrays.values():
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]
