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
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from ...configs.cluster import ClusterConfig
from ...configs.import_paths import find_user_modules
from ...core.errors import ConfigError, RunError, describe_error
from ...envs.pool.channel import Channel, encode
from ...processes import keeper
from ...processes.child import Child, Job, socket_pair
from ...processes.forks import Forks
from ...processes.logs import logging_to
from ...processes.private_files import private
from ...processes.watchdog import IMPORT_SECONDS, Watchdog
from ..forks import open_forks

Result = TypeVar("Result")
_EXIT_SECONDS = 2.0  # for the exit handlers of user code
_LOOK_SECONDS = 0.05
_LINES_PER_SECOND = 40
_SUBJECT = "the process that tried the environment and the algorithm"
_open: ContextVar["_Probes | None"] = ContextVar("probes", default=None)


@contextlib.contextmanager
def probing(timeout: float | None = None, name: str = "trial") -> Iterator[None]:
    """Within this block, `probe` uses other processes, which end with the outermost such block.

    `timeout` is the run's `cluster.timeout`, and `name` stands before what they print.
    """
    with contextlib.ExitStack() as cleanup:
        if (probes := _open.get()) is None:
            probes = _Probes(name, cleanup.enter_context(open_forks(start=False)), cleanup)
            cleanup.callback(_open.reset, _open.set(probes))
        probes.timeout = timeout or probes.timeout
        yield


def probe(function: Callable[..., Result], *arguments: Any, torch: bool = False) -> Result:
    """Calls one of our functions that runs user code: apart within `probing`, and otherwise here.

    Say whether it needs `torch`. One that does not can run while a fork server imports that.
    """
    if (probes := _open.get()) is None:
        return function(*arguments)
    return probes.call(function, arguments, torch and keeper.CAN_FORK)


class _Probes:
    """A block's two processes, with and without torch. Each starts when it is first needed."""

    def __init__(self, name: str, forks: Forks, cleanup: contextlib.ExitStack) -> None:
        self.timeout = ClusterConfig().timeout
        self._name, self._forks, self._cleanup = name, forks, cleanup
        self._started: dict[bool, tuple[Child, Channel]] = {}

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], torch: bool) -> Any:
        child, channel = self._started.get(torch) or self._start(torch)
        try:
            channel.send(encode((function, arguments)))
            while isinstance(answer := self._receive(child, channel), logging.LogRecord):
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

    def _start(self, torch: bool) -> tuple[Child, Channel]:
        ours, theirs = socket_pair()
        channel = Channel(self._cleanup.enter_context(ours))
        with theirs:
            files = [theirs.fileno()]
            job = Job(self._name, f"{__name__}:serve", files, lines_per_second=_LINES_PER_SECOND)
            try:
                child = self._forks.start(job, torch, IMPORT_SECONDS + self.timeout)
            except ChildProcessError as error:
                raise RunError(f"cannot start a process: {error}") from None
        self._cleanup.callback(child.end, _EXIT_SECONDS)
        self._cleanup.callback(channel.hang_up)
        self._started[torch] = child, channel
        return child, channel

    def _receive(self, child: Child, channel: Channel) -> Any:
        while not channel.wait(_LOOK_SECONDS):
            if child.stopped:
                child.signal(signal.SIGCONT, whole_group=True)
            if (fault := child.fault(max(self.timeout, IMPORT_SECONDS))) and not channel.wait(0):
                raise RunError(f"{_SUBJECT} {fault}")
        return channel.receive()


class _Sender(logging.handlers.QueueHandler):
    """Sends a probe's log records and answers, from any of its threads."""

    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel, self._sending = channel, threading.Lock()

    def enqueue(self, record: Any) -> None:
        with self._sending, contextlib.suppress(EOFError):  # the caller has given up
            self._channel.send(encode(record))


def serve(connection: int) -> None:
    """A probe's process: answers calls until the caller hangs up."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    find_user_modules()
    channel = Channel(private(socket.socket(fileno=connection)))
    # The functions set their own limits. The caller's is for native code that holds the GIL.
    with Watchdog(math.inf), logging_to(sender := _Sender(channel)), contextlib.suppress(EOFError):
        while True:
            function, arguments = channel.receive()
            try:
                answer = function(*arguments)
            except Exception as error:
                kind = ConfigError if isinstance(error, ConfigError) else RunError
                answer = kind(describe_error(error))
            sender.enqueue(answer)
