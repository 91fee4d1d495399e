"""Which rollouts make up a batch, and when the actors get new weights."""

import logging
import statistics
import time
from collections.abc import Callable
from typing import Protocol

from ..configs.schema import Config
from ..core.experience import Round, Version
from ..core.rollouts import RolloutChunk
from ..protocol.clients import QueueReader

_SLOWEST, _SLACK_SECONDS = 2, 0.05  # times the usual pace, at which an actor's rollout ends early
_FIRST_PATIENCE, _MOST_PATIENCE = 2.0, 16.0  # seconds after that, until a round goes on without it
_log = logging.getLogger(__name__)


class RolloutSource(Protocol):
    late_steps: int = 0
    """Those that came after their round, and were left out."""

    def next(self, timeout: float) -> list[RolloutChunk]:
        """The chunks of the next batch, or none yet. Call it again once they are trained on."""
        ...


class FreeRunning(RolloutSource):
    """Takes rollouts as they come, until they have the rows for one update."""

    def __init__(self, config: Config, queue: QueueReader) -> None:
        self._queue = queue
        self._wanted = -(
            -config.learner.batch_size // config.actors.envs // config.agent.rollout_length
        )
        self._chunks: list[RolloutChunk] = []

    def next(self, timeout: float) -> list[RolloutChunk]:
        received = self._queue.receive(self._wanted, timeout)
        self._chunks += [one.chunk for one in received if one.chunk.steps]
        if len(self._chunks) < self._wanted:
            return []
        chunks, self._chunks = self._chunks, []
        return chunks


class Rounds(RolloutSource):
    """In each round, every actor makes one rollout with the weights that `publish` gave out for it.

    A strict round opens once the last has been trained on, and an overlapped one just before that.
    If the run may be `timed`, a slow actor's rollout ends early. An actor that stays silent even
    then is not waited for again until it is heard from.
    """

    def __init__(
        self, config: Config, queue: QueueReader, publish: Callable[[Round], Version], timed: bool
    ) -> None:
        self._queue, self._publish, self._actors = queue, publish, config.actors.count
        self._overlaps = config.agent.rollout_mode == "overlapped"
        self._timed = timed and self._actors > 1
        self._round, self._patience = Round(0, 0.0), _FIRST_PATIENCE
        self._version: Version | None = None  # of the round that is open
        self._awaited = set(range(self._actors))
        self._delivered: list[tuple[int, RolloutChunk]] = []
        self._due_at = 0.0
        self._given_up: set[int] = set()
        self.paused: Callable[[], bool] = lambda: False
        """Whether the actors are made to wait, so that their silence means nothing."""

    def next(self, timeout: float) -> list[RolloutChunk]:
        if self._version is None:
            self._open()
        for shipment in self._queue.receive(self._actors, timeout):
            self._take(shipment.slot, shipment.chunk)
        if self.paused():
            self._due_at = max(self._due_at, time.monotonic() + self._round.seconds)
        overdue = self._timed and time.monotonic() > self._due_at + self._patience
        if not self._delivered or (self._awaited and not overdue):
            return []
        chunks = self._close()
        if self._overlaps or not chunks:
            self._open()
        return chunks

    def _open(self) -> None:
        self._version = self._publish(self._round)
        self._due_at = time.monotonic() + self._round.seconds

    def _take(self, slot: int, chunk: RolloutChunk) -> None:
        # Patience counts from the latest news, since the learner may have been busy until now.
        # Where the round has no time yet, this actor's pace stands in.
        now, seconds = time.monotonic(), self._round.seconds
        if chunk.version == self._version:
            self._delivered.append((slot, chunk))
            self._awaited.discard(slot)
            self._due_at = max(self._due_at, now + (0 if seconds else chunk.seconds))
        else:  # so its actor begins this round's only now
            self._awaited.add(slot)
            self._due_at = max(self._due_at, now + (seconds or chunk.seconds))
            self._leave_out(slot, chunk)
        self._given_up.discard(slot)

    def _leave_out(self, slot: int, chunk: RolloutChunk) -> None:
        self.late_steps += chunk.steps
        if chunk.steps and slot in self._given_up:
            # Or whatever is slow in an environment, such as a reset, would never be trained on.
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
            text = (
                "actor %d missed its round, so %d steps are not trained on. Rounds now wait %g s."
            )
            _log.warning(text, slot, chunk.steps, self._patience)

    def _close(self) -> list[RolloutChunk]:
        delivered = sorted(self._delivered, key=lambda one: one[0])  # whichever came first
        chunks = [chunk for _, chunk in delivered if chunk.steps]
        seconds = self._round.seconds
        if self._timed and chunks:
            usual = statistics.median_low(chunk.seconds for chunk in chunks)
            seconds = _SLOWEST * usual + _SLACK_SECONDS
        self._round, self._version = Round(self._round.number + 1, seconds), None
        self._given_up |= self._awaited
        self._awaited, self._delivered = {slot for slot, _ in delivered}, []
        return chunks
