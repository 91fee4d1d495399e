"""Environments in worker processes, which write straight into a batch in shared memory."""

import functools
import itertools
import re
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from operator import methodcaller
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ...core.errors import ConfigError, CrashError
from ...core.figures import Figures
from ...core.leaves import MASK
from ...core.spec import MASK_CHOICES, EnvSpec
from ...core.trees import Tree
from ...processes.machine import usable_cpus
from ..batched import BatchedEnvs, Options, Seeds, Step, blame_environment, per_env_seeds
from ..making import find_registration
from ..masks import AUTO
from ..serial import FIRST, TERMINATED, TRUNCATED, Board, Field
from ..spaces import ARRAY_SPACES, arrays_of, as_space, build, maskable_actions, with_mask
from ..tallies import Rules
from .channel import MESSAGE, encode
from .workers import SHARED_FOLDER, EnvPoolError, SharedArrays, Traits, WorkerGroup, copy_rows

EnvFactory = Callable[[], gym.Env]
Result = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class EnvPool(VectorEnv, AbstractContextManager["EnvPool"]):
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
        self.group = WorkerGroup(list(zip(*shares, strict=True)), timeout)
        self._finalize, self._was_reset = weakref.finalize(self, self.group.close), False
        with tempfile.TemporaryFile(dir=SHARED_FOLDER) as memory, ExitStack() as on_failure:
            on_failure.callback(self.group.close)
            traits = self.group.start(makers, global_seed, memory.fileno())
            self.spaces = observations, actions = _common_spaces(traits)
            """Each environment's own observation and action space."""
            spec = spec or _spec_to_read(observations, actions, mask, MASK in fields)
            leaves, same_step = _leaves(actions, "action"), mode == AutoresetMode.SAME_STEP
            self.shared = SharedArrays(spec, actions, leaves, fields, count, workers, same_step)
            layout = encode(self.shared)
            self.shared.map(memory.fileno(), allocate=True)
            on_failure.pop_all()
        self.shared.current_env[:] = self.group.current_env
        self.group.current_env = self.shared.current_env
        self.group.ask([layout] * workers)
        if pin:
            self.group.pin()

        limits = [one.time_limit for one in traits.values()]
        self.time_limit = max(limits) if all(limits) else None
        self.mask, self.render_mode = mask, traits[0].render_mode
        self.metadata = traits[0].metadata | {"autoreset_mode": mode}
        self.pids = [child.pid for child in self.group.children]
        """The workers' process ids."""
        kept = arrays_of(observations)
        without_text = as_space(build(observations, lambda path, _: kept.get(path)))
        self.single_observation_space, self.single_action_space = without_text, actions
        self.observation_space = batch_space(without_text, count)
        self.action_space = batch_space(actions, count)

    def reset(self, *, seed: Seeds = None, options: Options = None) -> tuple[Any, dict[str, Any]]:
        """Resets the environments, giving environment i the seed `seed + i`.

        Seeds and options may also be lists with one for each.
        """
        chosen, board, rows = self.begin_reset(seed, options), self.shared.latest, slice(None)
        self.group.finish_all()
        return copy_rows(self.spaces[0], board.observation, rows), _info(board, rows, chosen)

    def step(self, actions: Any) -> Result:
        """Steps all buffers."""
        self._check_idle()
        self._write(actions, everyone := slice(0, self.num_envs))
        for buffer in range(len(self.buffers)):
            self.begin_step(buffer)
        self.group.finish_all()
        return self._result(everyone)

    def send(self, actions: Any, buffer: int = 0) -> None:
        """Starts a step of one buffer, with an action for each of its environments."""
        if buffer not in range(len(self.buffers)):
            raise ValueError(f"there is no buffer {buffer}: the pool has {len(self.buffers)}")
        self._check_idle(buffer)
        self._write(actions, self.buffers[buffer])
        self.begin_step(int(buffer))

    def recv(self, buffer: int = 0) -> Result:
        """Waits for a buffer's step, and returns what `step` would for its environments."""
        self.group.finish(buffer)
        return self._result(self.buffers[buffer])

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of each environment, or reads an attribute. This is pickled."""
        self._check_idle()
        results = self.ask("call", name, *args, **kwargs)
        return tuple(results[index] for index in range(self.num_envs))

    get_attr = call

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        self.group.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    # Those below are for `PooledEnvs` too, which reads and writes the shared arrays itself.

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

        def command(envs: range) -> bytes:
            return encode(methodcaller("reset", {i: starts[i] for i in envs if chosen[i]}))

        commands = [list(map(command, parts)) for parts in zip(*self.group.parts, strict=True)]
        self.group.finish_all()
        self._was_reset = True
        for buffer, own in enumerate(commands):
            self.group.begin(buffer, own)
        return chosen

    def begin_step(self, buffer: int) -> None:
        """Starts a step of one buffer, with the actions that are in the shared arrays."""
        if not self._was_reset:
            raise gym.error.ResetNeeded("call reset before the first step")
        self.group.begin(buffer, [bytes([buffer])] * len(self.pids))

    def ask(self, method: str, /, *args: Any, **kwargs: Any) -> dict[int, Any]:
        """Calls a method of each worker's `Stepper`, after any steps, and joins the results."""
        return self.group.ask([encode(methodcaller(method, *args, **kwargs))] * len(self.pids))

    def _check_idle(self, buffer: int | None = None) -> None:
        """Raises if this buffer is under way, or without one, if any is."""
        for pending in self.group.pending:
            if buffer in (None, pending):
                raise EnvPoolError(f"buffer {pending} is still under way: call recv first")

    def _write(self, actions: Any, envs: slice) -> None:
        for leaf in self.shared.action_parts:
            self.shared.actions[leaf.path][envs] = leaf.read(actions, (envs.stop - envs.start,))
        self.shared.moving[envs] = True

    def _result(self, envs: slice) -> Result:
        """Copies out what Gymnasium's `step` returns, for some environments."""
        board, final, space = self.shared.latest, self.shared.final, self.spaces[0]
        status, info = board.status[envs], _info(board, envs)
        terminated, truncated = (status & TERMINATED).astype(bool), status >= TRUNCATED
        if final and (ended := terminated | truncated).any():
            finals = np.full(len(ended), None, object)
            for index in np.flatnonzero(ended).tolist():
                finals[index] = copy_rows(space, final.observation, envs.start + index)
            info |= {"final_obs": finals, "_final_obs": ended, "_final_info": ended.copy()}
            info["final_info"] = _info(final, envs, ended)
        observation = copy_rows(space, board.observation, envs)
        return observation, board.rewards[envs].copy(), terminated, truncated, info


