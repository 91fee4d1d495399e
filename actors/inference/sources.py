"""Where an actor's policy steps come from: its own network, or an inference server."""

from typing import TYPE_CHECKING, Protocol

from ...agents.policy.acting import PolicyInput
from ...core.experience import ACTION, Arrays, PolicyStep, Version
from ...core.seeds import dump_generator, load_generator
from ...core.trees import unflatten
from ...protocol.messages import Explore, FirstErrors, GetFirstErrors, Infer, Inferred
from ...protocol.sockets import Address, Client, Transport
from ...protocol.weights import WeightsReader

if TYPE_CHECKING:
    from ...agents.policy.runner import PolicyRunner


class Inference(Protocol):
    """An algorithm's acting side. A call gives None if it takes longer than `timeout`, and must
    then be repeated with the same arguments."""

    version: Version | None

    def step(self, inputs: PolicyInput, timeout: float) -> PolicyStep | None: ...

    def first_errors(self, columns: Arrays, timeout: float) -> FirstErrors | None: ...

    def refresh(self) -> None:
        """Asks for newer weights."""


class LocalInference:
    """Runs the algorithm in the actor's own process, with weights from the learner."""

    def __init__(self, runner: "PolicyRunner", learner: WeightsReader) -> None:
        self.version: Version | None = None
        self._runner, self._learner = runner, learner

    def step(self, inputs: PolicyInput, timeout: float) -> PolicyStep | None:
        if self.version is None:
            self._learner.ask()
        if weights := self._learner.collect(0 if self.version else timeout):
            self._runner.load(weights.arrays, weights.version.updates)
            self.version = weights.version
        return self._runner.step(inputs) if self.version else None

    def first_errors(self, columns: Arrays, timeout: float) -> FirstErrors:
        return FirstErrors(errors=self._runner.first_errors(columns))

    def refresh(self) -> None:
        self._learner.ask()


class RemoteInference:
    """Asks a server, so that the actor imports neither torch nor the algorithm.

    All state stays here, the random generator's too. So the actor explores exactly as it would
    locally, and an episode goes on whole across a server's restart.
    """

    def __init__(self, transport: Transport, address: Address) -> None:
        self.version: Version | None = None
        self._client = Client(transport, address, "the inference server")

    def step(self, inputs: PolicyInput, timeout: float) -> PolicyStep | None:
        assert inputs.exploring
        first, envs, rng, carried = inputs.exploring
        if not self._client.busy:
            explore = Explore(
                first=first.tobytes(), envs=envs.tobytes(), rng=dump_generator(rng), carried=carried
            )
            self._client.send(Infer(rows=inputs.rows, state=inputs.state, explore=explore))
        reply = self._client.receive(Inferred, timeout)
        if reply is None:
            return None
        self.version = reply.version
        load_generator(rng, reply.rng)
        action = unflatten(ACTION, reply.action)
        return PolicyStep(
            action, reply.state, reply.outputs, reply.decision, reply.extras, reply.carried
        )

    def first_errors(self, columns: Arrays, timeout: float) -> FirstErrors | None:
        if not self._client.busy:
            self._client.send(GetFirstErrors(columns=columns))
        return self._client.receive(FirstErrors, timeout)

    def refresh(self) -> None:
        """The server keeps its own weights fresh."""
