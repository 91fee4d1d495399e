"""Requests and replies over ZeroMQ. Every wait has a deadline and every queue a bound."""

import contextlib
import functools
import logging
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import zmq

from ..core.errors import ConfigError, CrashError, RunError
from ..processes.stopwatch import WAITING, Stopwatch
from . import codec
from .codec import ProtocolError, SupersededError
from .keys import Keys
from .messages import Message, Probe, Receipt, Refused

QUEUE_LIMIT = 8  # messages for each peer, in each direction
PROBE_SECONDS = 3.0
_LEAST_PROBES, _MOST_PROBES = 2, 32  # that a connection is given before a new one replaces it
_REQUESTS_PER_TURN = 64  # so that a flood cannot keep a server from its other duties

Address = str | Callable[[], str]  # a function, for a server that may restart elsewhere
Handler = Callable[[Message, "Request"], Message | None]  # gives None to answer later, by `reply`
Reply = TypeVar("Reply", bound=Message)
Expected = type[Reply] | tuple[type[Reply], ...]
_log = logging.getLogger(__name__)


class RefusedError(RunError):
    """A server refused a request."""


class Transport(contextlib.AbstractContextManager["Transport"]):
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
        self._held = weakref.WeakSet[Request]()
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

    def serve(self, handle: Handler, timeout: float, watch: Stopwatch | None = None) -> None:
        """Answers the requests that come within `timeout`, and charges the time to a `watch`."""
        for turn in range(_REQUESTS_PER_TURN):
            frames = _receive(self._socket, 0 if turn else timeout)
            if watch:
                watch.lap("messages" if turn else WAITING)
            if frames is None:
                return
            peer, *frames = frames
            request = Request(bytes(peer), codec.request_id_of(frames[0]) if frames else 0)
            try:
                message = codec.decode(frames)
                if isinstance(message, Probe):
                    self.reply(request, Receipt(held=request in self._held))
                elif reply := handle(message, request):
                    self.reply(request, reply)
                else:
                    self._held.add(request)
            except ProtocolError as error:
                self.refuse(request, error)

    def reply(self, request: Request, message: Message) -> None:
        _send(self._socket, [request.peer, *codec.encode(message, request.id)])

    def refuse(self, request: Request, error: ProtocolError) -> None:
        """Answers with `Refused`, which the client raises as an error."""
        self.refused += 1
        if self.refused.bit_count() == 1:  # ever more rarely, so a flood cannot fill the log
            _log.warning("refused request %d: %s", self.refused, error)
        self.reply(
            request, Refused(reason=str(error), superseded=isinstance(error, SupersededError))
        )


def unexpected(message: Message, server: str) -> ProtocolError:
    """The error for a valid message that went to the wrong kind of server."""
    return ProtocolError(f"{type(message).__name__} is no request for {server}")


class Client:
    """A connection to one server, with one request under way at a time.

    A request is sent again only if it was lost. While its reply is overdue, `receive` sends a small
    `Probe` every `probe_seconds`, which follows the request and learns whether the server holds it.
    """

    def __init__(
        self,
        transport: Transport,
        address: Address,
        server: str,
        probe_seconds: float = PROBE_SECONDS,
    ) -> None:
        self._transport, self._server, self._probe_seconds = transport, server, probe_seconds
        self._locate = address if callable(address) else lambda: address
        self._address = self._locate()
        self._socket = self._connect()
        self._spare: zmq.Socket | None = None  # to a silent server, for probes alone
        self._request: Message | None = None
        self._request_id = 0
        self._quiet_since = 0.0  # the last probe, or the last word from the server
        self._probes = self._spare_answers = 0  # rounds of them since that word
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

    def receive(self, expected: Expected[Reply], timeout: float) -> Reply | None:
        """The next reply to the latest request, or None if it does not come in time."""
        if self._transport.run_servers:
            self._transport.run_servers()
            timeout = 0
        deadline = time.monotonic() + timeout
        while frames := _receive(self._socket, max(0, deadline - time.monotonic())):
            self._end_silence()
            self._patience = _LEAST_PROBES
            if codec.request_id_of(frames[0]) != self._request_id:
                continue
            try:
                reply = codec.decode(frames)
            except ProtocolError as error:
                raise RunError(f"bad reply from {self._server}: {error}") from None
            if isinstance(reply, Receipt):
                if self._request and not reply.held:
                    self.send(self._request)
                continue
            self._request = None
            if isinstance(reply, Refused):
                # It may be superseded by its own predecessor's late message, so it starts anew.
                kind = CrashError if reply.superseded else RefusedError
                raise kind(f"{self._server} refused: {reply.reason}")
            if not isinstance(reply, expected):
                raise RunError(f"bad reply from {self._server}: {type(reply).__name__}")
            return reply
        if self._request is not None:
            self._follow_up(self._request)
        return None

    def call(self, message: Message, expected: Expected[Reply], timeout: float) -> Reply | None:
        """Sends a request and waits for its reply. Returns None if that does not come in time."""
        self.send(message)
        deadline = time.monotonic() + timeout
        while True:
            left = deadline - time.monotonic()
            reply = self.receive(expected, min(max(left, 0), 1))
            if reply is not None or left <= 0:
                return reply

    def _connect(self) -> zmq.Socket:
        socket = self._transport.socket(zmq.DEALER)
        socket.connect(self._address)
        return socket

    def _follow_up(self, request: Message) -> None:
        """Probes for an overdue reply, and leaves a server that has moved or a dead connection."""
        if self._locate() != self._address:
            self.send(request)
        elif time.monotonic() - self._quiet_since > self._probe_seconds:
            self._probe()
            if self._spare_answers >= self._patience:
                # The next gets more time, so that a large message crosses a slow network.
                self._patience = min(2 * self._patience, _MOST_PROBES)
                self._reconnect()
                self.send(request)

    def _probe(self) -> None:
        """Sends a probe, and after an unanswered one also on a spare connection.

        A server that is slow answers on neither. If it answers on the spare, the first is at fault.
        """
        probe = codec.encode(Probe(), self._request_id)
        _send(self._socket, probe)
        if self._spare and list(iter(functools.partial(_receive, self._spare, 0), None)):
            self._spare_answers += 1
        elif (self._probes % _MOST_PROBES).bit_count() == 1:
            # After 1, 2, 4… rounds, since the network may have left the spare dead too.
            self._replace_spare(self._connect())
        if self._spare:
            _send(self._spare, probe)
        self._quiet_since, self._probes = time.monotonic(), self._probes + 1

    def _reconnect(self) -> None:
        self._socket.close()
        self._address = self._locate()
        self._socket = self._connect()
        self._end_silence()

    def _end_silence(self) -> None:
        self._quiet_since, self._probes, self._spare_answers = time.monotonic(), 0, 0
        self._replace_spare(None)

    def _replace_spare(self, spare: zmq.Socket | None) -> None:
        if self._spare:
            self._spare.close()
        self._spare = spare
