"""Tells an actor's environments how far the run is."""

import time
from collections.abc import Callable

from ..envs.batched import BatchedEnvs

_SECONDS = 0.8  # heartbeats round it up to about one


class Curriculum:
    """Passes the run's total on: at once, so that first episodes have it too, and then when called.

    Unless it is `timed`, it passes on every change, as an inline run must not depend on the clock.
    """

    def __init__(self, envs: BatchedEnvs, env_steps: Callable[[], int], timed: bool) -> None:
        self._envs, self._env_steps, self._pause = envs, env_steps, _SECONDS * timed
        self._told, self._due_at = -1, 0.0
        self()

    def __call__(self) -> None:
        if (env_steps := self._env_steps()) > self._told and time.monotonic() >= self._due_at:
            self._envs.set_progress(env_steps)
            self._told, self._due_at = env_steps, time.monotonic() + self._pause
