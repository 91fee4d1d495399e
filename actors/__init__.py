"""The actor, inference and relay roles, and the public classes that play or serve a policy."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..evaluation.collector import Choice, EpisodeCollector, Episodes, EpsilonGreedy, Turn
    from .serving import Answer, InferenceClient, InferenceServer

__all__ = ["Choice", "EpisodeCollector", "Episodes", "EpsilonGreedy", "Turn"]
__all__ += ["Answer", "InferenceClient", "InferenceServer"]


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that the roles start without them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = (
        ".serving" if name == "Answer" or name.startswith("Inference") else "..evaluation.collector"
    )
    return getattr(importlib.import_module(home, __name__), name)
