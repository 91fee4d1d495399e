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
from .learner_runner import LearnerRunner
from .runner import WEIGHTS, RoleContext, RoleLoop, RoleRunner

if TYPE_CHECKING:
    from ...actors.evaluation.evaluator import Scorer
    from ...agents.runner import PolicyRunner

_log = logging.getLogger(__name__)


class ReplayRunner(RoleRunner):
    """Builds a replay shard, from its snapshot if there is one."""

    def __init__(self, context: RoleContext) -> None:
        from ...replay import snapshots as module
        from ...replay.server import ReplayServer

        super().__init__(context)
        snapshots = None
        if self._config.checkpoint.replay:
            series = context.open_series(f"replay-{self._index}", "snapshot", module.FORMAT)
            snapshots = module.Snapshots(series, self._config.checkpoint.every)
            context.cleanup.callback(snapshots.close)
        self._server = ReplayServer(
            self._config,
            context.plan.layout,
            context.listen(),
            self.membership.incarnation,
            self._index,
            snapshots,
        )
        if context.welcome.has_trained and not len(self._server.table):
            _log.warning("no snapshot in %s, so it fills anew", context.folder.checkpoints)

    def save(self) -> None:
        self._server.save()

    def _build(self) -> RoleLoop:
        return self._server


class InferenceRunner(RoleRunner):
    """Builds an inference server."""

    def __init__(self, context: RoleContext) -> None:
        import torch

        super().__init__(context)
        options = self._config.inference
        if self.membership.transport.run_servers is None:  # inline, the threads are the learner's
            torch.set_num_threads(options.threads)
        on_this_host = int(os.environ.get("LOCAL_RANK", self._index))
        self._policy = acting_policy(context.plan, options.device, on_this_host)
        self._server = context.listen()
        self._peers = {WEIGHTS}

    def _build(self) -> RoleLoop:
        from ...actors.inference.batcher import Batcher

        learner = WeightsReader(self.membership.transport, self.membership.locate(WEIGHTS))
        return Batcher(self._policy, self._server, self._config.inference, learner)


class ActorRunner(RoleRunner):
    """Builds an actor, with a network of its own unless inference is remote."""

    def __init__(self, context: RoleContext) -> None:
        from ...envs.opening import open_envs

        super().__init__(context)
        config, actors = self._config, self._config.actors
        remote = actors.inference == "remote"
        self._policy = None if remote else acting_policy(context.plan, "cpu")
        seed = seeds.training_seed(config.seed, context.welcome.lease, actors.envs)
        seeds.seed_global_generators(seed)
        self._envs = open_envs(
            config.env,
            context.plan.spec,
            actors.envs,
            workers=actors.workers,
            seed=seed,
            timeout=config.cluster.timeout,
        )
        context.cleanup.callback(self._envs.close)
        self._source = f"inference-{self._index % config.inference.count}" if remote else WEIGHTS
        self._shard = f"replay-{self._index % config.replay.shards}"
        self._peers = {self._shard, self._source}

    def _cpu_seconds(self) -> float:
        return time.process_time() + getattr(self._envs, "cpu_seconds", 0)

    def _build(self) -> RoleLoop:
        from ...actors.actor import Actor
        from ...actors.inference.sources import LocalInference, RemoteInference
        from ...actors.rollout import Rollout

        member, source = self.membership, self.membership.locate(self._source)
        if self._policy:
            inference = LocalInference(self._policy, WeightsReader(member.transport, source))
        else:
            inference = RemoteInference(member.transport, source)
        plan, lease = self._context.plan, self._context.welcome.lease
        return Actor(
            Rollout(plan.agent, plan.facts.algorithm, self._envs, self._index, lease),
            inference,
            ReplayWriter(
                member.transport, member.locate(self._shard), self._index, member.incarnation
            ),
            member.claim if self._config.stop.env_steps else None,
        )


class EvaluatorRunner(RoleRunner):
    """Builds the evaluator."""

    def __init__(self, context: RoleContext) -> None:
        super().__init__(context)
        self._scorer = open_scorer(context.plan, context.welcome.lease, context.cleanup)
        self._peers = {WEIGHTS}

    def _build(self) -> RoleLoop:
        from ...actors.evaluation.evaluator import Evaluator

        member = self.membership
        return Evaluator(
            self._config,
            self._scorer,
            member,
            WeightsReader(member.transport, member.locate(WEIGHTS)),
            WeightsReader(member.transport, member.coordinator, "the coordinator"),
        )


RUNNERS: dict[Role, type[RoleRunner]] = {
    "replay": ReplayRunner,
    "learner": LearnerRunner,
    "inference": InferenceRunner,
    "actor": ActorRunner,
    "evaluator": EvaluatorRunner,
}


def acting_policy(plan: Plan, device_name: str, place: int = 0) -> "PolicyRunner":
    from ...agents.devices import choose_device, has_bfloat16, mixes_precision
    from ...agents.runner import PolicyRunner

    device = choose_device("inference.device", device_name, place)
    pays = plan.agent.network.has_large_images and has_bfloat16(device)
    mixed = pays and mixes_precision(plan.config, plan.agent.network, device)
    return PolicyRunner(plan.agent, mixed, device)


def open_scorer(plan: Plan, lease: int, cleanup: contextlib.ExitStack) -> "Scorer":
    from ...actors.evaluation.evaluator import Scorer
    from ...agents.runner import PolicyRunner
    from ...envs.opening import open_envs

    options = plan.config.evaluation
    count = min(options.envs, options.episodes)
    envs = open_envs(plan.config.env, plan.spec, count, scoring=True)
    cleanup.callback(envs.close)
    return Scorer(plan.config, envs, PolicyRunner(plan.agent), lease)
