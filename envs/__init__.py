"""Any environment behind one batched interface, and the shared-memory pool."""

from .pool.env_pool import EnvPool
from .pool.workers import EnvPoolError

__all__ = ["EnvPool", "EnvPoolError"]
