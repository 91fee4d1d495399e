"""The pool's side of its worker processes, and the messages that it exchanges with them."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np

from ...core.errors import ConfigError, RunError
from ...core.figures import Figures
from ...processes.child import Child, Job, describe_exit, socket_pair
from ...processes.watchdog import CallTimer
from .channel import Channel, encode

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


class StartCommand(NamedTuple):
    """The pool's first message to a worker: which environments to make."""

    number: int
    makers: bytes  # pickled apart, so that the worker can report what it fails to import
    buffers: list[range]  # its environments in each
    seed: int | None


class WorkerReady(NamedTuple):
    """A worker's answer to `StartCommand`: what its environments are like, with spaces by index."""

    spaces: dict[int, tuple[Any, Any]]
    metadata: dict[str, Any]
    time_limit: int | None
    render_mode: str | None


class EpisodesEnded(NamedTuple):
    """A worker's answer to a step, in place of the buffer's number, if it has figures to give."""

    buffer: int
    figures: dict[int, Figures]


class WorkerFailure(NamedTuple):
    """A worker's last message: the error that an environment raised. `env` is -1 if unknown."""

    env: int
    traceback: str
    bad_config: str | None


class WorkerGroup:
    """Starts a pool's workers, talks to them, and leaves none behind.

    A worker that raises, dies or hangs closes the whole group, with an error that names the
    environment.
    """

    def __init__(self, memory: int, timeout: float | None) -> None:
        self.closed = False
        self.pending: list[int] = []  # buffers that are under way
        self.figures: dict[int, Figures] = {}  # of episodes that have ended, until they are taken
        self.channels: list[Channel] = []
        self.current_env: np.ndarray | None = None
        self._memory, self._timeout = memory, timeout
        self._children: list[Child] = []
        self._envs: list[list[int]] = []
        self._done: list[set[int]] = []
        self._owner = os.getpid()
        self._waiting = threading.RLock()

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._children]

    def start(
        self, makers: Sequence[Callable[[], Any]], parts: list[list[range]], seed: int | None
    ) -> list[WorkerReady]:
        """Starts the workers, and waits until they have made their environments.

        `parts[worker][buffer]` is the range of environments that a worker has in a buffer.
        """
        self._envs = [[index for part in buffers for index in part] for buffers in parts]
        try:
            pickles = [cloudpickle.dumps({i: makers[i] for i in envs}) for envs in self._envs]
        except Exception as error:
            raise ConfigError(
                f"an environment's function cannot be sent to a worker: {error}"
            ) from None
        timeout = self._timeout and max(self._timeout, _START_SECONDS)
        for _ in parts:
            self._spawn()
        for number, buffers in enumerate(parts):
            self._children[number].started()
            own_seed = None if seed is None else seed + buffers[0].start
            self.send(
                number, encode(StartCommand(number, pickles[number], buffers, own_seed)), timeout
            )
        return [self._receive(number, timeout) for number in range(len(parts))]

    def pin(self) -> None:
        """Pins each worker to a CPU of its own, if there is exactly one worker for every CPU.

        Otherwise the scheduler may put two of them on one CPU and their spinning owner on another,
        which halves the speed.
        """
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        if len(cpus) == len(self._children):
            for pid, cpu in zip(self.pids, sorted(cpus), strict=True):
                os.sched_setaffinity(pid, [cpu])

    def send(self, worker: int, command: bytes, timeout: float | None = None) -> None:
        timeout = timeout or self._timeout
        try:
            self.channels[worker].send(command, timeout)
        except TimeoutError:
            self._fail(worker, f"did not listen within {timeout:g} s")
        except EOFError:
            pass  # a worker that has gone is named by the wait for its answer

    # Whatever cuts a hand-over short, Ctrl-C too, closes the pool. It could be out of step.

    def begin(self, buffer: int, commands: list[bytes]) -> None:
        """Sends each worker its command for a buffer, and notes the buffer as under way."""
        try:
            if self.closed:
                raise EnvPoolError("the pool is closed")
            for worker, command in enumerate(commands):
                self.send(worker, command)
            self.pending.append(buffer)
        except BaseException:
            self.close()
            raise

    def finish(self, buffer: int) -> None:
        """Waits until every worker has done its part of a buffer."""
        try:
            for number, done in enumerate(self._done):
                while buffer not in done:
                    answer = self._receive(number, self._timeout)
                    if isinstance(answer, EpisodesEnded):
                        self.figures |= answer.figures
                        answer = answer.buffer
                    done.add(answer)
                done.remove(buffer)
            self.pending[:] = [other for other in self.pending if other != buffer]
        except BaseException:
            self.close()
            raise

    def ask_all(self, command: bytes) -> dict[int, Any]:
        """Sends a question to all workers, and returns each environment's answer by index."""
        workers = range(len(self.channels))
        try:
            for worker in workers:
                self.send(worker, command)
            answers = [self._receive(worker, self._timeout) for worker in workers]
        except BaseException:
            self.close()
            raise
        return {index: value for answer in answers for index, value in answer.items()}

    def close(self, patience: float = _CLOSE_SECONDS) -> None:
        """Ends the workers, and kills those left after `patience` seconds.

        Any thread may call it.
        """
        if os.getpid() != self._owner:  # a forked child must not end its parent's workers
            return
        self.closed = True
        self.pending.clear()
        for channel in self.channels:
            channel.hang_up()
        with self._waiting:
            deadline = time.monotonic() + patience
            for child, channel in zip(self._children, self.channels, strict=True):
                child.end(deadline - time.monotonic())
                channel.close()

    def _spawn(self) -> None:
        ours, theirs = socket_pair()
        with theirs:
            files = [theirs.fileno(), self._memory]
            child = Child(Job("worker", "qtroupe.envs.pool.worker:main", files, own_group=False))
        self._children.append(child)
        self.channels.append(Channel(ours))
        self._done.append(set())

    def _receive(self, number: int, timeout: float | None) -> Any:
        """Returns a worker's next answer, or raises if it has failed, died or timed out."""
        with self._waiting:
            try:
                if self.closed:
                    raise EOFError
                if not self._wait(number, timeout):
                    stack = self._children[number].stack()
                    self._fail(number, f"did not answer within {timeout:g} s", True, stack)
                answer = self.channels[number].receive()
            except EOFError:
                if self.closed:
                    raise EnvPoolError("the pool is closed") from None
                child = self._children[number]
                status = child.wait(_CLOSE_SECONDS) or 0
                how = f"lost its worker, which {describe_exit(status)}"
                self._fail(number, how, status < 0, child.stack())
            if not isinstance(answer, WorkerFailure):
                return answer
            self.close()
            if answer.bad_config:
                raise ConfigError(answer.bad_config)
            env = answer.env if answer.env >= 0 else self._envs[number][0]
            raise EnvPoolError(
                f"environment {env} raised an error:\n{answer.traceback.rstrip()}", env
            )

    def _wait(self, number: int, timeout: float | None) -> bool:
        """Whether a worker answers before any one of its environments has taken `timeout`."""
        channel = self.channels[number]
        if timeout is None:
            return channel.wait(None)
        look = min(timeout, _LOOK_SECONDS)
        if channel.wait(look):
            return True
        timer = CallTimer()  # a worker's stamp is the index of the environment that it is in
        while timer.age(self._env_of(number)) <= timeout:
            if channel.wait(look):
                return True
        return False

    def _env_of(self, number: int) -> int:
        """The environment that a worker is in, or was in last."""
        return self._envs[number][0] if self.current_env is None else int(self.current_env[number])

    def _fail(self, number: int, what: str, killed: bool = False, stack: str = "") -> NoReturn:
        """Kills a worker, closes the group, and blames the environment that the worker was in."""
        env, count = self._env_of(number), len(self._envs[number])
        self._children[number].end()
        self.close()
        raise EnvPoolError(
            f"environment {env} {what} (one of that worker's {count}){stack}", env, killed
        )
