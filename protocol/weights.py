"""How weights travel: requests that a learner or a relay answers, and those of the grid."""

from collections.abc import Callable

from ..core.experience import Version, Weights
from ..processes.stopwatch import WAITING, Stopwatch
from .membership import Membership
from .messages import Done, GetWeights, GridWeights, Message, NewWeights, Orders
from .sockets import Address, Client, Request, Server, Transport, unexpected

_LOOK_SECONDS = 0.005  # for a new version, while nobody asks a relay


class WeightsReader:
    """A client that pulls the newest weights.

    So a slow reader skips versions and a late one waits for none.
    """

    def __init__(self, transport: Transport, address: Address) -> None:
        self.version: Version | None = None
        self._client = Client(transport, address, "the learner")

    def ask(self, min_env_steps: int = 0, wait: bool = False) -> None:
        """Requests newer weights, unless a request is under way.

        None come before the run has taken `min_env_steps` steps. With `wait`, the server holds the
        request until it has some.
        """
        if not self._client.busy:
            self._client.send(GetWeights(have=self.version, min_env_steps=min_env_steps, wait=wait))

    def collect(self, timeout: float) -> Weights | None:
        """Returns the weights that `ask` requested, or None if no new ones have come."""
        reply = self._client.receive((NewWeights, Done), timeout) if self._client.busy else None
        if not isinstance(reply, NewWeights):
            return None
        self.version = reply.weights.version
        return reply.weights

    def poll(self, timeout: float) -> Weights | None:
        """Like `collect`, but asks for the first weights by itself, and waits only for those."""
        if self.version is None:
            self.ask()
        return self.collect(0 if self.version else timeout)


class GridSender:
    """Sends the coordinator the learner's weights, whenever the grid needs them."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._client = Client(membership.transport, membership.coordinator, "the coordinator")
        self._answered: Orders | None = None

    @property
    def held(self) -> bool:
        """Whether training should wait for the evaluator."""
        return self._membership.orders.held

    def step(self, newest: Callable[[], Weights]) -> None:
        orders = self._membership.orders
        if self._client.busy and not self._client.receive(Done, 0):
            return
        # Renewed orders are answered again, since a new coordinator may lack the last answer.
        if orders.weights_due is not None and orders is not self._answered:
            self._answered = orders
            self._client.send(GridWeights(multiple=orders.weights_due, weights=newest()))


class WeightsServer:
    """Answers with the `current` weights, and holds requests while there are none.

    `env_steps` tells the run's total, and `name` is its owner's in errors.
    """

    def __init__(
        self,
        server: Server,
        name: str,
        current: Callable[[], Weights | None],
        env_steps: Callable[[], int],
    ) -> None:
        self.sent_bytes = 0
        self._server, self._name = server, name
        self._current, self._env_steps = current, env_steps
        self._held: dict[bytes, tuple[GetWeights, Request]] = {}  # one for each peer

    def serve(self, timeout: float) -> None:
        held, self._held = self._held, {}
        for message, request in held.values():
            if reply := self._handle(message, request):
                self._server.reply(request, reply)
        self._server.serve(self._handle, timeout)

    def counters(self) -> dict[str, float]:
        return {"sent_weights_bytes": self.sent_bytes, "refused_requests": self._server.refused}

    def _handle(self, message: Message, request: Request) -> Message | None:
        if not isinstance(message, GetWeights):
            raise unexpected(message, self._name)
        if message.min_env_steps > self._env_steps():
            return Done()
        weights = self._current()
        if weights and weights.version != message.have:
            self.sent_bytes += sum(array.nbytes for array in weights.arrays.values())
            return NewWeights(weights=weights)
        if weights and not message.wait:
            return Done()
        self._held[request.peer] = message, request
        return None


class Relay:
    """The relay role: fetches each version of the weights once, and serves it to many actors.

    It holds no other state, so a successor needs nothing of it.
    """

    def __init__(self, source: WeightsReader, server: Server, env_steps: Callable[[], int]) -> None:
        self._source, self._server = source, server
        self._served = WeightsServer(server, "a relay", self._hand_out, env_steps)
        self._weights: Weights | None = None
        self._versions = 0
        self._watch = Stopwatch("weights")

    def step(self, timeout: float) -> None:
        self._server.wait(min(timeout, _LOOK_SECONDS))
        self._watch.lap(WAITING)
        if weights := self._source.collect(0):
            self._weights, self._versions = weights, self._versions + 1
        self._served.serve(0)
        self._watch.lap("weights")

    def counters(self) -> dict[str, float]:
        return self._watch.counters() | self._served.counters() | {"versions": self._versions}

    def _hand_out(self) -> Weights | None:
        # Only now, so that the learner copies no version that nobody will use.
        self._source.ask(wait=True)
        return self._weights
