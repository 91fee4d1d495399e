"""A pool behind the batched interface. One buffer steps while the other is used."""

import contextlib
from collections import deque
from collections.abc import Iterator

import numpy as np

from ...core.errors import ConfigError, CrashError
from ...core.figures import Figures
from ...core.spec import EnvSpec
from ...core.trees import Tree
from ..batched import BatchedEnvs, Options, Seeds, Step, blame_environment
from ..serial import FIRST
from ..tallies import Rules
from .env_pool import EnvPool
from .workers import EnvPoolError


class PooledEnvs(BatchedEnvs):
    """An `EnvPool` as `BatchedEnvs`. Each `Step` covers one buffer, and buffers take turns."""

    def __init__(
        self, env_id: str, pool: EnvPool, spec: EnvSpec, rules: Rules | None = None
    ) -> None:
        if pool.shared.final:
            raise ConfigError("the pool should reset in next-step mode, which is its default")
        self.count, self.time_limit = pool.num_envs, pool.time_limit
        self._id, self._pool, self._spec = env_id, pool, spec
        self._pending: deque[tuple[int, np.ndarray]] = deque()
        self._buffer = 0
        with self._translating_errors():
            pool.ask("keep_figures", dict(rules or {}))

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        with self._translating_errors():
            self._pool.begin_reset(seed, options)
            self._pool.group.figures.clear()
            everyone = np.arange(self.count)
            self._pending = deque(enumerate(everyone[envs] for envs in self._pool.buffers))
            return self._next()

    def step(self, envs: np.ndarray, actions: Tree) -> Step:
        """Starts a step of the buffer last returned, and waits for the one that is due next."""
        with self._translating_errors():
            if len(envs):
                shared = self._pool.shared
                shared.moving[self._pool.buffers[self._buffer]] = False
                shared.moving[envs] = True
                for leaf in self._spec.action_space.leaves:
                    shared.actions[leaf.path][envs] = leaf.to_env(leaf.of(actions)[:, 0])
                self._pool.begin_step(self._buffer)
                self._pending.append((self._buffer, envs))
            return self._next()

    def figures(self, envs: list[int]) -> list[Figures]:
        if (self._pool.shared.latest.status[envs] > FIRST).all():
            return [self._pool.group.figures.pop(index, {}) for index in envs]
        with self._translating_errors():  # some were cut, which their workers cannot know
            so_far = self._pool.ask("figures")
        return [so_far[index] for index in envs]

    def set_progress(self, env_steps: int) -> None:
        self._pool.shared.progress[0] = env_steps + 1

    @property
    def cpu_seconds(self) -> float:
        """The CPU time that the workers have used so far."""
        return float(self._pool.shared.cpu_seconds.sum())

    def close(self) -> None:
        self._pool.close()

    def _next(self) -> Step:
        """Waits for the oldest buffer under way, and copies its results into a `Step`."""
        self._buffer, envs = self._pending.popleft()
        group = self._pool.group
        if self._buffer in group.pending or group.closed:  # unless `figures` had to wait for it
            group.finish(self._buffer)
        return self._pool.shared.latest.step_of(self._id, self._spec, envs)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Names the environment in errors, and makes a killed worker a restartable CrashError."""
        try:
            with blame_environment(self._id):
                yield
        except EnvPoolError as error:
            if error.killed:  # it hung, crashed or was killed, as an actor itself may
                raise CrashError(f"{self._id}: {error}") from None
            raise EnvPoolError(f"{self._id}: {error}", error.env) from None
