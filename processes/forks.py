"""Fork servers: processes that import large libraries once, and then fork a spare on request.

A server starts no thread, makes no CUDA context and imports no user's module, so its forks are
sound.
"""

import contextlib
import gc
import importlib
import math
import os
import signal
import socket
import weakref
from collections.abc import Sequence
from typing import NoReturn

from . import keeper
from .child import Child, socket_pair
from .keeper import Job
from .watchdog import AwakeClock

_READY = b"r"
_LOOK_SECONDS = 0.1


class Forks:
    """Two fork servers: one that imports the `light` modules, and a fork of it for the `heavy` too.

    They die with this process. If one is killed, its forks live on, and new servers take over.
    """

    def __init__(self, light: Sequence[str], heavy: Sequence[str]) -> None:
        self._modules = {"light": light, "heavy": heavy}
        self._servers: list[Child] = []
        self._requests: list[socket.socket] = []

    def is_ready(self) -> bool:
        """Whether `start` would not have to wait for imports. It starts the servers if need be."""
        if not keeper.CAN_FORK:
            return True
        states = [_peek(one) for one in self._requests]
        if not states or b"" in states:
            self._start_servers()
            return False
        self._wake()
        return all(states)

    def start(self, job: Job, heavy: bool, timeout: float = math.inf) -> Child:
        """Starts a child as a fork, or as a new interpreter where there are no forks.

        Raises ChildProcessError if the server dies, or has not answered after `timeout` seconds.
        """
        self.is_ready()
        child = Child(job, _ask(self._requests[heavy]) if keeper.CAN_FORK else None)
        clock = AwakeClock()
        try:
            while not child.started(_LOOK_SECONDS):
                self._wake()
                if keeper.CAN_FORK and clock() > timeout:
                    self.close()
                    raise ChildProcessError(
                        f"the fork server has not answered for {timeout:g} s (cluster.timeout, and "
                        "the time for imports)"
                    )
            if not child.pid:
                raise ChildProcessError("the fork server has died")
        except BaseException:
            child.end()
            raise
        return child

    def close(self) -> None:
        """Ends the servers, until the next request."""
        while self._servers:
            self._servers.pop().end()
        while self._requests:
            self._requests.pop().close()

    def _wake(self) -> None:
        for server in self._servers:
            if server.poll() is None and server.stopped:
                server.signal(signal.SIGCONT, whole_group=True)

    def _start_servers(self) -> None:
        self.close()
        for name, modules in self._modules.items():
            ours, theirs = socket_pair()
            with theirs:
                files = [theirs.fileno()]
                job = Job(f"fork-server {name}", f"{__name__}:serve", files, modules)
                spare = _ask(self._requests[0]) if self._requests else None
                self._servers.append(Child(job._replace(ends_orphans=False), spare))
            self._requests.append(ours)


def _ask(requests: socket.socket) -> socket.socket:
    """Asks a server for a spare, and returns the socket to it at once."""
    ours, theirs = socket_pair()
    with theirs, contextlib.suppress(ConnectionError):  # the child will tell that it has died
        socket.send_fds(requests, [b" "], [theirs.fileno()])
    return ours


def _peek(requests: socket.socket) -> bytes | None:
    """`_READY`, None while the server imports, or nothing once it has died."""
    try:
        requests.send(b"")  # fails if it has died, while a read would still find its `_READY`
        return requests.recv(len(_READY), socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


def serve(descriptor: int, *modules: str) -> NoReturn:
    """A fork server's life. It ends with its requests."""
    gc.disable()
    for module in modules:
        with contextlib.suppress(Exception):  # the child that needs it will report it
            importlib.import_module(module)
    # torch's would take its operators apart at each fork's exit.
    for finalizer in list(weakref.finalize._registry):  # pyright: ignore
        finalizer.atexit = False
    gc.freeze()  # or each fork's first collection would write to every page
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nobody has to reap the keepers
    with socket.socket(fileno=descriptor) as requests, contextlib.suppress(ConnectionError):
        requests.send(_READY)
        while files := socket.recv_fds(requests, 1, 1)[1]:
            with socket.socket(fileno=files[0]) as link:
                if not os.fork():
                    requests.close()
                    keeper.keep(link)
    os._exit(0)
