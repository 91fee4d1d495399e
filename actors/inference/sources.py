"""Where an actor's Q-values come from: its own network, or an inference server."""

from typing import Protocol

import numpy as np

from ...agents.networks.spec import Blueprint
from ...core.experience import Arrays, Version
from ...protocol.clients import WeightsReader
from ...protocol.messages import Infer, Inferred
from ...protocol.sockets import Address, Client, Transport
from ..players import BatchPolicy

Values = tuple[np.ndarray, np.ndarray]  # Q-values and the next state


class Inference(Protocol):
    blueprint: Blueprint
    version: Version | None

    def infer(self, rows: Arrays, state: np.ndarray, timeout: float) -> Values | None:
        """None if it takes longer than `timeout`. Then call it again with the same rows."""
        ...

    def refresh(self) -> None:
        """Asks for newer weights."""


class LocalInference:
    def __init__(self, policy: BatchPolicy, learner: WeightsReader) -> None:
        self.blueprint = policy.blueprint
        self.version: Version | None = None
        self._policy, self._learner = policy, learner

    def infer(self, rows: Arrays, state: np.ndarray, timeout: float) -> Values | None:
        if self.version is None:
            self._learner.ask()
        if weights := self._learner.collect(0 if self.version else timeout):
            self._policy.load(weights.arrays)
            self.version = weights.version
        return self._policy(rows, state) if self.version else None

    def refresh(self) -> None:
        self._learner.ask()


class RemoteInference:
    """The recurrent state stays here, so an episode goes on whole across a server's restart."""

    def __init__(self, blueprint: Blueprint, transport: Transport, address: Address) -> None:
        self.blueprint = blueprint
        self.version: Version | None = None
        self._client = Client(transport, address, "the inference server")

    def infer(self, rows: Arrays, state: np.ndarray, timeout: float) -> Values | None:
        if not self._client.busy:
            self._client.send(Infer(rows=rows, state=state))
        reply = self._client.receive(Inferred, timeout)
        if reply is None:
            return None
        self.version = reply.version
        return reply.q, reply.state

    def refresh(self) -> None:
        """The server does."""
