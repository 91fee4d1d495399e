"""Finds whoever in an environment wants to be told the run's steps."""

from collections.abc import Callable, Iterable
from typing import Any

Listener = Callable[[int], object]


def progress_listeners(envs: Iterable[Any]) -> list[Listener]:
    """The `set_progress` of each environment, and of each wrapper around it, that has one."""
    listeners = []
    for layer in envs:
        own = getattr(layer, "__dict__", {})  # and no `__getattr__`, which would ask the next layer
        if "set_progress" in own or hasattr(type(layer), "set_progress"):
            listeners.append(layer.set_progress)
        # As Gymnasium's and PettingZoo's wrappers and vectors keep what they wrap.
        inner = [own.get("env"), own.get("aec_env")]
        inner += own["envs"] if isinstance(own.get("envs"), list) else []
        listeners += progress_listeners(
            one for one in inner if one is not layer and hasattr(one, "step")
        )
    return listeners
