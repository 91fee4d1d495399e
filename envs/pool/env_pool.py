"""Environments in worker processes, which write straight into a batch in shared memory."""

import functools
import itertools
import re
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ...core.errors import ConfigError
from ...core.figures import Figures
from ...core.spec import MASK_CHOICES
from ...core.trees import map_tree
from ...processes.machine import usable_cpus
from .. import trees
from ..batched import Options, Seeds, longest_limit, per_env_seeds
from ..copies import Copies
from ..making import find_registration
from ..masks import AUTO, FORMER, SURE
from .channel import MESSAGE, encode
from .shared_arrays import SHARED_FOLDER, ObservationArrays, SharedArrays, SharedLayout
from .workers import (
    CallCommand,
    EnvPoolError,
    FiguresCommand,
    ResetCommand,
    WorkerGroup,
    WorkerReady,
)

EnvFactory = Callable[[], gym.Env]
Result = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]

_in_this_worker = Copies("the pool")


class EnvPool(VectorEnv):
    """A Gymnasium `VectorEnv`, whose buffers can also be stepped apart by `send` and `recv`.

    env: a Gymnasium id, a function that makes an environment, or one function for each.
    num_envs: how many to make from an id or a single function.
    workers: processes. The default is one for each CPU, as far as a buffer has environments.
    buffers: equal groups of environments. One can step while the policy works on another.
    info: the fields of `info` to keep, each with its NumPy dtype, or `(dtype, shape)`.
        The mask of legal actions is always kept, as `action_mask`.
    mask: where that mask is, as in `env.mask`.
    autoreset_mode: as in Gymnasium, next-step or same-step.
    timeout: seconds that a worker may take for a step or a reset. None is for ever.
    global_seed: seeds each worker's `random` and `numpy.random`, for environments that use them.
    pin: where there is a worker for every CPU, keep each on its own.
    """

    def __init__(
        self,
        env: str | EnvFactory | Sequence[EnvFactory],
        num_envs: int | None = None,
        *,
        workers: int | None = None,
        buffers: int = 1,
        info: Mapping[str, Any] | None = None,
        mask: str | None = AUTO,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        timeout: float | None = 60.0,
        global_seed: int | None = None,
        pin: bool = True,
    ) -> None:
        makers = _makers(env, num_envs)
        self.num_envs = count = len(makers)
        if not 1 <= buffers <= min(count, MESSAGE):
            raise ConfigError(f"buffers: should be from 1 to {min(count, MESSAGE)}, not {buffers}")
        if workers is None:
            workers = min(usable_cpus(), count // buffers)
        if not 1 <= workers <= count // buffers:
            raise ConfigError(
                f"workers: should be from 1 to a buffer's {count // buffers} environments"
            )
        mode = AutoresetMode(autoreset_mode)
        if mode == AutoresetMode.DISABLED:
            raise ConfigError("autoreset_mode: a pool always resets by itself")
        if timeout is not None and not 0 < timeout < 1e6:
            raise ConfigError("timeout: should be between 0 and 1e6 seconds, or None")
        if mask not in (None, FORMER, SURE) and not re.fullmatch(MASK_CHOICES, mask):
            raise ConfigError("mask: should be auto, None, info.KEY, observation.KEY or env.NAME")
        fields = _fields(info or {})

        groups = _split(range(count), buffers)
        self.buffers = [slice(group.start, group.stop) for group in groups]
        """Which environments each buffer has."""
        shares = [_split(group, workers) for group in groups]
        self._parts = [[share[worker] for share in shares] for worker in range(workers)]
        self._was_reset = False
        own = [functools.partial(_make_own, make) for make in makers]
        with tempfile.TemporaryFile(dir=SHARED_FOLDER) as memory:
            self._workers = WorkerGroup(memory.fileno(), timeout)
            self._pending = self._workers.pending
            self._finalize = weakref.finalize(self, self._workers.close)
            try:
                ready = self._workers.start(own, self._parts, global_seed)
                if pin:
                    self._workers.pin()
                observations, actions = _common_spaces(ready)
                same_step = mode == AutoresetMode.SAME_STEP
                layout = SharedLayout(
                    observations, actions, fields, count, workers, same_step, mask
                )
                self.shared = SharedArrays(layout, memory.fileno(), allocate=True)
            except BaseException:
                self._workers.close(0)
                raise
        self._workers.current_env = self.shared.current_env
        self.shared.current_env[:] = [parts[0].start for parts in self._parts]
        for worker in range(workers):
            self._workers.send(worker, encode(layout))

        self.plan, self.render_mode = layout, ready[0].render_mode
        self.time_limit = longest_limit([one.time_limit for one in ready])
        self.metadata = ready[0].metadata | {"autoreset_mode": mode}
        self.single_observation_space = trees.without_text(observations)
        self.single_action_space = actions
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(actions, count)
        self._observations = self._tree(self.shared.latest)

    @property
    def pids(self) -> list[int]:
        """The workers' process ids."""
        return self._workers.pids

    def reset(self, *, seed: Seeds = None, options: Options = None) -> tuple[Any, dict[str, Any]]:
        """Resets the environments, giving environment i the seed `seed + i`.

        Seeds and options may also be lists with one for each.
        """
        chosen = self.begin_reset(seed, options)
        self._finish_pending()
        return self._observation(slice(None)), _info(self.shared.latest, slice(None), chosen)

    def step(self, actions: Any) -> Result:
        """Steps all buffers."""
        self._check_idle()
        self._write(actions, slice(0, self.num_envs))
        for buffer in range(len(self.buffers)):
            self.begin_step(buffer)
        self._finish_pending()
        return self._result(slice(None))

    def send(self, actions: Any, buffer: int = 0) -> None:
        """Starts a step of one buffer, with an action for each of its environments."""
        if buffer not in range(len(self.buffers)):
            raise ValueError(f"there is no buffer {buffer}: the pool has {len(self.buffers)}")
        if buffer in self._pending:
            raise EnvPoolError(f"buffer {buffer} is still under way: call recv first")
        self._write(actions, self.buffers[buffer])
        self.begin_step(int(buffer))

    def recv(self, buffer: int = 0) -> Result:
        """Waits for a buffer's step, and returns what `step` would for its environments."""
        self.finish(buffer)
        return self._result(self.buffers[buffer])

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of each environment, or reads an attribute. This is pickled."""
        self._check_idle()
        results = self._workers.ask_all(encode(CallCommand(name, args, kwargs)))
        return tuple(results[index] for index in range(self.num_envs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Those below leave reading and writing the shared arrays to the caller.

    def begin_reset(self, seed: Seeds, options: Options) -> np.ndarray:
        """Starts a reset of every buffer, and returns an `[env]` mask of those that it resets.

        The results of steps that are under way are dropped.
        """
        chosen = np.ones(self.num_envs, bool)
        if isinstance(options, dict) and "reset_mask" in options:
            options = dict(options)
            chosen = np.asarray(options.pop("reset_mask"))
            if chosen.shape != (self.num_envs,) or chosen.dtype != bool or not self._was_reset:
                raise ValueError(
                    "reset_mask: needs one bool for each environment, and a full reset before"
                )
        seeds, each = per_env_seeds(seed, options, self.num_envs)
        commands = [
            [
                encode(
                    ResetCommand(
                        buffer, {i: (seeds[i], each[i]) for i in parts[buffer] if chosen[i]}
                    )
                )
                for parts in self._parts
            ]
            for buffer in range(len(self.buffers))
        ]
        self._finish_pending()
        self._was_reset = True
        for buffer, own in enumerate(commands):
            self._workers.begin(buffer, own)
        return chosen

    def begin_step(self, buffer: int) -> None:
        """Starts a step of one buffer, with the actions that are in the shared arrays."""
        if not self._was_reset:
            raise gym.error.ResetNeeded("call reset before the first step")
        self._workers.begin(buffer, [bytes([buffer])] * len(self._parts))

    def finish(self, buffer: int) -> None:
        """Waits until a buffer's step or reset is in the shared arrays."""
        if not self.is_pending(buffer):
            raise EnvPoolError(f"buffer {buffer} has no step under way: call send first")
        self._workers.finish(buffer)

    @property
    def ended_figures(self) -> dict[int, Figures]:
        """The figures from `info` of episodes that have ended, for the caller to take out."""
        return self._workers.figures

    def ask_figures(self, rules: dict[str, str] | None = None) -> dict[int, Figures]:
        """Finishes all steps, and returns each episode's figures so far.

        Workers keep none until they have been given `rules`, as in `env.metrics`.
        """
        self._finish_pending()
        return self._workers.ask_all(encode(FiguresCommand(rules)))

    def is_pending(self, buffer: int) -> bool:
        return buffer in self._pending or self._workers.closed

    def _check_idle(self) -> None:
        if self._pending:
            raise EnvPoolError(f"buffer {self._pending[0]} is still under way: call recv first")

    def _finish_pending(self) -> None:
        while self._pending:
            self.finish(self._pending[0])

    def _tree(self, observed: ObservationArrays) -> Any:
        """The shared observation arrays, uncopied, nested as the observation space is."""
        arrays = {leaf.path: array for leaf, array in observed.observation}
        return trees.build(self.plan.observation_space, lambda path, _: arrays[path])

    def _single_observation(self, observed: ObservationArrays, index: int) -> Any:
        """One environment's observation, in the types that its space's samples have."""
        arrays = {leaf.path: array for leaf, array in observed.observation}
        return trees.sample_at(self.plan.observation_space, arrays, index)

    def _write(self, actions: Any, envs: slice) -> None:
        for leaf, array in self.shared.actions:
            array[envs] = leaf.read(actions, (envs.stop - envs.start,))
        self.shared.skipped[envs] = False

    def _observation(self, envs: slice) -> Any:
        return map_tree(lambda array: array[envs].copy(), self._observations)

    def _result(self, envs: slice) -> Result:
        """Copies out what Gymnasium's `step` returns, for some environments."""
        shared = self.shared
        terminated, truncated = shared.terminated[envs].copy(), shared.truncated[envs].copy()
        info = _info(shared.latest, envs)
        if shared.final and (ended := terminated | truncated).any():
            finals = np.full(len(ended), None, object)
            for index in np.flatnonzero(ended).tolist():
                finals[index] = self._single_observation(shared.final, (envs.start or 0) + index)
            info |= {"final_obs": finals, "_final_obs": ended, "_final_info": ended.copy()}
            info["final_info"] = _info(shared.final, envs, ended)
        return self._observation(envs), shared.rewards[envs].copy(), terminated, truncated, info


def _info(observed: ObservationArrays, envs: slice, among: Any = True) -> dict[str, Any]:
    """Builds a vector `info` for some environments, or only for those `among` them.

    As in Gymnasium, it has zeros where a field was not given, and `_name` to say where it was.
    """
    info = {}
    for leaf, array, given in observed.info:
        if np.count_nonzero(given) and (present := given[envs] & among).any():
            values = array[envs].copy()
            values[~present] = 0
            info |= {leaf.path[0]: values, f"_{leaf.path[0]}": present}
    return info


def _makers(env: str | EnvFactory | Sequence[EnvFactory], count: int | None) -> list[EnvFactory]:
    """A function that makes each environment, from any form of `EnvPool`'s first argument."""
    if isinstance(env, str):
        env = functools.partial(gym.make, find_registration(env))
    if callable(env):
        if count is None or count < 1:
            raise ConfigError("num_envs: should be 1 or more")
        return [env] * count
    makers = list(env) if isinstance(env, Sequence) else []
    if not makers or not all(map(callable, makers)):
        raise ConfigError(
            "env: should be an id, a function that makes an environment, or a list of such"
        )
    if count not in (None, len(makers)):
        raise ConfigError(f"num_envs is {count}, but there are {len(makers)} functions")
    return makers


def _make_own(make: EnvFactory) -> gym.Env:
    """Makes an environment in a worker, and refuses one that the worker has already."""
    _in_this_worker.append(env := make())
    return env


def _fields(info: Mapping[str, Any]) -> dict[str, np.dtype]:
    """Checks `EnvPool`'s `info` argument, and returns each field's dtype."""
    try:
        fields = {name: np.dtype(dtype) for name, dtype in info.items()}
    except (TypeError, ValueError, AttributeError):
        fields = None
    if fields is None or any(dtype.base.kind not in "biuf" for dtype in fields.values()):
        raise ConfigError("info: should give each field a numeric dtype, as in {'lives': int}")
    return fields


def _split(envs: range, parts: int) -> list[range]:
    """Cuts a range into consecutive parts whose lengths differ by one at most."""
    ends = [envs.start + len(envs) * part // parts for part in range(parts + 1)]
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _common_spaces(workers: list[WorkerReady]) -> tuple[gym.Space, gym.Space]:
    """The observation and action spaces, which must be the same for every environment."""
    spaces = {index: pair for ready in workers for index, pair in ready.spaces.items()}
    for index, pair in spaces.items():
        if pair != spaces[0]:
            raise ConfigError(
                f"environment {index} has the spaces {pair}, and environment 0 {spaces[0]}"
            )
    return spaces[0]
