"""Environments in worker processes, which write straight into a batch in shared memory."""

import functools
import itertools
import re
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ...core.errors import ConfigError
from ...core.spec import MASK, MASK_CHOICES, EnvSpec
from ...processes.machine import usable_cpus
from ..batched import Options, Seeds, per_env_seeds
from ..making import find_registration
from ..masks import AUTO
from ..serial import TERMINATED, TRUNCATED, Board, Field, Stepper
from ..spaces import ARRAY_SPACES, arrays_of, as_space, build, maskable_actions, with_mask
from .channel import MESSAGE, encode
from .shared_arrays import SHARED_FOLDER, SharedArrays, SharedLayout, copy_rows
from .workers import EnvPoolError, WorkerGroup, WorkerReady

EnvFactory = Callable[[], gym.Env]
Result = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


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
    spec: for a run, what to read from each environment, in place of its spaces and `mask`.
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
        spec: EnvSpec | None = None,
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
        if mask is not None and not re.fullmatch(MASK_CHOICES, mask):
            raise ConfigError("mask: should be auto, None, info.KEY, observation.KEY or env.NAME")
        fields = _fields(info or {})

        groups = _split(range(count), buffers)
        self.buffers = [slice(group.start, group.stop) for group in groups]
        """Which environments each buffer has."""
        shares = [_split(group, workers) for group in groups]
        self._parts = [[share[worker] for share in shares] for worker in range(workers)]
        self._was_reset = False
        with tempfile.TemporaryFile(dir=SHARED_FOLDER) as memory:
            self.group = WorkerGroup(memory.fileno(), timeout)
            self._finalize = weakref.finalize(self, self.group.close)
            try:
                ready = self.group.start(makers, self._parts, global_seed)
                if pin:
                    self.group.pin()
                observations, actions = _common_spaces(ready)
                spec = spec or _spec_to_read(observations, actions, mask, MASK in fields)
                leaves, same_step = _leaves(actions, "action"), mode == AutoresetMode.SAME_STEP
                self.plan = SharedLayout(
                    observations, actions, mask, spec, leaves, fields, count, workers, same_step
                )
                self.shared = SharedArrays(self.plan, memory.fileno(), allocate=True)
            except BaseException:
                self.group.close(0)
                raise
        self.group.current_env = self.shared.current_env
        self.shared.current_env[:] = [parts[0].start for parts in self._parts]
        for worker in range(workers):
            self.group.send(worker, encode(self.plan))

        limits = [one.time_limit or 0 for one in ready]
        self.time_limit = max(limits) if all(limits) else None
        self.render_mode = ready[0].render_mode
        self.metadata = ready[0].metadata | {"autoreset_mode": mode}
        kept = arrays_of(observations)
        without_text = as_space(build(observations, lambda path, _: kept.get(path)))
        self.single_observation_space, self.single_action_space = without_text, actions
        self.observation_space = batch_space(without_text, count)
        self.action_space = batch_space(actions, count)

    @property
    def pids(self) -> list[int]:
        """The workers' process ids."""
        return self.group.pids

    def reset(self, *, seed: Seeds = None, options: Options = None) -> tuple[Any, dict[str, Any]]:
        """Resets the environments, giving environment i the seed `seed + i`.

        Seeds and options may also be lists with one for each.
        """
        chosen, board, everyone = self.begin_reset(seed, options), self.shared.latest, slice(None)
        self.finish_pending()
        return self._observation(board, everyone), _info(board, everyone, chosen)

    def step(self, actions: Any) -> Result:
        """Steps all buffers."""
        self._check_idle()
        self._write(actions, everyone := slice(0, self.num_envs))
        for buffer in range(len(self.buffers)):
            self.begin_step(buffer)
        self.finish_pending()
        return self._result(everyone)

    def send(self, actions: Any, buffer: int = 0) -> None:
        """Starts a step of one buffer, with an action for each of its environments."""
        if buffer not in range(len(self.buffers)):
            raise ValueError(f"there is no buffer {buffer}: the pool has {len(self.buffers)}")
        if buffer in self.group.pending:
            raise EnvPoolError(f"buffer {buffer} is still under way: call recv first")
        self._write(actions, self.buffers[buffer])
        self.begin_step(int(buffer))

    def recv(self, buffer: int = 0) -> Result:
        """Waits for a buffer's step, and returns what `step` would for its environments."""
        if not (buffer in self.group.pending or self.group.closed):
            raise EnvPoolError(f"buffer {buffer} has no step under way: call send first")
        self.group.finish(buffer)
        return self._result(self.buffers[buffer])

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of each environment, or reads an attribute. This is pickled."""
        self._check_idle()
        results = self.ask("call", name, *args, **kwargs)
        return tuple(results[index] for index in range(self.num_envs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        self.group.close()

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
        starts = list(zip(*per_env_seeds(seed, options, self.num_envs), strict=True))

        def command(buffer: int, envs: range) -> bytes:
            own = {index: starts[index] for index in envs if chosen[index]}
            return encode(functools.partial(_reset, buffer, own))

        buffers = range(len(self.buffers))
        commands = [[command(one, parts[one]) for parts in self._parts] for one in buffers]
        self.finish_pending()
        self._was_reset = True
        for buffer in buffers:
            self.group.begin(buffer, commands[buffer])
        return chosen

    def begin_step(self, buffer: int) -> None:
        """Starts a step of one buffer, with the actions that are in the shared arrays."""
        if not self._was_reset:
            raise gym.error.ResetNeeded("call reset before the first step")
        self.group.begin(buffer, [bytes([buffer])] * len(self._parts))

    def finish_pending(self) -> None:
        """Waits until every step and reset that is under way is in the shared arrays."""
        while self.group.pending:
            self.group.finish(self.group.pending[0])

    def ask(self, method: str, /, *args: Any, **kwargs: Any) -> dict[int, Any]:
        """Finishes all steps, calls a method of each worker's `Stepper`, and joins the results."""
        self.finish_pending()
        return self.group.ask_all(encode(methodcaller(method, *args, **kwargs)))

    def _check_idle(self) -> None:
        if pending := self.group.pending:
            raise EnvPoolError(f"buffer {pending[0]} is still under way: call recv first")

    def _write(self, actions: Any, envs: slice) -> None:
        for leaf in self.plan.actions:
            self.shared.actions[leaf.path][envs] = leaf.read(actions, (envs.stop - envs.start,))
        self.shared.moving[envs] = True

    def _observation(self, board: Board, rows: int | slice) -> Any:
        return copy_rows(self.plan.observation_space, board.observation, rows)

    def _result(self, envs: slice) -> Result:
        """Copies out what Gymnasium's `step` returns, for some environments."""
        board, final = self.shared.latest, self.shared.final
        status, info = board.status[envs], _info(board, envs)
        terminated, truncated = (status & TERMINATED).astype(bool), status >= TRUNCATED
        if final and (ended := terminated | truncated).any():
            finals = np.full(len(ended), None, object)
            for index in np.flatnonzero(ended).tolist():
                finals[index] = self._observation(final, envs.start + index)
            info |= {"final_obs": finals, "_final_obs": ended, "_final_info": ended.copy()}
            info["final_info"] = _info(final, envs, ended)
        return (
            self._observation(board, envs),
            board.rewards[envs].copy(),
            terminated,
            truncated,
            info,
        )


