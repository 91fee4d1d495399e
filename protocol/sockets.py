"""Requests and replies over ZeroMQ. Every wait has a deadline and every queue a bound."""

import contextlib
import logging
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import zmq

from ..core.errors import ConfigError, RunError
from . import codec
from .codec import ProtocolError, SupersededError
from .keys import Keys
from .messages import Message, Probe, Receipt, Refused, Wait

QUEUE_LIMIT = 8  # messages for each peer, in each direction
PROBE_SECONDS = 3.0
_LEAST_PROBES, _MOST_PROBES = 2, 32  # that a connection is given before a new one replaces it
_REQUESTS_PER_TURN = 64  # so that a flood cannot keep a server from its other duties

Address = str | Callable[[], str]  # a function, for a server that may restart elsewhere
Reply = TypeVar("Reply", bound=Message)
_log = logging.getLogger(__name__)


class RefusedError(RunError):
    """A server refused a request. With `superseded`, a newer process has the sender's slot."""

    def __init__(self, message: str, superseded: bool = False) -> None:
        super().__init__(message)
        self.superseded = superseded


class Transport:
    """Makes a process's ZeroMQ sockets, with CURVE keys if given, and closes them on exit.

    An inline run has all roles in one thread, where waiting would be for ever. It sets
    `run_servers`, and each wait becomes one turn for the servers.
    """

    def __init__(self, keys: Keys | None = None) -> None:
        self.run_servers: Callable[[], None] | None = None
        self._context = zmq.Context()
        self._keys = keys
        self._authenticator = None

    def socket(self, kind: int) -> zmq.Socket:
        """A new socket with bounded queues and, given keys, encryption."""
        socket = self._context.socket(kind)
        socket.sndhwm = socket.rcvhwm = QUEUE_LIMIT
        socket.linger = 0
        # Far above the codec's limit, which can still say why; ZeroMQ just drops the connection.
        socket.maxmsgsize = 2 * codec.MAX_MESSAGE_BYTES
        if self._keys:
            socket.curve_publickey, socket.curve_secretkey = self._keys
            if kind == zmq.ROUTER:
                self._admit_only(self._keys)
                socket.curve_server = True
            else:
                socket.curve_serverkey = self._keys.public
        return socket

    def pause(self, seconds: float) -> None:
        """Sleeps, except in an inline run, where no other role could work meanwhile."""
        if not self.run_servers:
            time.sleep(seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy(linger=200)  # time for the last replies to leave

    def _admit_only(self, keys: Keys) -> None:
        """Starts the authenticator that refuses clients without these keys, once."""
        from zmq.auth.thread import ThreadAuthenticator  # late, since it brings asyncio

        if self._authenticator is None:
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            self._authenticator.configure_curve_callback("*", keys)


def _send(socket: zmq.Socket, frames: list[Any]) -> None:
    with contextlib.suppress(zmq.Again):  # a full queue is a lost message, which probes reveal
        socket.send_multipart(frames, zmq.NOBLOCK, copy=False)


def _receive(socket: zmq.Socket, timeout: float) -> list[memoryview] | None:
    if not zmq.zmq_poll([(socket, zmq.POLLIN)], round(timeout * 1000)):
        return None
    return [frame.buffer for frame in socket.recv_multipart(copy=False)]


@dataclass(frozen=True)
class Request:
    """Where a reply must go: the client's socket, and its number for the request.

    A handler that will answer later keeps this object. If it drops it unanswered, the request
    counts as lost, and its client sends it again.
    """

    peer: bytes
    id: int


class Server:
    """A listening socket that decodes requests, passes them to a handler and sends the replies."""

    def __init__(self, transport: Transport, address: str) -> None:
        self.refused = 0
        self._held = weakref.WeakValueDictionary[tuple[bytes, int], Request]()
        self._socket = transport.socket(zmq.ROUTER)
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            self._socket.close()
            raise ConfigError(f"cluster: cannot listen on {address}: {error}") from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def listen_again(self) -> None:
        """Makes a new socket file for an `ipc://` address, in place of one that was deleted."""
        self._socket.bind(self.address)

    def wait(self, timeout: float) -> bool:
        """Waits up to `timeout` seconds for a request, and returns whether one has come."""
        return bool(zmq.zmq_poll([(self._socket, zmq.POLLIN)], round(timeout * 1000)))

    def serve(self, handle: Callable[[Message, Request], Message | None], timeout: float) -> None:
        """Answers waiting requests. `handle` returns None to answer later, by `reply`."""
        for turn in range(_REQUESTS_PER_TURN):
            frames = _receive(self._socket, 0 if turn else timeout)
            if frames is None:
                return
            peer, *frames = frames
            request = Request(bytes(peer), codec.request_id_of(frames[0]) if frames else 0)
            try:
                message = codec.decode(frames)
                if isinstance(message, Probe):
                    reply = Receipt(held=(request.peer, request.id) in self._held)
                else:
                    reply = handle(message, request)
                    if reply is None or isinstance(reply, Wait):
                        self._held[request.peer, request.id] = request
                if reply is not None:
                    self.reply(request, reply)
            except ProtocolError as error:
                self.refuse(request, str(error), isinstance(error, SupersededError))

    def reply(self, request: Request, message: Message) -> None:
        _send(self._socket, [request.peer, *codec.encode(message, request.id)])

    def refuse(self, request: Request, reason: str, superseded: bool = False) -> None:
        """Answers with `Refused`, which the client raises as a RefusedError."""
        self.refused += 1
        if self.refused.bit_count() == 1:  # ever more rarely, so a flood cannot fill the log
            _log.warning("refused request %d: %s", self.refused, reason)
        self.reply(request, Refused(reason=reason, superseded=superseded))


def unexpected(message: Message, server: str) -> ProtocolError:
    """The error for a valid message that went to the wrong kind of server."""
    return ProtocolError(f"{type(message).__name__} is no request for {server}")


class Client:
    """A connection to one server, with one request under way at a time.

    A request is sent again only if it was lost. While its reply is overdue, `receive` sends a small
    `Probe` every `probe_seconds`, which follows the request and learns whether the server holds it.
    `wait_reason` says why, if the server has told it to wait.
    """

    def __init__(
        self,
        transport: Transport,
        address: Address,
        server: str,
        probe_seconds: float | None = None,
    ) -> None:
        self.wait_reason: str | None = None
        self._transport, self._server, self._probe_seconds = transport, server, probe_seconds
        self._locate = address if callable(address) else lambda: address
        self._address = self._locate()
        self._socket = self._connect()
        self._spare: _SpareConnection | None = None
        self._request: Message | None = None
        self._request_id = 0
        self._quiet_since = 0.0  # the last probe, or the last word from the server
        self._probed = False  # and no word has come since
        self._patience = _LEAST_PROBES

    @property
    def busy(self) -> bool:
        """Whether a request is still unanswered."""
        return self._request is not None

    def send(self, message: Message) -> None:
        """Starts a request. The reply to an earlier one will be ignored."""
        if self._locate() != self._address:
            self._reconnect()
        # Each copy has its own id, so that a receipt for a lost one is not taken for the next.
        _send(self._socket, codec.encode(message, self._request_id + 1))
        if not self.busy:  # else the silence goes on, and may still show a dead connection
            self._quiet_since = time.monotonic()
        self._request, self._request_id = message, self._request_id + 1
        self.wait_reason = None

    def receive(
        self, expected: type[Reply] | tuple[type[Reply], ...], timeout: float
    ) -> Reply | None:
        """The reply to the request under way, or None if it does not come in time."""
        if self._transport.run_servers:
            self._transport.run_servers()
            timeout = 0
        deadline = time.monotonic() + timeout
        while frames := _receive(self._socket, max(0, deadline - time.monotonic())):
            self._end_silence()
            self._patience = _LEAST_PROBES
            if self._request is None or codec.request_id_of(frames[0]) != self._request_id:
                continue
            reply = self._decode(frames)
            if isinstance(reply, Wait):
                self.wait_reason = reply.reason
                continue
            if isinstance(reply, Receipt):
                if not reply.held:
                    self.send(self._request)
                continue
            self._request = None
            if isinstance(reply, Refused):
                raise RefusedError(f"{self._server} refused: {reply.reason}", reply.superseded)
            if not isinstance(reply, expected):
                raise RunError(f"bad reply from {self._server}: {type(reply).__name__}")
            return reply
        if self._request is not None:
            self._follow_up(self._request)
        return None

    def receive_again(self, expected: type[Reply], timeout: float) -> Reply | None:
        """A further reply to the request that was answered last, if one comes in time."""
        frames = _receive(self._socket, timeout)
        if not frames or codec.request_id_of(frames[0]) != self._request_id:
            return None
        reply = self._decode(frames)
        return reply if isinstance(reply, expected) else None

    def call(
        self, message: Message, expected: type[Reply] | tuple[type[Reply], ...], timeout: float
    ) -> Reply | None:
        """Sends a request and waits for its reply. Returns None if that does not come in time."""
        self.send(message)
        deadline = time.monotonic() + timeout
        while True:
            left = deadline - time.monotonic()
            reply = self.receive(expected, min(max(left, 0), 1))
            if reply is not None or left <= 0:
                return reply

    def _decode(self, frames: list[memoryview]) -> Message:
        try:
            return codec.decode(frames)
        except ProtocolError as error:
            raise RunError(f"bad reply from {self._server}: {error}") from None

    def _connect(self) -> zmq.Socket:
        socket = self._transport.socket(zmq.DEALER)
        socket.connect(self._address)
        return socket

    def _follow_up(self, request: Message) -> None:
        """Probes for an overdue reply, and leaves a server that has moved or a dead connection."""
        if self._locate() != self._address:
            self.send(request)
        elif time.monotonic() - self._quiet_since > (self._probe_seconds or PROBE_SECONDS):
            probe = codec.encode(Probe(), self._request_id)
            _send(self._socket, probe)
            if self._probed:
                self._spare = self._spare or _SpareConnection(self._connect)
                self._spare.probe(probe)
            self._quiet_since, self._probed = time.monotonic(), True
            if self._spare and self._spare.answers >= self._patience:
                # The next gets more time, so that a large message crosses a slow network.
                self._patience = min(2 * self._patience, _MOST_PROBES)
                self._reconnect()
                self.send(request)

    def _reconnect(self) -> None:
        self._socket.close()
        self._address = self._locate()
        self._socket = self._connect()
        self._end_silence()

    def _end_silence(self) -> None:
        self._quiet_since, self._probed = time.monotonic(), False
        if self._spare:
            self._spare.close()
            self._spare = None


class _SpareConnection:
    """A second connection to a silent server, which carries only probes.

    A server that is slow answers on neither. If it answers here, the first connection is at fault.
    """

    def __init__(self, connect: Callable[[], zmq.Socket]) -> None:
        self.answers = 0  # how many rounds of probes were answered
        self._connect, self._socket = connect, connect()
        self._unanswered, self._patience = 0, _LEAST_PROBES

    def probe(self, frames: list[codec.Frame]) -> None:
        """Counts an answer to the earlier probes, and sends the next."""
        if list(iter(lambda: _receive(self._socket, 0), None)):
            self.answers, self._unanswered = self.answers + 1, 0
        elif self._unanswered >= self._patience:  # the network may have left this one dead too
            self._socket.close()
            self._socket = self._connect()
            self._unanswered, self._patience = 0, min(2 * self._patience, _MOST_PROBES // 2)
        _send(self._socket, frames)
        self._unanswered += 1

    def close(self) -> None:
        self._socket.close()
