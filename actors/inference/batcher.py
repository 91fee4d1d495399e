"""The inference role: answers many actors' requests with one forward pass."""

import dataclasses
import math
import threading
import time
from typing import NamedTuple

import numpy as np

from ...agents import td
from ...configs.schema import InferenceConfig
from ...core.experience import OWN_CARDS, Column, Version, Weights, check_array, check_columns
from ...core.spec import MASK, BadValueError
from ...core.stopwatch import WAITING, Stopwatch
from ...protocol.clients import WeightsReader
from ...protocol.codec import ProtocolError
from ...protocol.messages import Described, GetBlueprint, Infer, Inferred, Message
from ...protocol.sockets import Request, Server, unexpected
from ..experience.history import input_columns
from ..players import BatchPolicy

_BATCHES_PER_ASK = 8  # for new weights


class _Waiting(NamedTuple):
    infer: Infer
    request: Request
    since: float
    prompt: bool  # it came within `max_wait` of its peer's last answer


class Batcher:
    """A batch goes when it is full, when its oldest request has waited `max_wait`, or as soon as
    the prompt peers of the batch before have asked again. So nobody waits for a slow one."""

    def __init__(
        self,
        policy: BatchPolicy,
        server: Server,
        options: InferenceConfig,
        learner: WeightsReader | None = None,
    ) -> None:
        self.version: Version | None = None
        self._policy, self._server, self._options, self._learner = policy, server, options, learner
        spec = policy.blueprint.spec
        self._columns = input_columns(policy.blueprint)
        self._columns.pop(MASK, None)
        self._columns.pop(OWN_CARDS, None)
        for leaf in spec.leaves:
            self._columns[leaf.name] = Column((spec.players, *leaf.seen_shape), leaf.dtype)
        self._waiting: dict[bytes, _Waiting] = {}  # by peer, longest waiting first
        self._expected: set[bytes] = set()
        self._answered_at: dict[bytes, float] = {}
        self._between_batches = threading.Lock()
        self._batches = self._requests = self._rows = 0
        self._watch = Stopwatch("policy", "messages", "weights")

    def load(self, weights: Weights) -> None:
        """From any thread."""
        with self._between_batches:
            self._policy.load(weights.arrays)
            self.version = weights.version

    def step(self, timeout: float) -> None:
        """Answers one batch. An inline run gives no timeout, and then waits for no deadline."""
        if self._learner:
            self._refresh(self._learner, timeout)
        self._gather(0 if self._waiting else timeout)
        if not (self._waiting and self.version):
            return
        deadline = next(iter(self._waiting.values())).since + self._options.max_wait
        while timeout and not self._is_complete() and (left := deadline - time.monotonic()) > 0:
            self._gather(left)
        self._answer()

    def refuse_waiting(self, reason: str) -> None:
        while self._waiting:
            self._server.refuse(self._waiting.popitem()[1].request, reason)

    def counters(self) -> dict[str, float]:
        return self._watch.counters() | {
            "batches": self._batches,
            "requests": self._requests,
            "answered_steps": self._rows,
            "weights_updates": self.version.updates if self.version else 0,
            "refused_requests": self._server.refused,
        }

    def _refresh(self, learner: WeightsReader, timeout: float) -> None:
        if self.version is None:
            learner.ask()
        if weights := learner.collect(0 if self.version else timeout):
            self.load(weights)
        self._watch.lap("weights")

    def _gather(self, timeout: float) -> None:
        asked = self._server.wait(timeout)
        self._watch.lap(WAITING)
        if asked:
            self._server.serve(self._handle, 0)
            self._watch.lap("messages")

    def _is_complete(self) -> bool:
        rows = sum(len(one.infer.state) for one in self._waiting.values())
        return rows >= self._options.batch_size or self._expected <= self._waiting.keys()

    def _handle(self, message: Message, request: Request) -> Message | None:
        if isinstance(message, GetBlueprint):
            return Described(blueprint=dataclasses.asdict(self._policy.blueprint))
        if not isinstance(message, Infer):
            raise unexpected(message, "an inference server")
        self._check(message)
        now = time.monotonic()
        prompt = now - self._answered_at.pop(request.peer, -math.inf) <= self._options.max_wait
        self._waiting[request.peer] = _Waiting(message, request, now, prompt)
        return None

    def _check(self, infer: Infer) -> None:
        """A bad request must fail alone, and not its whole batch."""
        blueprint, rows = self._policy.blueprint, dict(infer.rows)
        spec, count = blueprint.spec, max(1, len(infer.state) if infer.state.ndim else 0)
        try:
            check_array("state", infer.state, (count, *blueprint.state_shape), "float32")
            if MASK in rows:
                check_array(MASK, rows.pop(MASK), (count, spec.players, spec.actions), "bool")
            check_columns(rows, self._columns, count)
            for leaf in spec.leaves:
                if leaf.sizes:
                    leaf.check(rows[leaf.name])
        except BadValueError as error:
            raise ProtocolError(str(error)) from None

    def _answer(self) -> None:
        batch: list[_Waiting] = []
        ends = [0]
        for one in self._waiting.values():
            if batch and ends[-1] + len(one.infer.state) > self._options.batch_size:
                break
            batch.append(one)
            ends.append(ends[-1] + len(one.infer.state))
        rows = {
            name: np.concatenate([one.infer.rows[name] for one in batch]) for name in self._columns
        }
        with self._between_batches:
            q, state = self._policy(rows, np.concatenate([one.infer.state for one in batch]))
            version = self.version
        assert version is not None
        self._watch.lap("policy")

        for one, start, end in zip(batch, ends, ends[1:], strict=False):
            actions = td.greedy(q[start:end], one.infer.rows.get(MASK))
            reply = Inferred(
                actions=actions, q=q[start:end], state=state[start:end], version=version
            )
            self._server.reply(one.request, reply)
            del self._waiting[one.request.peer]
        self._expected = {one.request.peer for one in batch if one.prompt}
        now, recent = time.monotonic(), self._answered_at.items()
        self._answered_at = {peer: at for peer, at in recent if now - at <= self._options.max_wait}
        self._answered_at |= {one.request.peer: now for one in batch}
        self._batches += 1
        self._requests += len(batch)
        self._rows += ends[-1]
        if self._learner and self._batches % _BATCHES_PER_ASK == 0:
            self._learner.ask()
        self._watch.lap("messages")
