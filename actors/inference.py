"""Where an actor's policy runs: in its own process, or batched in an inference server."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..agents.policy.acting import PolicyInput
from ..configs.roles import InferenceConfig
from ..core.errors import BadValueError, describe_error
from ..core.experience import (
    ACTION,
    Chunk,
    Column,
    Exploring,
    PolicyStep,
    Version,
    Weights,
    as_wide_as,
    check_array,
    check_columns,
    input_columns,
    ragged_columns,
)
from ..core.leaves import MASK
from ..core.seeds import dump_generator, load_generator
from ..core.trees import at_rows, flatten, map_tree, unflatten
from ..processes.stopwatch import Stopwatch
from ..protocol import messages as wire
from ..protocol.codec import ProtocolError
from ..protocol.sockets import Address, Client, Request, Server, Transport, unexpected
from ..protocol.weights import WeightsReader
from .builder import ChunkDraft

if TYPE_CHECKING:
    from ..agents.policy.runner import Forward, PolicyRunner

_BATCHES_PER_ASK = 8  # for new weights
_LOOK_SECONDS = 0.001  # for them, while an actor waits


class LocalInference:
    """Runs the algorithm in the actor's own process, with weights from the learner."""

    busy = False  # each call is over when it returns

    def __init__(self, runner: "PolicyRunner", learner: WeightsReader) -> None:
        self.version: Version | None = None
        self._runner, self._learner = runner, learner

    def step(self, inputs: PolicyInput, timeout: float) -> PolicyStep | None:
        """None if there are no weights within `timeout`."""
        self._load(self._learner.poll(timeout))
        return self._runner.step(inputs) if self.version else None

    def version_after(self, used: Version | None, timeout: float) -> Version | None:
        """The version of the next steps, once that is another than the `used` one."""
        if self.version == used:
            self._learner.ask(wait=True)
            self._load(self._learner.collect(timeout))
        return None if self.version == used else self.version

    def prioritize(self, draft: ChunkDraft, timeout: float) -> Chunk:
        """The draft's chunk, with its first priorities."""
        return draft.finish(self._runner.first_errors(draft.columns))

    def refresh(self) -> None:
        """Asks for newer weights."""
        self._learner.ask()

    def _load(self, weights: Weights | None) -> None:
        if weights:
            self._runner.load(weights.arrays, weights.version.updates)
            self.version = weights.version


class RemoteInference:
    """Asks a server, so that the actor imports neither torch nor the algorithm.

    All state stays here, the random generator's too. So the actor explores exactly as it would
    locally, and an episode goes on whole across a server's restart. A call gives None if it takes
    longer than `timeout`, and must then be repeated with the same arguments.
    """

    def __init__(self, transport: Transport, address: Address) -> None:
        self.version: Version | None = None
        self._client = Client(transport, address, "the inference server")

    @property
    def busy(self) -> bool:
        """Whether the last call has given None, so that no other may come before it is repeated."""
        return self._client.busy

    def step(self, inputs: PolicyInput, timeout: float) -> PolicyStep | None:
        assert inputs.exploring
        first, envs, rng, carried = inputs.exploring
        if not self._client.busy:
            explore = wire.Explore(
                first=first.tobytes(), envs=envs.tobytes(), rng=dump_generator(rng), carried=carried
            )
            self._client.send(wire.Infer(rows=inputs.rows, state=inputs.state, explore=explore))
        reply = self._client.receive(wire.Inferred, timeout)
        if reply is None:
            return None
        self.version = reply.version
        load_generator(rng, reply.rng)
        action = unflatten(ACTION, reply.action)
        return PolicyStep(
            action, reply.state, reply.outputs, reply.decision, reply.extras, reply.carried
        )

    def prioritize(self, draft: ChunkDraft, timeout: float) -> Chunk | None:
        if not self._client.busy:
            self._client.send(wire.GetFirstErrors(columns=draft.columns))
        reply = self._client.receive(wire.FirstErrors, timeout)
        return draft.finish(reply.errors) if reply else None

    def version_after(self, used: Version | None, timeout: float) -> Version | None:
        if not self._client.busy:
            self._client.send(wire.GetVersion(used=used))
        reply = self._client.receive(wire.HasVersion, timeout)
        return reply and reply.version

    def refresh(self) -> None:
        """The server keeps its own weights fresh."""


Inference = LocalInference | RemoteInference


class _Waiting(NamedTuple):
    inputs: PolicyInput
    rng_state: bytes  # of its actor, if it explores
    size: int  # its rows
    request: Request
    since: float
    prompt: bool  # it came within `max_wait` of its peer's last answer


