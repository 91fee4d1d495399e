"""Runs the user's code in a process of its own, for a process that must stay free of it.

Whatever that code imports, starts or locks ends with the probe's process. Calls, results and log
records travel as pickles, between two processes of our own.
"""

import contextlib
import logging
import logging.handlers
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from ...configs.cluster import ClusterConfig
from ...configs.import_paths import find_user_modules
from ...core.errors import ConfigError, RunError, describe_error
from ...envs.pool.channel import Channel, encode
from ...processes import own_process as children
from ...processes.forks import Forks
from ...processes.lifeline import Lifeline, exit_with_parent
from ...processes.logs import logging_to
from ...processes.private_files import private, scratch_file
from ...processes.pulse import Pulse, beater
from ...processes.restarts import describe_exit
from ...processes.spares import CAN_FORK, socket_pair
from ...processes.stacks import ask_for_stack, last_stack, write_stacks_to
from ...processes.user_code import take_arguments
from ...processes.watchdog import IMPORT_SECONDS
from ..forks import open_forks

Result = TypeVar("Result")
_EXIT_SECONDS = 2.0  # for the exit handlers of user code
_LOOK_SECONDS = 0.2
_SUBJECT = "the process that tried the environment and the algorithm"
_open: ContextVar["_Probes | None"] = ContextVar("probes", default=None)


@contextlib.contextmanager
def probing(timeout: float | None = None) -> Iterator[None]:
    """Within this block, `probe` uses other processes, which end with the outermost such block.

    `timeout` is the run's `cluster.timeout`.
    """
    with contextlib.ExitStack() as cleanup:
        if (probes := _open.get()) is None:
            probes = _Probes(cleanup.enter_context(open_forks(start=False)), cleanup)
            cleanup.callback(_open.reset, _open.set(probes))
        probes.timeout = timeout or probes.timeout
        yield


def probe(function: Callable[..., Result], *arguments: Any, torch: bool = False) -> Result:
    """Calls one of our functions that runs user code: apart within `probing`, and otherwise here.

    Say whether it needs `torch`. One that does not can run while a fork server imports that.
    """
    if (probes := _open.get()) is None:
        return function(*arguments)
    return probes.process(torch and CAN_FORK).call(function, arguments, probes.timeout)


class _Probes:
    """A block's two processes, with and without torch. Each starts when it is first needed."""

    def __init__(self, forks: Forks, cleanup: contextlib.ExitStack) -> None:
        self.timeout = ClusterConfig().timeout
        self._forks, self._cleanup = forks, cleanup
        self._started: dict[bool, _ProbeProcess] = {}

    def process(self, torch: bool) -> "_ProbeProcess":
        if torch not in self._started:
            self._started[torch] = _ProbeProcess(self._forks, torch, self.timeout, self._cleanup)
        return self._started[torch]


class _ProbeProcess:
    """The caller's side of one process, which answers calls until `cleanup` ends it."""

    def __init__(
        self, forks: Forks, torch: bool, timeout: float, cleanup: contextlib.ExitStack
    ) -> None:
        try:
            spare = forks.spare(torch, IMPORT_SECONDS + timeout)
        except ChildProcessError as error:
            raise RunError(f"cannot start a process: {error}") from None
        (ours, theirs), lifeline = socket_pair(), Lifeline()
        cleanup.callback(lifeline.cut)
        self._channel, self._tag, self._busy = (
            Channel(cleanup.enter_context(ours)),
            children.Tag(),
            False,
        )
        self._pulse = cleanup.enter_context(contextlib.closing(Pulse()))
        self._stacks = cleanup.enter_context(scratch_file()).fileno()
        with theirs:
            files = [theirs.fileno(), lifeline.child_end, self._pulse.child_end, self._stacks, 1]
            self._process = spare.run(f"{__name__}:main", ["probe", *files], self._tag.variables)
        cleanup.callback(self._end)
        lifeline.attach(self._process.pid, whole_group=True)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float) -> Any:
        self._busy = True
        try:
            self._channel.send(encode((function, arguments)))
            while isinstance(answer := self._receive(timeout), logging.LogRecord):
                if (logger := logging.getLogger(answer.name)).isEnabledFor(answer.levelno):
                    logger.handle(answer)
        except EOFError:
            how = describe_exit(self._process.wait(_EXIT_SECONDS) or 0)
            raise RunError(f"{_SUBJECT} {how}{last_stack(self._stacks)}") from None
        self._busy = False
        if isinstance(answer, ConfigError | RunError):
            raise answer
        return answer

    def _receive(self, timeout: float) -> Any:
        """The process has a watchdog of its own, but for native code that holds the GIL."""
        limit = max(timeout, IMPORT_SECONDS)
        while not self._channel.wait(_LOOK_SECONDS):
            if self._process.poll() is not None and not self._channel.wait(0):
                raise EOFError
            if self._process.stopped:
                os.killpg(self._process.pid, signal.SIGCONT)
            if self._pulse.silence() > limit:
                stack = ask_for_stack(self._process.pid, self._stacks)
                raise RunError(f"stuck in one call for over {limit:g} s (cluster.timeout){stack}")
        return self._channel.receive()

    def _end(self) -> None:
        try:
            self._channel.hang_up()
            if self._busy and self._process.poll() is None:  # so that it closes its environment
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._process.pid, signal.SIGINT)
            self._process.wait(_EXIT_SECONDS)
        finally:
            children.end_family(self._process, self._tag)


class _Sender(logging.handlers.QueueHandler):
    """Sends a probe's log records and answers, from any of its threads."""

    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel, self._sending = channel, threading.Lock()

    def enqueue(self, record: Any) -> None:
        with self._sending, contextlib.suppress(EOFError):  # the caller has given up
            self._channel.send(encode(record))


def main() -> None:
    """A probe's process: answers calls until the caller hangs up."""
    connection, lifeline, pulse, stacks, output = map(int, take_arguments()[1:])
    children.own_process()
    write_stacks_to(stacks)
    os.dup2(output, 1)  # the caller's, which a command that prints JSON has redirected
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    exit_with_parent(lifeline)
    threading.Thread(target=_keep_beating, args=[beater(pulse)], daemon=True).start()
    find_user_modules()
    channel = Channel(private(socket.socket(fileno=connection)))
    with logging_to(sender := _Sender(channel)), contextlib.suppress(EOFError):
        while True:
            function, arguments = channel.receive()
            try:
                answer = function(*arguments)
            except Exception as error:
                kind = ConfigError if isinstance(error, ConfigError) else RunError
                answer = kind(describe_error(error))
            sender.enqueue(answer)


def _keep_beating(beat: Callable[[], None]) -> None:
    while True:
        beat()
        time.sleep(_LOOK_SECONDS)
