"""The relay role: fetches each version of the weights once, and serves it to many actors."""

from collections.abc import Callable

from ..core.experience import Weights
from ..processes.stopwatch import WAITING, Stopwatch
from ..protocol.sockets import Server
from ..protocol.weights import WeightsReader, WeightsServer

_LOOK_SECONDS = 0.005  # for a new version, while nobody asks


class Relay:
    """Holds one version and no state, so a successor needs nothing of it."""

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