class Batcher:
    """Gathers requests into batches, and keeps nothing of them once they are answered.

    A batch goes when it is full, when its oldest request has waited `max_wait`, or as soon as the
    prompt peers of the batch before have asked again. So nobody waits for a slow one. Only a run's
    own server, which has a `learner`, explores.
    """

    def __init__(
        self,
        runner: "PolicyRunner",
        server: Server,
        options: InferenceConfig,
        learner: WeightsReader | None = None,
    ) -> None:
        self.version: Version | None = None
        self._runner, self._server, self._options, self._learner = runner, server, options, learner
        spec = runner.agent.env
        self._columns = input_columns(spec)
        self._ragged = ragged_columns(spec)
        for name in {MASK, *spec.labels} - self._ragged.keys():
            self._columns.pop(name, None)
        for leaf in spec.plain_leaves:
            self._columns[leaf.name] = Column((spec.players, *leaf.seen_shape), leaf.dtype)
        self._waiting: dict[bytes, _Waiting] = {}  # by peer, longest waiting first
        self._between_rollouts: dict[bytes, tuple[Version | None, Request]] = {}
        self._expected: set[bytes] = set()
        self._answered_at: dict[bytes, float] = {}
        self._rng = np.random.default_rng(0)  # takes on the state of each actor's in turn
        self._between_batches = threading.Lock()
        self._batches = self._requests = self._rows = 0
        self._watch = Stopwatch("policy", "messages", "weights")

    def load(self, weights: Weights) -> None:
        """Swaps the weights between two batches. Any thread may call it."""
        with self._between_batches:
            self._runner.load(weights.arrays, weights.version.updates)
            self.version = weights.version

    def step(self, timeout: float) -> None:
        """Answers one batch. An inline run gives no timeout, and then waits for no deadline."""
        if self._learner:
            if weights := self._learner.poll(timeout):
                self.load(weights)
            if self._between_rollouts:
                self._tell_version(self._learner)
                timeout = min(timeout, _LOOK_SECONDS)
            self._watch.lap("weights")
        self._server.serve(self._handle, 0 if self._waiting else timeout, self._watch)
        if not (self._waiting and self.version):
            return
        deadline = next(iter(self._waiting.values())).since + self._options.max_wait
        while timeout and not self._is_complete() and (left := deadline - time.monotonic()) > 0:
            self._server.serve(self._handle, left, self._watch)
        self._answer()

    def refuse_waiting(self, reason: str) -> None:
        while self._waiting:
            self._server.refuse(self._waiting.popitem()[1].request, ProtocolError(reason))

    def counters(self) -> dict[str, float]:
        return self._watch.counters() | {
            "batches": self._batches,
            "requests": self._requests,
            "answered_steps": self._rows,
            "weights_updates": self.version.updates if self.version else 0,
            "refused_requests": self._server.refused,
        }

    def _tell_version(self, learner: WeightsReader) -> None:
        """Answers the actors that wait for other weights than they have used, or asks for some."""
        for peer, (used, request) in list(self._between_rollouts.items()):
            if self.version in (None, used):
                learner.ask(wait=True)
            else:
                del self._between_rollouts[peer]
                self._server.reply(request, wire.HasVersion(version=self.version))

    def _is_complete(self) -> bool:
        rows = sum(one.size for one in self._waiting.values())
        return rows >= self._options.batch_size or self._expected <= self._waiting.keys()

    def _handle(self, message: wire.Message, request: Request) -> wire.Message | None:
        runner = self._runner
        if isinstance(message, wire.GetDescription):
            spec, limit = runner.agent.env, runner.agent.input_reward_clip
            return wire.Described(spec=spec, state_shape=runner.state_shape, reward_clip=limit)
        if isinstance(message, wire.GetVersion) and self._learner:
            self._between_rollouts[request.peer] = message.used, request
            return None
        if isinstance(message, wire.GetFirstErrors) and self._learner:
            with _failing_alone():  # on copies, which an algorithm may change as a local actor's
                errors = runner.first_errors(map_tree(np.copy, message.columns))
                return wire.FirstErrors(errors=errors)
        if not isinstance(message, wire.Infer) or (message.explore and not self._learner):
            raise unexpected(message, "this inference server")
        try:
            count = self._check(message)
            exploring = message.explore and _read_explore(message.explore, count, self._rng)
        except ValueError as error:  # a bad request must fail alone, and not its whole batch
            raise ProtocolError(str(error)) from None
        now = time.monotonic()
        prompt = now - self._answered_at.pop(request.peer, -math.inf) <= self._options.max_wait
        inputs = PolicyInput(message.rows, message.state, exploring)
        rng_state = message.explore.rng if message.explore else b""
        self._waiting[request.peer] = _Waiting(inputs, rng_state, count, request, now, prompt)
        return None

    def _check(self, infer: wire.Infer) -> int:
        """Returns the number of rows in a request that has the right form."""
        spec, shape, rows = self._runner.agent.env, self._runner.state_shape, dict(infer.rows)
        count = max([1, *(column.shape[0] for column in rows.values() if column.ndim)])
        if (infer.state is None) != (shape is None):
            raise BadValueError("a request should have a state exactly if the agent has memory")
        if infer.state is not None and shape:
            check_array("state", infer.state, (count, spec.players, *shape), "float32")
        if (MASK in rows or spec.mask_source) and not spec.picked:
            mask = rows.pop(MASK, np.zeros(0))
            check_array(MASK, mask, (count, spec.players, spec.actions), "bool")
        check_columns(rows, as_wide_as(rows, self._columns, self._ragged, 1), count)
        for leaf in spec.plain_leaves:
            if leaf.sizes:
                leaf.check(rows[leaf.name])
        return count

    def _answer(self) -> None:
        batch: list[_Waiting] = []
        rows = 0
        for one in self._waiting.values():
            if batch and rows + one.size > self._options.batch_size:
                break
            batch.append(one)
            rows += one.size
        with self._between_batches:
            passed, version = list(self._passes(batch)), self.version
        assert version is not None
        self._watch.lap("policy")

        for one, own in passed:
            del self._waiting[one.request.peer]
            try:
                with _failing_alone():
                    reply = self._choose(one, own, version)
                self._server.reply(one.request, reply)
            except ProtocolError as error:
                self._server.refuse(one.request, error)
        self._expected = {one.request.peer for one in batch if one.prompt}
        now, recent = time.monotonic(), self._answered_at.items()
        self._answered_at = {peer: at for peer, at in recent if now - at <= self._options.max_wait}
        self._answered_at |= {one.request.peer: now for one in batch}
        self._batches += 1
        self._requests += len(batch)
        self._rows += rows
        if self._learner and self._batches % _BATCHES_PER_ASK == 0:
            self._learner.ask()
        self._watch.lap("messages")

    def _passes(self, batch: list[_Waiting]) -> Iterator[tuple[_Waiting, "Forward"]]:
        """Each request with its part of a pass. Those whose sets are as wide share one."""
        groups: dict[tuple[int, ...], list[_Waiting]] = {}
        for one in batch:
            widths = tuple(one.inputs.rows[name].shape[2] for name in self._ragged)
            groups.setdefault(widths, []).append(one)
        for group in groups.values():
            forward, start = self._forward(group), 0
            for one in group:
                yield one, forward._make(at_rows(forward, slice(start, start := start + one.size)))

    def _forward(self, batch: list[_Waiting]) -> "Forward":
        inputs, spec = [one.inputs for one in batch], self._runner.agent.env
        rows = {name: np.concatenate([one.rows[name] for one in inputs]) for name in self._columns}
        if MASK not in rows and any(MASK in one.rows for one in inputs):
            free = (np.ones((one.size, spec.players, spec.actions), bool) for one in batch)
            rows[MASK] = np.concatenate([one.rows.get(MASK, next(free)) for one in inputs])
        states = [one.state for one in inputs if one.state is not None]
        decides = any(map(self._runner.decides, inputs))
        return self._runner.forward(rows, np.concatenate(states) if states else None, decides)

    def _choose(self, waiting: _Waiting, forward: "Forward", version: Version) -> wire.Inferred:
        inputs = waiting.inputs
        if inputs.exploring:
            load_generator(self._rng, waiting.rng_state)
        step = self._runner.choose(inputs, forward)
        return wire.Inferred(
            action=flatten(ACTION, step.action),
            state=step.state,
            outputs=step.outputs if inputs.exploring else {},
            decision=step.decision if self._runner.decides(inputs) else {},
            extras=step.extras,
            carried=step.carried,
            rng=dump_generator(self._rng) if inputs.exploring else b"",
            version=version,
        )


def _read_explore(explore: wire.Explore, count: int, rng: np.random.Generator) -> Exploring:
    first, envs = np.frombuffer(explore.first, bool), np.frombuffer(explore.envs, np.int64)
    if not len(first) == len(envs) == count:
        raise BadValueError(f"its exploration is not for {count} environments")
    return Exploring(first, envs, rng, map_tree(np.copy, explore.carried))


@contextlib.contextmanager
def _failing_alone() -> Iterator[None]:
    """Makes a fault in the algorithm's code the refusal of one request, which its actor reports."""
    try:
        yield
    except Exception as error:
        raise ProtocolError(describe_error(error)) from None
