"""Starting and restarting runs: `train`, `resume`, inline, role processes, Slurm and sweeps."""

from typing import TYPE_CHECKING, Any

from ..core.errors import ConfigError, RunError

if TYPE_CHECKING:
    from .training import Summary, resume, train

__all__ = ["ConfigError", "RunError", "Summary", "resume", "train"]


def __getattr__(name: str) -> Any:
    """Late, so that a role can budget its threads before NumPy starts them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import training

    return getattr(training, name)