class PooledEnvs(BatchedEnvs):
    """An `EnvPool` as `BatchedEnvs`. Each `Step` covers one buffer, and buffers take turns."""

    def __init__(self, env_id: str, pool: EnvPool, spec: EnvSpec, rules: Rules) -> None:
        if pool.shared.final:
            raise ConfigError("the pool should reset in next-step mode, which is its default")
        self.count, self.time_limit = pool.num_envs, pool.time_limit
        self._id, self._pool, self._spec = env_id, pool, spec
        self._pending: deque[tuple[int, np.ndarray]] = deque()
        self._buffer = 0
        self._figures: dict[int, Figures] = {}  # of episodes that have ended, until they are taken
        with self._translating_errors():
            pool.ask("keep_figures", dict(rules))

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        with self._translating_errors():
            self._pool.begin_reset(seed, options)
            self._figures.clear()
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

    def truncate(self, envs: np.ndarray) -> None:
        # No worker is in the last `Step`'s buffer, and each looks here before its next step.
        self._pool.shared.latest.status[envs] = TRUNCATED

    def figures(self, envs: list[int]) -> list[Figures]:
        if (self._pool.shared.latest.status[envs] > FIRST).all():
            return [self._figures.pop(index, {}) for index in envs]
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
        self._figures |= self._pool.group.finish(self._buffer)
        return self._pool.shared.latest.step_of(self._id, self._spec, envs)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Names the environment in errors, and makes a killed worker a restartable CrashError."""
        try:
            with blame_environment(self._id):
                yield
        except EnvPoolError as error:
            if error.killed:  # it hung, crashed or was killed, as an actor itself may
                raise CrashError(f"{self._id}: {error}") from None
            raise EnvPoolError(f"{self._id}: {error}", error.env) from None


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
                + " Pad its items to a table in a wrapper."
                * isinstance(one, gym.spaces.Sequence)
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


def _common_spaces(traits: dict[int, Traits]) -> tuple[gym.Space, gym.Space]:
    """The observation and action spaces, which must be the same for every environment."""
    same = traits[0].spaces
    for index, (own, *_) in traits.items():
        if own != same:
            raise ConfigError(f"environment {index} has the spaces {own}, and environment 0 {same}")
    return same
