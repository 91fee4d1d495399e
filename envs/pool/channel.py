"""The socket between a pool and one worker.

A step is one byte each way. The system call that carries it is also the memory fence, on every
processor: what was written to shared memory before a send is seen after the receive.
"""

import contextlib
import os
import pickle
import select
import socket
import time
from typing import Any

import cloudpickle

MESSAGE = 255  # announces a pickle. Smaller bytes name a buffer.
_SPIN_SECONDS = 200e-6  # about what a sleep and a wake-up cost
_LENGTH_BYTES = 8


def encode(message: Any) -> bytes:
    """Pickles a message for `Channel.send`. Steps need none.

    Pickle is safe here, since both ends are our own processes.
    """
    data = cloudpickle.dumps(message)
    return bytes([MESSAGE]) + len(data).to_bytes(_LENGTH_BYTES) + data


class Channel:
    """One end of that socket. Sending and receiving raise EOFError once either side has hung up."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, data: bytes, timeout: float | None = None) -> None:
        """Sends a buffer's number as one byte, or a message that `encode` made."""
        try:
            if len(data) > 1:  # it may not fit the socket's buffer
                self._socket.settimeout(timeout)
            self._socket.sendall(data)
            if len(data) > 1:
                self._socket.settimeout(None)
        except TimeoutError:
            raise
        except OSError:
            raise EOFError from None

    def wait(self, timeout: float | None) -> bool:
        """Returns whether something arrives within the timeout.

        It spins briefly, giving way to any process that has work, and then sleeps.
        """
        deadline = time.perf_counter() + _SPIN_SECONDS
        while not self._poll.poll(0):
            if time.perf_counter() > deadline:
                return bool(self._poll.poll(None if timeout is None else max(0, timeout) * 1000))
            os.sched_yield()
        return True

    def receive(self) -> Any:
        """Blocks until it can return a buffer's number or an unpickled message."""
        try:
            (kind,) = self._socket.recv(1)
            if kind != MESSAGE:
                return kind
            data = self._read(int.from_bytes(self._read(_LENGTH_BYTES)))
        except (OSError, ValueError):  # nothing came, since the other side has hung up
            raise EOFError from None
        return pickle.loads(data)

    def hang_up(self) -> None:
        """Shuts the connection down, which wakes whoever waits at either end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _read(self, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            if not (part := self._socket.recv(count - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += part
        return data
