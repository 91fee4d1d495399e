"""How an actor's steps get to replay, and when the actor must wait for that."""

import time
from typing import Protocol

from ..agents.policy.acting import PolicyInput
from ..configs.agent import AgentConfig
from ..core.experience import Chunk, PolicyStep, Version
from ..envs.batched import Step
from ..processes.stopwatch import WAITING, Stopwatch
from ..protocol.clients import ReplayWriter
from .builder import ChunkBuilder, ChunkDraft
from .inference import Inference
from .rollouts import RolloutBuilder

BUILDING = "building"


class Shipper(Protocol):
    def ready(self, step: Step, inputs: PolicyInput, timeout: float, watch: Stopwatch) -> bool:
        """Ships what is due. Returns whether the policy may answer the newest row."""
        ...

    def add(self, step: Step, inputs: PolicyInput, answer: PolicyStep) -> None:
        """Takes the newest row with the policy's answer."""


class ChunkShipper(Shipper):
    """Ships transitions or sequences to a table. The actor plays on while a chunk is under way."""

    def __init__(self, builder: ChunkBuilder, inference: Inference, replay: ReplayWriter) -> None:
        self._builder, self._inference, self._replay = builder, inference, replay
        self._draft: ChunkDraft | None = None  # waits for its first priorities
        self._unsent: Chunk | None = None

    def ready(self, step: Step, inputs: PolicyInput, timeout: float, watch: Stopwatch) -> bool:
        if draft := self._draft:
            chunk = self._inference.prioritize(draft, timeout) if draft.columns else draft.chunk
            watch.lap(BUILDING)
            if chunk is None:
                return False
            self._draft, self._unsent = None, chunk
        if self._unsent is not None:
            sent = self._replay.offer(self._unsent, timeout)
            watch.lap(WAITING)
            if not sent:
                return False
            self._unsent = None
            self._inference.refresh()
        return True

    def add(self, step: Step, inputs: PolicyInput, answer: PolicyStep) -> None:
        self._draft = self._builder.add(step, inputs, answer)


class RolloutShipper(Shipper):
    """Ships rollouts to the queue. The actor begins the next once the learner has taken the last.

    Where the learner works in rounds, each round's weights make one rollout, which ends early if
    the round's time is up. The first is empty. It tells the learner to wait for this actor.
    """

    def __init__(
        self, builder: RolloutBuilder, inference: Inference, queue: ReplayWriter, agent: AgentConfig
    ) -> None:
        self._builder, self._inference, self._queue = builder, inference, queue
        self._length = agent.rollout_length
        self._version: Version | None = None  # of the rollout under way
        self._used: Version | None = None  # in the last round
        self._began = 0.0

    def ready(self, step: Step, inputs: PolicyInput, timeout: float, watch: Stopwatch) -> bool:
        builder = self._builder
        builder.observe(step, inputs)
        if self._version is None:
            if self._queue.settled(timeout):
                self._version = self._inference.version_after(self._used, timeout)
            watch.lap(WAITING)
            if self._version is None:
                return False
            self._began = _working_time(watch)
            if not self._version.round:
                self._inference.refresh()
        version, seconds = self._version, _working_time(watch) - self._began
        # A step that is under way belongs to this rollout. Its row would else be explored twice.
        if self._inference.busy or not (builder.can_cut and self._is_due(version, seconds)):
            return True
        pace = seconds / builder.length if builder.length else 0
        self._queue.offer(builder.cut(version, pace * self._length), 0)
        self._version, self._used = None, version.round and version
        watch.lap(BUILDING)
        return False

    def add(self, step: Step, inputs: PolicyInput, answer: PolicyStep) -> None:
        self._builder.add(answer)

    def _is_due(self, version: Version, seconds: float) -> bool:
        if self._builder.length >= self._length:
            return True
        return bool(version.round) and (not self._used or 0 < version.round.seconds < seconds)


def _working_time(watch: Stopwatch) -> float:
    """A clock that stands still while the actor waits, as for the evaluator."""
    return time.monotonic() - watch.seconds[WAITING]
