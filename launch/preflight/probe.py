"""Runs the user's code in a process of its own, for a process that must stay free of it.

Whatever that code imports, starts or locks ends with the probe's process. Calls, results and log
records travel as pickles, between two processes of our own.
"""

import contextlib
import logging
import logging.handlers
import math
import signal
import socket
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...configs.import_paths import find_user_modules
from ...configs.schema import Config
from ...core.errors import ConfigError, RunError, describe_error
from ...envs.pool.channel import Channel, encode
from ...processes import keeper
from ...processes.child import Child, Job, socket_pair
from ...processes.forks import Forks
from ...processes.logs import logging_to
from ...processes.private_files import private
from ...processes.watchdog import IMPORT_SECONDS, Watchdog, raising_if_stuck
from ..forks import open_forks

Result = TypeVar("Result")
_EXIT_SECONDS = 2.0  # for the exit handlers of user code
_LOOK_SECONDS = 0.05
_LINES_PER_SECOND = 40
_SUBJECT = "the process that tried the environment and the algorithm"
_open: ContextVar["_Probes | None"] = ContextVar("probes", default=None)


@contextlib.contextmanager
def probing(name: str = "trial") -> Iterator[None]:
    """Within this block, `probe` uses other processes, which end with the outermost such block.

    `name` stands before what they print.
    """
    with contextlib.ExitStack() as cleanup:
        if _open.get() is None:
            probes = _Probes(name, cleanup.enter_context(open_forks(start=False)), cleanup)
            cleanup.callback(_open.reset, _open.set(probes))
        yield


def probe(
    function: Callable[..., Result], config: Config, *arguments: Any, torch: bool = False
) -> Result:
    """Calls `function(config, *arguments)`: apart within `probing`, and otherwise here.

    The function is ours, and each of its calls of user code may take `cluster.timeout`. Say whether
    it needs `torch`. One that does not can run while a fork server imports that.
    """
    timeout = config.cluster.timeout
    if probes := _open.get():
        return probes.call((function, config, *arguments), torch and keeper.CAN_FORK, timeout)
    with raising_if_stuck(timeout):
        return function(config, *arguments)


@dataclass
class _Probes:
    """A block's two processes, with and without torch. Each starts when it is first needed."""

    name: str
    forks: Forks
    cleanup: contextlib.ExitStack
    started: dict[bool, tuple[Child, Channel]] = field(default_factory=dict)

    def call(self, request: tuple[Any, ...], torch: bool, timeout: float) -> Any:
        child, channel = self.started.get(torch) or self._start(torch, timeout)
        try:
            channel.send(encode(request))
            while isinstance(answer := _receive(child, channel, timeout), logging.LogRecord):
                if (logger := logging.getLogger(answer.name)).isEnabledFor(answer.levelno):
                    logger.handle(answer)
        except EOFError:
            child.wait(_EXIT_SECONDS)
            raise RunError(f"{_SUBJECT} {child.fault() or 'hung up'}") from None
        except BaseException:
            child.signal(signal.SIGINT)  # so that it closes its environment
            raise
        if isinstance(answer, ConfigError | RunError):
            raise answer
        return answer

    def _start(self, torch: bool, timeout: float) -> tuple[Child, Channel]:
        ours, theirs = socket_pair()
        channel = Channel(self.cleanup.enter_context(ours))
        with theirs:
            files = [theirs.fileno()]
            job = Job(self.name, f"{__name__}:serve", files, lines_per_second=_LINES_PER_SECOND)
            try:
                child = self.forks.start(job, torch, IMPORT_SECONDS + timeout)
            except ChildProcessError as error:
                raise RunError(f"cannot start a process: {error}") from None
        self.cleanup.callback(child.end, _EXIT_SECONDS)
        self.cleanup.callback(channel.hang_up)
        self.started[torch] = child, channel
        return child, channel


def _receive(child: Child, channel: Channel, timeout: float) -> Any:
    while not channel.wait(_LOOK_SECONDS):
        if child.stopped:
            child.signal(signal.SIGCONT, whole_group=True)
        if (fault := child.fault(max(timeout, IMPORT_SECONDS))) and not channel.wait(0):
            raise RunError(f"{_SUBJECT} {fault}")
    return channel.receive()


class _Sender(logging.handlers.QueueHandler):
    """Sends a probe's log records and answers over the channel that it has for a queue."""

    queue: Any

    def enqueue(self, record: Any) -> None:
        assert self.lock
        with self.lock, contextlib.suppress(EOFError):  # the caller has given up
            self.queue.send(encode(record))


def serve(connection: int) -> None:
    """A probe's process: answers calls until the caller hangs up."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    find_user_modules()
    channel: Any = Channel(private(socket.socket(fileno=connection)))
    # This watchdog only lets the caller notice native code that holds the GIL.
    with Watchdog(math.inf), logging_to(sender := _Sender(channel)), contextlib.suppress(EOFError):
        while True:
            request = channel.receive()
            try:
                answer = probe(*request)
            except Exception as error:
                kind = ConfigError if isinstance(error, ConfigError) else RunError
                answer = kind(describe_error(error))
            sender.enqueue(answer)
