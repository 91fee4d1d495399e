"""Moving to `core/fitting.py`."""

from ..core.fitting import misfit

__all__ = ["misfit"]
