"""Starts a run's fork servers, and asks them for processes.

It imports no large library, so a command can start them before its own imports.
"""

import contextlib
import math
import os
import signal
import socket

from .fork_server import OWN_GROUP, READY, SAME_GROUP
from .handles import ServedProcess
from .lifeline import Lifeline
from .spares import CAN_FORK, Spare, new_interpreter, socket_pair
from .watchdog import AwakeClock

_SERVE = "qtroupe.processes.fork_server:main"
_LOOK_SECONDS = 0.1


class Forks:
    """Two fork servers: a light one, and a fork of it that has gone on to import torch.

    They die with this process. If one is killed, its forks live on, and new servers take over.
    """

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()
        self._requests: list[socket.socket] = []  # to the light one, and to the one with torch
        self._group = 0
        self.hosts_roles = False

    def is_ready(self) -> bool:
        """Whether `spare` would not have to wait for imports. It starts the servers if need be."""
        if not CAN_FORK:
            return True
        states = [_peek(one) for one in self._requests]
        if not states or b"" in states:
            self._start()
            return False
        self.wake()
        return all(states)

    def wake(self) -> None:
        """Continues the servers, in case that somebody has stopped them."""
        if self._requests:
            _signal_group(self._group, signal.SIGCONT)

    def spare(self, torch: bool, timeout: float = math.inf) -> Spare:
        """A process that leads a group of its own, so that Ctrl-C does not reach it.

        Raises ChildProcessError if its server dies, or has not made it after `timeout` seconds.
        """
        if not CAN_FORK:
            return new_interpreter(own_group=True)
        self.is_ready()
        (process, link), clock = _fork(self._requests[torch], OWN_GROUP), AwakeClock()
        while not process.wait_for_fork(_LOOK_SECONDS):
            self.wake()
            if clock() > timeout:
                self.close()
                raise ChildProcessError(
                    f"the fork server has not answered for {timeout:g} s (cluster.timeout, and "
                    "the time for imports)"
                )
        _ = process.pid
        return Spare(process, link)

    def pause(self) -> None:
        """Ends the servers until the next request, unless one of their forks may still run."""
        if not self.hosts_roles:
            self.close()

    def close(self) -> None:
        self._requests = []
        self._cleanup.close()

    def _start(self) -> None:
        self.close()
        cleanup, lifeline = self._cleanup, Lifeline()
        (light, light_end), (heavy, heavy_end) = socket_pair(), socket_pair()
        self._requests = [cleanup.enter_context(light), cleanup.enter_context(heavy)]
        with light_end, heavy_end:
            first = new_interpreter(own_group=True)
            self._group = first.process.pid
            cleanup.callback(first.process.wait)
            cleanup.callback(lifeline.cut)
            cleanup.callback(_signal_group, self._group, signal.SIGKILL)
            first.run(_SERVE, ["fork-server", "light", light_end.fileno(), lifeline.child_end])
            lifeline.attach(self._group, whole_group=True)
            second = Spare(*_fork(light, SAME_GROUP))
            second.run(_SERVE, ["fork-server", "torch", heavy_end.fileno()])


def _fork(requests: socket.socket, group: bytes) -> tuple[ServedProcess, socket.socket]:
    (link, link_end), (reports, reports_end) = socket_pair(), socket_pair()
    with link_end, reports_end, contextlib.suppress(ConnectionError):  # `pid` will tell
        socket.send_fds(requests, [group], [link_end.fileno(), reports_end.fileno()])
    return ServedProcess(reports), link


def _peek(requests: socket.socket) -> bytes | None:
    """`READY`, None while the server imports, or nothing once it has died."""
    try:
        requests.send(b"")  # fails if it has died, while a read would still find its `READY`
        return requests.recv(len(READY), socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


def _signal_group(group: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)
