"""The replay role for rollouts: a queue that hands out each chunk once, and holds actors back."""

import itertools
import math

import numpy as np

from ..configs.schema import Config
from ..core.errors import BadValueError
from ..core.experience import STATE, Layout, as_wide_as, check_array, check_columns, count_bytes
from ..core.rollouts import ACTED, FRAME_INDEX, NO_STATE, STATE_INDEX, RolloutChunk, rollout_columns
from ..processes.stopwatch import Stopwatch
from ..protocol import packing
from ..protocol.codec import ProtocolError
from ..protocol.messages import Dequeue, Dequeued, Done, Enqueue, Message
from ..protocol.sockets import Request, Server, unexpected
from .server import check_range, check_slot


class QueueServer:
    """Answers `Enqueue` and `Dequeue` requests for one shard. It holds one chunk for each actor.

    An actor gets its reply only once the learner has confirmed that it has the chunk. So nothing
    is lost with this process: the actors send their chunks again to its successor.
    """

    def __init__(self, config: Config, layout: Layout, server: Server) -> None:
        self._actors, self._layout, self._server = config.actors, layout, server
        self._waiting: dict[int, tuple[Enqueue, Request]] = {}  # by slot, oldest first
        self._asking: tuple[Dequeue, Request] | None = None
        self._collected = 0
        self._watch = Stopwatch("inserting", "messages")

    def step(self, timeout: float) -> None:
        self._server.serve(self._handle, timeout, self._watch)

    def counters(self) -> dict[str, float]:
        chunks = [one.chunk for one, _ in list(self._waiting.values())]
        return self._watch.counters() | {
            "collected_steps": self._collected,
            "stored_steps": sum(chunk.steps for chunk in chunks),
            "stored_bytes": sum(map(_size_of, chunks)),
            "refused_requests": self._server.refused,
        }

    def _handle(self, message: Message, request: Request) -> None:
        self._watch.lap("messages")
        if isinstance(message, Enqueue):
            check_slot(message.slot, self._actors.count)
            check_rollouts(message.chunk, self._layout, self._actors.envs, f"actor {message.slot}")
            self._waiting[message.slot] = message, request
            self._watch.lap("inserting")
        elif isinstance(message, Dequeue):
            self._release(message)
            self._asking = message, request
        else:
            raise unexpected(message, "a queue of rollouts")
        if self._asking and self._waiting:
            (asked, asker), self._asking = self._asking, None
            oldest = itertools.islice(self._waiting.values(), asked.most)
            self._server.reply(asker, Dequeued(shipments=[one for one, _ in oldest]))

    def _release(self, asked: Dequeue) -> None:
        """Lets the actors go on whose chunks the learner has."""
        for name in asked.received:
            held = self._waiting.get(name[0])
            if held and held[0].name == name:
                del self._waiting[name[0]]
                self._collected += held[0].chunk.steps
                self._server.reply(held[1], Done())


def check_rollouts(chunk: RolloutChunk, layout: Layout, envs: int, source: str) -> None:
    """Raises ProtocolError unless the learner can trust the chunk."""
    rows = chunk.rows
    try:
        times = max([1, *rows[ACTED].shape[:1]]) if ACTED in rows else 1
        check_columns(
            rows, as_wide_as(rows, rollout_columns(layout), layout.ragged, 2), times, envs
        )
        if times > 2 * layout.trained_steps + 1:  # each step may bring a final row of its own
            raise BadValueError(f"{times} rows are too many for agent.rollout_length")
        if not 0 <= chunk.seconds < math.inf:
            raise BadValueError(f"a rollout cannot take {chunk.seconds} seconds")
        if rows[ACTED][-1].any():
            raise BadValueError("its last row has an action, whose outcome is missing")
        if (chunk.states is None) == (STATE in layout.records):
            raise BadValueError("it should have states exactly if the agent has memory")
        if chunk.states is not None:
            count, (shape, dtype) = max([0, *chunk.states.shape[:1]]), layout.records[STATE]
            check_array(STATE, chunk.states, (count, *shape), dtype)
            check_range(STATE_INDEX, rows[STATE_INDEX], NO_STATE, count - 1)
            check_range(f"the first {STATE_INDEX}", rows[STATE_INDEX][0], 0, count - 1)
        if tuple(chunk.frames) != layout.packed:
            raise BadValueError(f"its frames are {list(chunk.frames)!s:.200}, not {layout.packed}")
        for name, packed in chunk.frames.items():
            check_range(FRAME_INDEX, rows[FRAME_INDEX], 0, (times - 1 + layout.stack) * envs)
            check_array(name, packed.data, (packed.data.size,), "uint8")
            check_array(f"sizes of {name}", packed.sizes, (1,), "int64")
            size = chunk.frame_count * count_bytes({name: layout.rows[name]})
            packing.check_packed(name, packed, size, layout.codec)
    except BadValueError as error:
        raise ProtocolError(f"rollouts from {source}: {error}") from None


def _size_of(chunk: RolloutChunk) -> int:
    arrays = [*chunk.rows.values(), *(one.data for one in chunk.frames.values()), chunk.states]
    return sum(one.nbytes for one in arrays if isinstance(one, np.ndarray))
