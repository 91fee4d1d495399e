"""Whole episodes from the user's environments and policy."""

import dataclasses
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import gymnasium as gym
import numpy as np

from ..core.errors import ConfigError, RunError
from ..envs.batched import Options, Seeds, per_env_seeds
from ..envs.copies import innermost
from ..envs.masks import AUTO
from ..envs.pool.env_pool import EnvPool
from ..envs.pool.pooled import PooledEnvs
from ..envs.serial import SerialEnvs
from ..envs.spaces import describe_spaces
from .episodes import Choice, EpisodePolicy, Episodes, Turn  # noqa: F401
from .greedy import EpsilonGreedy
from .recording import RecordingLoop
from .rounds import EpisodeStarts

_NAME = "the collector"
_DEFAULT_MAX_STEPS = 100_000


class EpisodeCollector:
    """Collects one whole episode from each environment. Closing it closes them.

    envs: an `EnvPool`, or a list of Gymnasium environments to step in this process.
    policy: takes a `Turn` and returns a `Choice`.
    max_steps: where episodes are cut. The default is their time limit, or else 100,000.
    metrics: the figures from `info` that are a `sum` or a `mean` over steps, as in `env.metrics`.
    """

    def __init__(
        self,
        envs: EnvPool | Sequence[gym.Env],
        policy: EpisodePolicy,
        max_steps: int | None = None,
        metrics: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(envs, EnvPool):
            spaces = envs.plan.observation_space, envs.plan.action_space
        elif isinstance(envs, Sequence) and envs and all(isinstance(e, gym.Env) for e in envs):
            spaces = envs[0].observation_space, envs[0].action_space
            if len({id(innermost(one)) for one in envs}) < len(envs):
                raise ConfigError(
                    "envs: the list holds one environment twice, perhaps in other wrappers"
                )
        else:
            raise ConfigError("envs: should be an EnvPool or a list of Gymnasium environments")
        if not callable(policy):
            raise ConfigError("policy: should be callable. Wrap a trained one in EpsilonGreedy.")
        if max_steps is not None and max_steps < 1:
            raise ConfigError("max_steps: should be 1 or more")
        self._rules = rules = dict(metrics or {})
        if not all(type(name) is str and rules[name] in ("last", "sum", "mean") for name in rules):
            raise ConfigError("metrics: should give each name one of last, sum and mean")
        wanted = policy.mask if isinstance(policy, EpsilonGreedy) else AUTO
        mask = envs.plan.mask if isinstance(envs, EnvPool) else wanted
        if mask in (AUTO, None) and wanted != AUTO:
            raise ConfigError(
                f"envs: the policy was trained with a mask, so make the pool with mask={wanted!r}"
            )
        spec = describe_spaces(_NAME, *spaces, mask, scaled=False)
        if spec.action_space.flags:
            spec = dataclasses.replace(spec, mask_source=spec.mask_source or "info")
        self._spec = spec
        self._envs = (
            PooledEnvs(_NAME, envs, spec, rules)
            if isinstance(envs, EnvPool)
            else SerialEnvs(_NAME, envs, spec, mask, rules)
        )
        self._policy = policy
        self._max_steps = max_steps or self._envs.time_limit or _DEFAULT_MAX_STEPS
        self._background = ThreadPoolExecutor(1, "collector")
        self._started: Future[Episodes] | None = None
        self._closing = threading.Event()

    def collect(
        self,
        seeds: Seeds = None,
        options: Options = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Episodes:
        """Plays one round. Each argument has a value for each episode, or one for all.

        One seed counts up. A shorter list of seeds than of environments gives fewer episodes.
        """
        return self._play(self._round(seeds, options, settings))

    def start(
        self,
        seeds: Seeds = None,
        options: Options = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Starts `collect` in a thread. The policy is that thread's until `fetch` has returned."""
        self._started = self._background.submit(
            self._play, self._round(seeds, options, settings), threading.main_thread()
        )

    def fetch(self, timeout: float | None = None) -> Episodes | None:
        """What `start` collected, or None if it takes longer than `timeout`. Raises its errors."""
        started = self._started
        if started is None:
            raise RuntimeError("no collection is under way: call start first")
        try:
            started.exception(timeout)
        except TimeoutError:
            return None
        self._started = None
        return started.result()

    def load(self, weights: Any) -> None:
        """Passes weights to the policy's `load`, between collections so that no episode has two."""
        self._check_idle()
        self._policy.load(weights)  # pyright: ignore[reportAttributeAccessIssue]

    def close(self) -> None:
        self._closing.set()
        if isinstance(self._envs, SerialEnvs):  # not under a step. A pool interrupts its own.
            self._background.shutdown()
        self._envs.close()
        self._background.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_idle(self) -> None:
        if self._closing.is_set():
            raise RunError("the collector is closed")
        if self._started:
            raise RuntimeError("a collection is under way: call fetch first")

    def _round(
        self, seeds: Any, options: Options, settings: Mapping[str, Any] | None
    ) -> RecordingLoop:
        self._check_idle()
        count = len(seeds) if np.ndim(seeds) else self._envs.count
        if not 1 <= count <= self._envs.count:
            raise ValueError(f"got {count} seeds for {self._envs.count} environments")
        each = {name: np.array(value) for name, value in (settings or {}).items()}
        each = {name: one if one.ndim else np.full(count, one) for name, one in each.items()}
        for name, values in each.items():
            if len(values) != count:
                raise ValueError(
                    f"settings[{name!r}] has {len(values)} values for {count} episodes"
                )
        starts = EpisodeStarts(*per_env_seeds(seeds, options, count), each)
        return RecordingLoop(
            self._envs, self._spec, self._policy, starts, self._max_steps, [*self._rules]
        )

    def _play(self, one: RecordingLoop, owner: threading.Thread | None = None) -> Episodes:
        work = one.play()
        try:
            # An interpreter that exits waits for our thread.
            while not self._closing.is_set() and (owner is None or owner.is_alive()):
                next(work)
        except StopIteration as done:
            return done.value
        raise RunError("the collector is closed")
