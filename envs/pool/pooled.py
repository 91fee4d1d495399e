"""A pool behind the batched interface. One buffer steps while the other is used."""

import contextlib
from collections import deque
from collections.abc import Iterator

import numpy as np

from ...core.errors import BadValueError, ConfigError, CrashError
from ...core.figures import Figures
from ...core.spec import MASK, EnvSpec
from ...core.trees import Tree, at_rows, subtree
from ..batched import BatchedEnvs, Options, Seeds, Step, blame_environment, check_step
from ..masks import late_mask
from ..rewards import METERED
from ..tallies import Rules
from .env_pool import EnvPool
from .workers import EnvPoolError

_NOBODY = np.zeros(0, bool)


class PooledEnvs(BatchedEnvs):
    """An `EnvPool` as `BatchedEnvs`. Each `Step` covers one buffer, and buffers take turns."""

    def __init__(
        self, env_id: str, pool: EnvPool, spec: EnvSpec, rules: Rules | None = None
    ) -> None:
        if pool.shared.final:
            raise ConfigError("the pool should reset in next-step mode, which is its default")
        self.count, self.time_limit = pool.num_envs, pool.time_limit
        self._id, self._pool, self._spec = env_id, pool, spec
        observed = pool.shared.latest
        self._arrays = {leaf.path: array for leaf, array in observed.observation}
        self._info = {leaf.path: (array, given) for leaf, array, given in observed.info}
        self._ended = np.zeros(self.count, bool)
        self._pending: deque[tuple[int, np.ndarray]] = deque()
        self._buffer = 0
        with self._translating_errors():
            pool.ask_figures(dict(rules or {}))

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        with self._translating_errors():
            self._pool.begin_reset(seed, options)
            self._pool.ended_figures.clear()
            self._ended[:] = True
            everyone = np.arange(self.count)
            self._pending = deque(enumerate(everyone[envs] for envs in self._pool.buffers))
            return self._next()

    def step(self, envs: np.ndarray, actions: Tree) -> Step:
        """Starts a step of the buffer last returned, and waits for the one that is due next."""
        with self._translating_errors():
            if len(envs):
                shared = self._pool.shared
                shared.skipped[self._pool.buffers[self._buffer]] = True
                shared.skipped[envs] = False
                leaves = self._spec.action_space.leaves
                for leaf, (_, array) in zip(leaves, shared.actions, strict=True):
                    array[envs] = leaf.to_env(leaf.of(actions)[:, 0])
                self._pool.begin_step(self._buffer)
                self._pending.append((self._buffer, envs))
            return self._next()

    def figures(self, envs: list[int]) -> list[Figures]:
        if self._ended[envs].all():
            return [self._pool.ended_figures.pop(index, {}) for index in envs]
        with self._translating_errors():  # some were cut, which their workers cannot know
            so_far = self._pool.ask_figures()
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
        if self._pool.is_pending(self._buffer):  # unless `figures` had to wait for it
            self._pool.finish(self._buffer)
        shared, spec = self._pool.shared, self._spec
        observation = {leaf.name: self._arrays[leaf.path][envs, None] for leaf in spec.leaves}
        if spec.mask_source == "observation":
            masks = at_rows(subtree(self._arrays, spec.mask_key), envs)
            observation[MASK] = spec.read_mask(masks, (len(envs),))[:, None]
        elif spec.mask_source:
            if spec.action_tree and shared.unread_masks.any():
                raise BadValueError("its mask is unreadable (see the warning). Or use mask=None.")
            masks, given = self._info[MASK,]
            legal = spec.read_mask(masks[envs], (len(envs),)) | ~given[envs, None]
            observation[MASK] = legal[:, None]
        elif spec.detects_masks and np.count_nonzero(self._info[MASK,][1]):
            raise late_mask(self._id)
        terminated, first = shared.terminated[envs], self._ended[envs]
        self._ended[envs] = last = terminated | shared.truncated[envs]
        values, given = self._info.get((METERED,), (None, _NOBODY))
        metered = values[envs] * given[envs, None] if np.count_nonzero(given) else None  # pyright: ignore
        rewards = shared.rewards[envs, None]
        step = Step(envs, observation, rewards, first, last, terminated, metered=metered)
        return check_step(step, spec)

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
