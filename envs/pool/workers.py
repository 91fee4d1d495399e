"""A pool's worker processes: the memory that they share, what each does, and their commands.

A command is the number of a buffer to step, or else a function to call with the worker's `Stepper`.
A worker answers commands in their order: with values by environment index, with one byte if there
are none, or with the error that ends it.
"""

import contextlib
import functools
import math
import mmap
import os
import pickle
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import gymnasium as gym
import numpy as np

from ...core.errors import ConfigError, RunError
from ...core.seeds import seed_global_generators
from ...core.spec import EnvSpec
from ...core.trees import Tree
from ...processes.child import Child, Job, describe_exit, socket_pair
from ...processes.interrupts import handling
from ...processes.private_files import private
from ...processes.user_code import OwnDirectory, build_afresh
from ...processes.watchdog import CallTimer
from ..contract import explain_breach
from ..copies import Copies
from ..serial import Board, Field, Stepper, time_limit_of
from ..spaces import build
from .channel import MESSAGE, Channel, encode

Answer = dict[int, Any]

SHARED_FOLDER = "/dev/shm" if Path("/dev/shm").is_dir() else None
_ALIGNMENT = 64  # a cache line
_NOTHING = bytes(1)
_CLOSE_SECONDS = 2.0  # for environments to close in order
_START_SECONDS = 60.0  # at least, whatever a step may take
_LOOK_SECONDS = 0.25


class EnvPoolError(RunError):
    """An environment raised, died or hung, or the pool was closed. It cannot be used further."""

    def __init__(self, message: str, env: int | None = None, killed: bool = False) -> None:
        super().__init__(message)
        self.env = env
        """The index of the environment at fault."""
        self.killed = killed
        """Whether its worker was ended by a signal, which for one that hung is the pool's own."""


class Traits(NamedTuple):
    """What a worker tells its pool about an environment that it has made."""

    spaces: tuple[gym.Space, gym.Space]
    metadata: dict[str, Any]
    time_limit: int | None
    render_mode: str | None

    @classmethod
    def of(cls, env: gym.Env) -> "Traits":
        spaces, limit = (env.observation_space, env.action_space), time_limit_of([env])
        return cls(spaces, dict(env.metadata), limit, env.render_mode)


