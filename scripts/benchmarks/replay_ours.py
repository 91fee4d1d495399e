"""Our side of the replay benchmark: the real builder, server process, clients and prefetcher."""

import contextlib
import threading
import time
from typing import Any

import numpy as np
from commands import resident_mib
from plans import plan_for
from rounds import LEAD_IN_SECONDS, rate_of
from scale_chunks import RandomActor
from shard_process import PATIENCE_SECONDS, ShardProcess

from qtroupe.configs.loading import load_config
from qtroupe.core.experience import RETURN, REWARD, Batch
from qtroupe.core.leaves import Leaf
from qtroupe.core.spec import EnvSpec
from qtroupe.envs.batched import Step
from qtroupe.learner.sampling import Prefetcher
from qtroupe.processes.machine import prefetch_threads, usable_cpus
from qtroupe.protocol.clients import ReplaySampler, ReplayWriter
from qtroupe.protocol.messages import Sample
from qtroupe.protocol.sockets import Transport

_OBSERVATION = "observation"
_STEPS_PER_STREAM = 5000


class Ours:
    """Each environment plays an endless episode, which is its own stretch of `data`.

    A row's reward is its index in `data`, so that what comes back can be checked.
    """

    def __init__(
        self, data: np.ndarray, steps: int, stack: int, settings: dict[str, Any], gpu: bool = True
    ) -> None:
        common = {"env.id": "any", "agent.gamma": 0, "actors.envs": steps // _STEPS_PER_STREAM}
        common |= {"replay.capacity": steps, "replay.ratio": None, "learner.prefetch": 8}
        leaf = Leaf((), data.shape[1:], data.dtype.name, stack=stack)
        self._plan = plan = plan_for(load_config(common | settings), EnvSpec((leaf,), actions=9))
        self._data, self._rng = data, np.random.default_rng(0)
        self._cleanup = contextlib.ExitStack()
        self._transport = self._cleanup.enter_context(Transport())
        self._shard = ShardProcess(plan, None)
        self._cleanup.callback(self._shard.close)
        self.facts = self._fill()

        learner = plan.config.learner
        request = Sample(batches=plan.prefetch, batch_size=learner.batch_size)
        sampler = ReplaySampler(self._transport, self._shard.address, request)
        # A learner on a GPU leaves the CPUs to decoding, as Reverb has them. One on a CPU does not.
        packed = bool(plan.layout.packed)
        threads = prefetch_threads(usable_cpus(), packed, gpu and packed)
        self._batches = Prefetcher(sampler, plan.layout, self._stage, threads)
        self._cleanup.callback(self._batches.close)
        self._stacking, self._threads = False, threading.local()
        self._check(self._next())

    def measure(self, seconds: float, stacking: bool = False) -> float:
        """Items per second. With `stacking`, each stack is also copied out in full."""
        self._stacking = stacking
        rate_of(lambda: len(self._next().keys), LEAD_IN_SECONDS / 4)  # its queues are short
        return rate_of(lambda: len(self._next().keys), seconds)

    def close(self) -> None:
        self._cleanup.close()

    def _stage(self, batch: Batch) -> Batch:
        if self._stacking:
            stacks = batch.rows[_OBSERVATION]
            if not hasattr(self._threads, "stacks"):
                self._threads.stacks = np.empty(stacks.shape, stacks.dtype)
            self._threads.stacks[:] = stacks
        return batch

    def _next(self) -> Batch:
        if not self._batches.fill(PATIENCE_SECONDS):
            raise SystemExit(f"replay gave no batch for {PATIENCE_SECONDS} s")
        batch = self._batches.take()
        self._batches.sampler.reprioritize(batch, self._rng.random(len(batch.keys), np.float32))
        return batch

    def _fill(self) -> dict[str, float]:
        envs = np.arange(self._plan.config.actors.envs)
        actor = RandomActor(self._plan, len(envs), self._rng)
        writer = ReplayWriter(self._transport, self._shard.address, 0, "actor")
        no = np.zeros(len(envs), bool)
        before, started = resident_mib(self._shard.pid), time.perf_counter()
        for t in range(_STEPS_PER_STREAM):
            places = envs * _STEPS_PER_STREAM + t
            observation = {_OBSERVATION: self._data[places % len(self._data), None]}
            step = Step(envs, observation, places[:, None].astype(float), no | (t == 0), no, no)
            _, chunk = actor.play(step)
            if chunk and not writer.offer(chunk, PATIENCE_SECONDS):
                raise SystemExit(f"replay took no chunk for {PATIENCE_SECONDS} s")
        writer.settled(PATIENCE_SECONDS)
        seconds, grown = time.perf_counter() - started, resident_mib(self._shard.pid) - before
        steps = self._shard.counters()["stored_steps"]
        return {"inserted_per_second": steps / seconds, "bytes_per_step": grown * 2**20 / steps}

    def _check(self, batch: Batch) -> None:
        if self._plan.facts.algorithm.defaults.sequences:
            places = batch.rows[REWARD][..., 0]
        else:
            places = batch.records[RETURN][:, 0] - 1 + np.array(self._plan.layout.offsets)[:, None]
        whole = batch.before == self._plan.layout.max_before
        got, stack = batch.rows[_OBSERVATION][:, whole, 0], self._plan.layout.stack
        for lag in range(stack):
            wanted = self._data[(places[:, whole].astype(int) - lag) % len(self._data)]
            if not np.array_equal(got[:, :, -1 - lag] if stack > 1 else got, wanted):
                raise SystemExit("replay returned other observations than were put in")
