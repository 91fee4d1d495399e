"""Tells a function that may remember earlier calls, such as a PID controller, from a pure rule."""

import dis
import inspect
import numbers
import types
from typing import Any

_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_CONSTANT = type(None) | numbers.Number | str | bytes | frozenset | range
_CODE = type | types.ModuleType | types.BuiltinFunctionType


def may_remember(thing: Any, seen: frozenset[Any] = frozenset()) -> bool:
    """False for a function that assigns only to its own variables, and reaches nothing mutable."""
    if isinstance(thing, tuple):
        return any(may_remember(one, seen) for one in thing)
    if not isinstance(thing, types.FunctionType):
        return not isinstance(thing, _CONSTANT | _CODE)
    if thing in seen:
        return False
    for one in dis.get_instructions(thing):
        if one.opname in _STORES and one.argval not in thing.__code__.co_cellvars:
            return True
    outer = inspect.getclosurevars(thing)
    reached = outer.globals, outer.nonlocals, thing.__kwdefaults__ or {}, vars(thing)
    values = (*(one for many in reached for one in many.values()), thing.__defaults__)
    return may_remember(values, seen | {thing})