@dataclass
class SharedArrays:
    """NumPy views of a pool's shared memory: actions going in, and results coming out.

    Its fields say how the arrays are laid out. The pool and each worker `map` their own copy.

    Arrays are `[env, ...]`, except `current_env` and `cpu_seconds`, which are `[worker]`. `latest`
    has what each environment showed last, and in same-step mode `final` has the last observation of
    an episode that has just ended. Only the environments that are `moving` take the next step.
    `progress` is one more than the run's steps, or 0 if the environments are not told them.

    The file has no name, so the memory goes with the last process that holds it.
    """

    spec: EnvSpec  # of what the workers read from each environment
    action_space: gym.Space
    action_parts: list[Field]
    info: dict[str, np.dtype]
    envs: int
    workers: int
    same_step: bool

    def map(self, descriptor: int, allocate: bool = False) -> None:
        self._memory = None
        self._lay_out()  # only to measure
        if allocate:
            _reserve(descriptor, self._size)
        self._memory = mmap.mmap(descriptor, self._size)
        self._lay_out()

    def _lay_out(self) -> None:
        array, envs, self._size = self._array, self.envs, 0
        self.actions = {one.path: array((envs, *one.shape), one.dtype) for one in self.action_parts}
        self.moving, self.progress = array((envs,), bool), array((1,), np.int64)
        self.latest = Board(self.spec, self.info, envs, array)
        self.final = Board(self.spec, self.info, envs, array) if self.same_step else None
        # The environment that each worker is in, so that a fault can be named.
        self.current_env = array((self.workers, _ALIGNMENT // 8), np.int64)[:, 0]
        self.cpu_seconds = array((self.workers, _ALIGNMENT // 8), np.float64)[:, 0]

    def _array(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Places the next array, on a cache line. While measuring, it returns a stand-in."""
        start, size = self._size, math.prod(shape) * np.dtype(dtype).itemsize
        self._size += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self._memory is None:
            return np.broadcast_to(np.zeros((), dtype), shape)
        return np.ndarray(shape, dtype, self._memory, start)


def copy_rows(space: gym.Space, arrays: dict[Any, np.ndarray], rows: Any) -> Tree:
    """One row or a slice of the arrays, copied into the form and types of the space's samples."""

    def leaf(path: Any, one: gym.Space) -> Any:
        values: Any = arrays[path][rows, ...].copy() if path in arrays else None  # or it is text
        return values[()] if isinstance(one, gym.spaces.Discrete) else values

    return build(space, leaf)


def _reserve(descriptor: int, size: int) -> None:
    """Allocates the file's pages, or says how to get more shared memory.

    It does so now, because a page that turns out to be missing later kills the process with SIGBUS.
    """
    try:
        os.ftruncate(descriptor, size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        room = os.fstatvfs(descriptor)
        raise ConfigError(
            f"the pool needs {size / 2**20:.1f} MiB of shared memory, and /dev/shm has "
            f"{room.f_bavail * room.f_frsize / 2**20:.1f} MiB free ({error.strerror}). Give a "
            "container more with `docker run --shm-size` or Compose's `shm_size`, or use fewer "
            "environments."
        ) from None


def main(connection: int, memory: int) -> None:
    """Runs a worker on the file descriptors that its pool has sent, until that hangs up."""
    channel = Channel(private(socket.socket(fileno=connection)))
    # These come to a whole group. The pool's owner decides.
    ignoring = handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), lambda *_: None)
    with ignoring, contextlib.suppress(EOFError), contextlib.ExitStack() as cleanup:
        number, buffers, makers, seed = channel.receive()
        current_env = [buffers[0].start]  # until the shared arrays exist
        try:
            envs = _make_envs(makers, seed, current_env, cleanup)
            channel.send(encode({index: Traits.of(env) for index, env in envs.items()}))
            shared = channel.receive()
            shared.map(memory)
            current_env = shared.current_env[number:].data
            stepper = Stepper(envs, shared.latest, shared.final, current_env)
            _serve(channel, stepper, shared, number, buffers)
        except (Exception, SystemExit) as error:
            env, known = current_env[0], explain_breach("the environment", error) or error
            text = f"environment {env} raised an error:\n{traceback.format_exc().rstrip()}"
            bad_config = isinstance(known, ConfigError)
            channel.send(encode(ConfigError(str(known)) if bad_config else EnvPoolError(text, env)))


def _make_envs(
    pickled: bytes, seed: int | None, current_env: list[int], cleanup: contextlib.ExitStack
) -> dict[int, gym.Env]:
    if seed is not None:
        seed_global_generators(seed + current_env[0])
    makers = pickle.loads(pickled)  # only now, so that the worker can report a failed import
    OwnDirectory(__name__).__enter__()  # for good: no path of ours is used here

    def make(index: int) -> gym.Env:
        current_env[0] = index
        return build_afresh(makers[index])

    copies = Copies("the pool", [functools.partial(make, index) for index in makers])
    cleanup.callback(copies.close)
    return dict(zip(makers, copies, strict=True))


def _serve(
    channel: Channel, stepper: Stepper, shared: SharedArrays, number: int, buffers: list[range]
) -> NoReturn:
    progress, told, moving = shared.progress.data, 0, shared.moving.data
    space, answer = shared.action_space, None
    # The rows of such an array have the types of the space's samples.
    rows = shared.actions[()] if isinstance(space, gym.spaces.Discrete) or space.shape else None
    while True:
        channel.send(encode(answer) if answer else _NOTHING)
        shared.cpu_seconds[number] = time.process_time()
        channel.wait(None)
        command = channel.receive()
        if progress[0] != told:
            stepper.set_progress((told := progress[0]) - 1)
        if callable(command):
            answer = command(stepper)
            continue
        indices = [index for index in buffers[command] if moving[index]]
        # Each environment gets its own copy, since it may keep its action.
        if rows is None:
            actions = [copy_rows(space, shared.actions, index) for index in indices]
        else:
            actions = rows.take(indices, 0)
        answer = stepper.step(indices, actions)


class WorkerGroup:
    """Starts a pool's workers, commands them, and leaves none behind.

    `parts[worker][buffer]` is the range of environments that a worker has in a buffer. A worker
    that raises, dies or hangs closes the whole group, with an error that names the environment.
    So does whatever else cuts a hand-over short, Ctrl-C too, since it could then be out of step.
    """

    def __init__(self, parts: Sequence[Sequence[range]], timeout: float | None) -> None:
        self.parts, self.closed, self._timeout = parts, False, timeout
        self.pending: dict[int, Answer | None] = {}
        """The buffers that are under way, oldest first, with any answer that has been read."""
        self.current_env: Any = [buffers[0].start for buffers in parts]
        """The environment that each worker is in, or was in last."""
        self.children: list[Child] = []
        self._channels: list[Channel] = []
        self._owner, self._waiting = os.getpid(), threading.RLock()

    def start(self, makers: Sequence[Callable[[], Any]], seed: int | None, memory: int) -> Answer:
        """Starts the workers, and returns each environment's `Traits` once all are made."""
        commands = []
        try:
            for number, buffers in enumerate(self.parts):
                own = {index: makers[index] for part in buffers for index in part}
                commands.append(encode((number, buffers, cloudpickle.dumps(own), seed)))
        except Exception as error:
            raise ConfigError(
                f"an environment's function cannot be sent to a worker: {error}"
            ) from None
        for _ in commands:
            ours, theirs = socket_pair()
            with theirs:
                job = Job("worker", f"{__name__}:main", [theirs.fileno(), memory], own_group=False)
                self.children.append(Child(job))
            self._channels.append(Channel(ours))
        for child in self.children:
            child.started()
        usual = self._timeout
        self._timeout = usual and max(usual, _START_SECONDS)
        traits, self._timeout = self.ask(commands), usual
        return traits

    def pin(self) -> None:
        """Pins each worker to a CPU of its own, if there is exactly one worker for every CPU.

        Otherwise the scheduler may put two of them on one CPU and their spinning owner on another,
        which halves the speed.
        """
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        if len(cpus) == len(self.children):
            for child, cpu in zip(self.children, sorted(cpus), strict=True):
                os.sched_setaffinity(child.pid, [cpu])

    def ask(self, commands: list[bytes]) -> Answer:
        """Sends each worker a command that is for no buffer, and waits for the answers."""
        self.begin(MESSAGE, commands)
        return self.finish(MESSAGE)

    def begin(self, buffer: int, commands: list[bytes]) -> None:
        """Sends each worker its command for a buffer, and notes the buffer as under way."""
        self._check_open()
        try:
            for number, command in enumerate(commands):
                try:
                    self._channels[number].send(command, self._timeout)
                except TimeoutError:
                    self._fail(number, f"did not listen within {self._timeout:g} s")
                except EOFError:
                    pass  # a worker that has gone is named by the wait for its answer
            self.pending[buffer] = None
        except BaseException:
            self.close()
            raise

    def finish(self, buffer: int) -> Answer:
        """Waits until every worker has done its part of a buffer, and joins their answers."""
        pending = self.pending
        self._check_open()
        if buffer not in pending:
            raise EnvPoolError(f"buffer {buffer} has no step under way: call send first")
        try:
            with self._waiting:
                for due in pending:
                    if pending[due] is None:
                        pending[due] = joined = {}
                        for number in range(len(self.parts)):
                            joined |= self._receive(number) or ()
                    if due == buffer:
                        break
            return pending.pop(buffer) or {}
        except BaseException:
            self.close()
            raise

    def finish_all(self) -> None:
        for buffer in list(self.pending):
            self.finish(buffer)

    def close(self) -> None:
        """Ends the workers, and kills those that take too long. Any thread may call it."""
        if os.getpid() != self._owner:  # a forked child must not end its parent's workers
            return
        self.closed, self.pending = True, {}
        for channel in self._channels:
            channel.hang_up()
        with self._waiting:
            deadline = time.monotonic() + _CLOSE_SECONDS
            for child, channel in zip(self.children, self._channels, strict=True):
                child.end(deadline - time.monotonic())
                channel.close()

    def _check_open(self) -> None:
        if self.closed:
            raise EnvPoolError("the pool is closed") from None

    def _receive(self, number: int) -> Any:
        """A worker's next answer. It raises if the worker has failed, died or timed out."""
        self._check_open()
        channel, child = self._channels[number], self.children[number]
        timeout, timer = self._timeout or math.inf, None
        while not channel.wait(min(timeout, _LOOK_SECONDS)):
            timer = timer or CallTimer()  # each environment has the whole time for itself
            if timer.age(self.current_env[number]) > timeout:
                self._fail(number, f"did not answer within {timeout:g} s", True, child.stack())
        try:
            answer = channel.receive()
        except EOFError:
            self._check_open()
            status = child.wait(_CLOSE_SECONDS) or 0
            how = f"lost its worker, which {describe_exit(status)}"
            self._fail(number, how, status < 0, child.stack())
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _fail(self, number: int, what: str, killed: bool = False, stack: str = "") -> NoReturn:
        """Kills a worker, and blames the environment that it was in."""
        env, count = int(self.current_env[number]), sum(map(len, self.parts[number]))
        self.children[number].end()
        raise EnvPoolError(
            f"environment {env} {what} (one of that worker's {count}){stack}", env, killed
        ) from None
