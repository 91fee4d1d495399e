"""Builds each role's object from a plan. A role imports only what it needs, torch above all."""

import contextlib
import logging
import os
import time
from typing import TYPE_CHECKING

from ...core import seeds
from ...protocol.clients import ReplayWriter, WeightsReader
from ...protocol.messages import Role
from ..plan import Plan
from .learner_runner import LearnerSeat
from .runner import WEIGHTS, Place, Seat, Worker

if TYPE_CHECKING:
    from ...actors.evaluation.evaluator import Scorer
    from ...actors.players import BatchPolicy

_log = logging.getLogger(__name__)


class ReplaySeat(Seat):
    def __init__(self, place: Place) -> None:
        from ...replay import snapshots as module
        from ...replay.server import ReplayServer

        super().__init__(place)
        snapshots = None
        if self._config.checkpoint.replay:
            series = place.open_series(f"replay-{self._index}", "snapshot", module.FORMAT)
            snapshots = module.Snapshots(series, self._config.checkpoint.every)
            place.cleanup.callback(snapshots.close)
        self._server = ReplayServer(
            self._config,
            place.plan.layout,
            place.listen(),
            self.membership.incarnation,
            self._index,
            snapshots,
        )
        if place.welcome.has_trained and not len(self._server.table):
            _log.warning("no snapshot in %s, so it fills anew", place.folder.checkpoints)

    def save(self) -> None:
        self._server.save()

    def _build(self) -> Worker:
        return self._server


class InferenceSeat(Seat):
    def __init__(self, place: Place) -> None:
        import torch

        super().__init__(place)
        options = self._config.inference
        if self.membership.transport.run_servers is None:  # inline, the threads are the learner's
            torch.set_num_threads(options.threads)
        on_this_host = int(os.environ.get("LOCAL_RANK", self._index))
        self._policy = acting_policy(place.plan, options.device, on_this_host)
        self._server = place.listen()
        self._peers = {WEIGHTS}

    def _build(self) -> Worker:
        from ...actors.inference.batcher import Batcher

        learner = WeightsReader(self.membership.transport, self.membership.locate(WEIGHTS))
        return Batcher(self._policy, self._server, self._config.inference, learner)


class ActorSeat(Seat):
    def __init__(self, place: Place) -> None:
        from ...envs.opening import open_envs

        super().__init__(place)
        config, actors = self._config, self._config.actors
        remote = actors.inference == "remote"
        self._policy = None if remote else acting_policy(place.plan, "cpu")
        seed = seeds.training_seed(config.seed, place.welcome.lease, actors.envs)
        seeds.seed_global_generators(seed)
        self._envs = open_envs(
            config.env,
            place.plan.blueprint.spec,
            actors.envs,
            workers=actors.workers,
            seed=seed,
            timeout=config.cluster.timeout / 2,  # before the coordinator's, which names no culprit
        )
        place.cleanup.callback(self._envs.close)
        self._source = f"inference-{self._index % config.inference.count}" if remote else WEIGHTS
        self._shard = f"replay-{self._index % config.replay.shards}"
        self._peers = {self._shard, self._source}

    def _cpu_seconds(self) -> float:
        return time.process_time() + getattr(self._envs, "cpu_seconds", 0)

    def _build(self) -> Worker:
        from ...actors.actor import Actor
        from ...actors.inference.sources import LocalInference, RemoteInference

        me, source = self.membership, self.membership.locate(self._source)
        if self._policy:
            inference = LocalInference(self._policy, WeightsReader(me.transport, source))
        else:
            inference = RemoteInference(self._place.plan.blueprint, me.transport, source)
        return Actor(
            self._config,
            self._index,
            self._place.welcome.lease,
            self._envs,
            inference,
            ReplayWriter(me.transport, me.locate(self._shard), self._index, me.incarnation),
            me.claim if self._config.stop.env_steps else None,
        )


class EvaluatorSeat(Seat):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._scorer = open_scorer(place.plan, place.welcome.lease, place.cleanup)
        self._peers = {WEIGHTS}

    def _build(self) -> Worker:
        from ...actors.evaluation.evaluator import Evaluator

        me = self.membership
        return Evaluator(
            self._config,
            self._scorer,
            me,
            WeightsReader(me.transport, me.locate(WEIGHTS)),
            WeightsReader(me.transport, me.coordinator, "the coordinator"),
        )


SEATS: dict[Role, type[Seat]] = {
    "replay": ReplaySeat,
    "learner": LearnerSeat,
    "inference": InferenceSeat,
    "actor": ActorSeat,
    "evaluator": EvaluatorSeat,
}


def acting_policy(plan: Plan, device_name: str, place: int = 0) -> "BatchPolicy":
    from ...agents.devices import choose_device, has_bfloat16, mixes_precision
    from ...agents.policy import NetworkPolicy

    device = choose_device("inference.device", device_name, place)
    pays = plan.blueprint.has_large_images and has_bfloat16(device)
    mixed = pays and mixes_precision(plan.config, plan.blueprint, device)
    return NetworkPolicy(plan.blueprint, mixed, device)


def open_scorer(plan: Plan, lease: int, cleanup: contextlib.ExitStack) -> "Scorer":
    from ...actors.evaluation.evaluator import Scorer
    from ...agents.policy import NetworkPolicy
    from ...envs.opening import open_envs

    options = plan.config.evaluation
    count = min(options.envs, options.episodes)
    envs = open_envs(plan.config.env, plan.blueprint.spec, count, scoring=True)
    cleanup.callback(envs.close)
    return Scorer(plan.config, envs, NetworkPolicy(plan.blueprint), lease)
