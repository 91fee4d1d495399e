"""A run's fork servers, and what they import ahead.

This module imports no large library, so a command can start them before its own imports.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from ..processes.forks import Forks

WITHOUT_TORCH = (
    "qtroupe.launch.role_process",
    "qtroupe.replay.role",
    "qtroupe.actors.role",
    "qtroupe.launch.preflight.preflight",
    "qtroupe.envs.pool.workers",
)
WITH_TORCH = (
    "qtroupe.launch.preflight.trial",
    "qtroupe.agents.algorithms.q_learning",
    "qtroupe.learner.role",
    "qtroupe.launch.demonstration_table",
)
_open: ContextVar[Forks | None] = ContextVar("forks", default=None)


@contextlib.contextmanager
def open_forks(start: bool = True) -> Iterator[Forks]:
    """The fork servers of an enclosing block, or else new ones. With `start`, they import now."""
    with contextlib.ExitStack() as cleanup:
        if (forks := _open.get()) is None:
            forks = cleanup.enter_context(contextlib.closing(Forks(WITHOUT_TORCH, WITH_TORCH)))
            cleanup.callback(_open.reset, _open.set(forks))
        if start:
            forks.is_ready()
        yield forks
