"""Finds the methods of a user's subclass that override nothing and that nothing calls.

Python would accept a misspelt override, and silently never run it.
"""

import difflib
import dis
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

_NEAR = 0.75  # difflib's ratio, from which a name counts as a misspelt hook
_COMMON_METHODS = {*dir(dict), *dir(Tensor)}  # whose mention says nothing about a namesake


def stray_names(cls: type) -> Iterator[tuple[str, str | None]]:
    """The public names of `cls` that are no hooks and seem unused, each with any hook like it."""
    classes = cls.__mro__[:-1]
    users = [one for one in classes if not one.__module__.startswith(("qtroupe.", "torch."))]
    ours = [one for one in classes if one.__module__.startswith("qtroupe.")]
    hooks = {name for one in ours for name in vars(one) if not name.startswith("_")}
    defined = dict.fromkeys(name for one in users for name in vars(one))
    on_self = {name for code in _code_of(users) for name in _read_from_self(code)}
    beside = [one for user in users for one in _defined_beside(user)]
    mentioned = {
        name
        for code in _code_of([*users, *beside])
        for name in code.co_names
        if name != code.co_name
    }
    used = on_self | (mentioned - _COMMON_METHODS)
    # Torch calls its own methods, but nothing calls an algorithm as a module.
    torchs = set(dir(nn.Module)) - {"forward"} if issubclass(cls, nn.Module) else set()
    for name in defined:
        if name.startswith("_") or name in hooks or name in used or name in torchs:
            continue
        if near := difflib.get_close_matches(name, sorted(hooks - defined.keys()), 1, _NEAR):
            yield name, near[0]
        elif name not in mentioned and inspect.isroutine(getattr(cls, name)):
            yield name, None


def _defined_beside(cls: type) -> list[Any]:
    """The classes and functions of its module."""
    things = vars(sys.modules[cls.__module__]).values() if cls.__module__ in sys.modules else []
    own = [one for one in things if inspect.isclass(one) or inspect.isfunction(one)]
    return [one for one in own if one.__module__ == cls.__module__]


def _code_of(things: Iterable[Any]) -> Iterator[CodeType]:
    """The code of these functions and classes, with that of the functions inside it."""
    for thing in things:
        if isinstance(thing, CodeType):
            yield thing
            yield from _code_of(one for one in thing.co_consts if isinstance(one, CodeType))
        elif inspect.isclass(thing):
            yield from _code_of(one for one in vars(thing).values() if not inspect.isclass(one))
        else:  # perhaps a property, a cached one, or a decorated function
            function = getattr(thing, "fget", None) or getattr(thing, "func", thing)
            if inspect.isfunction(function := inspect.unwrap(function)):
                yield from _code_of([function.__code__])


def _read_from_self(code: CodeType) -> Iterator[str]:
    for before, after in itertools.pairwise(dis.get_instructions(code)):
        # From Python 3.13, one instruction may load two variables.
        loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        if loaded in (("self",), ("cls",)) and after.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield after.argval