def _reset(buffer: int, starts: dict[int, tuple[Any, Any]], stepper: Stepper) -> int:
    """In a worker, resets some of a buffer's environments, and answers as for a step."""
    for index, (seed, options) in starts.items():
        stepper.reset(index, seed=seed, options=options)
    return buffer


def _info(board: Board, envs: slice, among: Any = True) -> dict[str, Any]:
    """Builds a vector `info` for some environments, or only for those `among` them.

    As in Gymnasium, it has zeros where a field was not given, and `_name` to say where it was.
    """
    info = {}
    for name, (array, given) in board.info.items():
        if np.count_nonzero(given) and (present := given[envs] & among).any():
            values = array[envs].copy()
            values[~present] = 0
            info |= {name: values, f"_{name}": present}
    return info


def _leaves(space: gym.Space, root: str) -> list[Field]:
    """The arrays that a space consists of. `root` names the space in error messages."""
    leaves = []
    for path, one in arrays_of(space).items():
        if not isinstance(one, ARRAY_SPACES):
            raise ConfigError(
                f"the {root} has a {type(one).__name__} space. A pool takes Box, Discrete, "
                "MultiDiscrete and MultiBinary, alone or in a Tuple or Dict."
            )
        leaves.append(Field(path, tuple(one.shape or ()), np.dtype(one.dtype).name, root=root))
    return leaves


def _spec_to_read(observations: gym.Space, actions: Any, mask: str | None, listed: bool) -> EnvSpec:
    """All arrays of the observation, and where to find the mask that goes into `info`.

    A mask for several dimensions that the user has `listed` in `info` is kept in its own form.
    """
    leaves, space = tuple(_leaves(observations, "observation")), maskable_actions(actions)
    if not (space and mask) or (listed and not space.is_discrete):
        return EnvSpec(leaves, 0)
    spec = with_mask(plain := EnvSpec.of(leaves, space), observations, mask)
    if spec.mask_source == "observation":
        return replace(plain, mask_source="info")
    return replace(spec, mask_source=spec.mask_source or "info")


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
