"""Networks, TD equations, the two algorithms and the policy file."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .policy import Decision, Policy, load_policy

__all__ = ["Decision", "Policy", "load_policy"]


def __getattr__(name: str) -> Any:
    """Late, so that roles which need only the equations or the file format never import torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import policy

    return getattr(policy, name)
