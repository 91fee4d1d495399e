"""A replay server in a process of its own, and the real clients that load it from this one."""

import contextlib
import dataclasses
import multiprocessing
import os
import threading
import time
from multiprocessing.connection import Connection

import numpy as np

from qtroupe.core.experience import Chunk
from qtroupe.launch.role_process import WAIT_SECONDS
from qtroupe.protocol.clients import ReplaySampler, ReplayWriter
from qtroupe.protocol.keys import Keys
from qtroupe.protocol.messages import Sample
from qtroupe.protocol.sockets import Server, Transport
from qtroupe.replay.server import ReplayServer
from qtroupe.roles.place import Plan

PATIENCE_SECONDS = 60
_IDLE_SECONDS = 0.001


def _serve(plan: Plan, keys: Keys | None, pipe: Connection) -> None:
    server = Server(Transport(keys), "tcp://127.0.0.1:*")
    replay = ReplayServer(plan.config, plan.layout, server, "replay")

    def answer() -> None:
        with contextlib.suppress(EOFError, OSError):
            while pipe.recv():
                pipe.send(replay.counters() | {"cpu_seconds": time.process_time()})
        os._exit(0)  # the benchmark has closed the pipe, or has died

    pipe.send(server.address)
    threading.Thread(target=answer, daemon=True).start()
    while True:
        replay.step(WAIT_SECONDS)


class ShardProcess:
    """The replay role's server and loop, with no coordinator and no snapshots."""

    def __init__(self, plan: Plan, keys: Keys | None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(plan, keys, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.address: str = self._pipe.recv()
        self.pid: int = self._process.pid or 0

    def counters(self) -> dict[str, float]:
        self._pipe.send(True)
        return self._pipe.recv() | {"seconds": time.monotonic()}

    def since(self, before: dict[str, float]) -> dict[str, float]:
        return {name: value - before[name] for name, value in self.counters().items()}

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


class Sender:
    """One actor's connection, which always has its next chunk ready."""

    def __init__(self, writer: ReplayWriter, chunks: list[Chunk], envs: int) -> None:
        self.writer, self.sent = writer, 0
        self._chunks, self._numbers = chunks, np.zeros(envs, np.int64)

    def offer(self, timeout: float) -> bool:
        if not self.writer.settled(timeout):
            return False
        # The recording repeats, but blocks count on, or replay would drop records at each seam.
        chunk = self._chunks[self.sent % len(self._chunks)]
        numbers = self._numbers[chunk.streams]
        self._numbers[chunk.streams] += 1
        self.sent += 1
        return self.writer.offer(dataclasses.replace(chunk, block_numbers=numbers), 0)


class Fleet:
    def __init__(
        self, transport: Transport, address: str, plan: Plan, chunks: list[Chunk], slots: range
    ) -> None:
        envs = plan.config.actors.envs
        self.senders = [
            Sender(ReplayWriter(transport, address, slot, f"{slot:016x}"), chunks, envs)
            for slot in slots
        ]

    def sweep(self) -> None:
        """Never waits for a connection's turn, so only the server decides who is served."""
        if not sum(sender.offer(0) for sender in self.senders):
            self.senders[0].offer(_IDLE_SECONDS)

    def run(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.sweep()
        self.settle()

    def settle(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        for sender in self.senders:
            while not sender.writer.settled(0.1):
                if time.monotonic() > deadline:
                    raise SystemExit(f"replay left a chunk unanswered for {PATIENCE_SECONDS} s")

    def sent(self) -> np.ndarray:
        return np.array([sender.sent for sender in self.senders])


class Drawer:
    """A learner's connection, which gives new priorities back and does no training."""

    def __init__(self, transport: Transport, address: str, plan: Plan) -> None:
        learner = plan.config.learner
        request = Sample(batches=learner.prefetch, batch_size=learner.batch_size)
        self._sampler = ReplaySampler(transport, address, request)
        self._rng = np.random.default_rng(0)

    def draw(self, timeout: float) -> bool:
        if batch := self._sampler.next(timeout):
            self._sampler.reprioritize(batch, self._rng.random(len(batch.keys), np.float32))
        return batch is not None
