"""Builds each role's object from a plan. A role imports only what it needs, torch above all."""

import contextlib
import logging
import time
from typing import TYPE_CHECKING, Any

from ..core import seeds
from ..learner.role import LearnerRunner
from ..processes.spares import dismiss_spares
from ..protocol.clients import ReplayWriter
from ..protocol.membership import Membership
from ..protocol.messages import Role
from ..protocol.sockets import Client
from ..protocol.weights import WeightsReader
from ..roles.gpus import gpu_place
from ..roles.place import WEIGHTS, RoleContext, RoleLoop, RoleRunner
from .plan import Plan

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner
    from ..envs.batched import BatchedEnvs
    from ..evaluation.evaluator import Evaluator, Scorer

_log = logging.getLogger(__name__)


class ReplayRunner(RoleRunner):
    """Builds a replay shard, from its snapshot if there is one."""

    def __init__(self, context: RoleContext) -> None:
        from ..replay import snapshots as module
        from ..replay.server import ReplayServer

        super().__init__(context)
        snapshots = None
        if self._config.checkpoint.replay:
            series = context.open_series(f"replay-{self._index}", SNAPSHOT)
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


class RelayRunner(RoleRunner):
    """Builds a relay. The first gets its weights from the learner, and the others from it."""

    def __init__(self, context: RoleContext) -> None:
        super().__init__(context)
        self._server = context.listen()
        self._peers = {WEIGHTS}

    def _build(self) -> RoleLoop:
        from ..actors.relay import Relay

        member = self.membership
        source = member.locate(WEIGHTS, rather="relay-0" if self._index else None)
        reader = WeightsReader(member.transport, source)
        return Relay(reader, self._server, lambda: member.orders.env_steps)


class InferenceRunner(RoleRunner):
    """Builds an inference server."""

    def __init__(self, context: RoleContext) -> None:
        import torch

        from ..agents.devices import describe_device

        super().__init__(context)
        options = self._config.inference
        if context.timed:  # inline, the threads are the learner's
            torch.set_num_threads(options.threads)
        place = gpu_place(self._config, "inference", self._index)
        self._policy = acting_policy(context.plan, options.device, place, context.timed)
        self._announce_device("serving", describe_device(self._policy.device))
        self._server = context.listen()
        self._peers = {WEIGHTS}

    def _build(self) -> RoleLoop:
        from ..actors.inference.batcher import Batcher

        weights = _weights_reader(self._context)
        return Batcher(self._policy, self._server, self._config.inference, weights)


class ActorRunner(RoleRunner):
    """Builds an actor, with a network of its own unless inference is remote.

    In a run with no evaluator, the actor also does that one's work.
    """

    def __init__(self, context: RoleContext) -> None:
        super().__init__(context)
        config, actors = self._config, self._config.actors
        remote = actors.inference == "remote"
        self._policy = None if remote else acting_policy(context.plan, "cpu", timed=context.timed)
        if self._policy:
            self._announce_device("acting")
        seed = seeds.training_seed(config.seed, context.welcome.lease, actors.envs)
        self._envs = _open_own_envs(
            context, actors.envs, workers=actors.workers, seed=seed, timeout=config.cluster.timeout
        )
        dismiss_spares()  # Atari's workers are threads
        self.membership.scores = config.scoring_role == "actor"
        self._source = f"inference-{self._index % config.inference.count}" if remote else WEIGHTS
        self._shard = f"replay-{self._index % config.replay.shards}"
        self._peers = {self._shard, self._source}

    def _cpu_seconds(self) -> float:
        return time.process_time() + getattr(self._envs, "cpu_seconds", 0)

    def _build(self) -> RoleLoop:
        from ..actors.actor import Actor
        from ..actors.curriculum import Curriculum
        from ..actors.evaluating_actor import EvaluatingActor, SharedRollout
        from ..actors.inference.sources import LocalInference, RemoteInference
        from ..actors.rollout import Rollout

        member = self.membership
        if self._policy:
            inference = LocalInference(self._policy, _weights_reader(self._context))
        else:
            inference = RemoteInference(member.transport, member.locate(self._source))
        plan, lease = self._context.plan, self._context.welcome.lease
        curriculum = Curriculum(self._envs, lambda: member.orders.env_steps, self._context.timed)
        playing = plan.agent, plan.facts.algorithm, self._envs, self._index, lease
        rationed = plan.config.stop.env_steps or plan.config.evaluation.schedule == "grid"
        shard, claim = member.locate(self._shard), member.claim if rationed else None
        replay = ReplayWriter(member.transport, shard, self._index, member.incarnation)
        if not member.scores:
            return Actor(Rollout(*playing), inference, replay, claim, curriculum)
        evaluator = _evaluator(plan, _scorer(plan, self._envs, lease), member)
        return EvaluatingActor(
            SharedRollout(*playing), inference, replay, claim, curriculum, evaluator
        )


class EvaluatorRunner(RoleRunner):
    """Builds the evaluator."""

    def __init__(self, context: RoleContext) -> None:
        super().__init__(context)
        envs = _open_own_envs(context, _scored_at_once(context.plan), scoring=True)
        self._scorer = _scorer(context.plan, envs, context.welcome.lease)
        self._announce_device("evaluating")
        self._peers = {WEIGHTS}

    def _build(self) -> RoleLoop:
        return _evaluator(self._context.plan, self._scorer, self.membership)


RUNNERS: dict[Role, type[RoleRunner]] = {
    "replay": ReplayRunner,
    "learner": LearnerRunner,
    "relay": RelayRunner,
    "inference": InferenceRunner,
    "actor": ActorRunner,
    "evaluator": EvaluatorRunner,
}


def acting_policy(
    plan: Plan, device_name: str, place: int = 0, timed: bool = False
) -> "PolicyRunner":
    """With `timed`, it tries the other ways to compute on large images."""
    from ..agents.devices import choose_device, untimed_precision
    from ..agents.policy.runner import PolicyRunner
    from ..agents.tuning import Tuning, tune_acting

    device = choose_device("inference.device", device_name, place)
    runner = PolicyRunner(plan.agent, device, taped=True)
    if plan.agent.network.has_large_images:
        if device.type != "cpu":
            tuning = Tuning(untimed_precision(plan.config, plan.agent.network, device))
        else:  # where even a learner's `bfloat16` may be emulated
            tuning = tune_acting(runner.network, plan.config) if timed else Tuning()
        tuning.apply(runner.algorithm)
    return runner


def open_scorer(plan: Plan, lease: int, cleanup: contextlib.ExitStack) -> "Scorer":
    """A scorer for the coordinator itself, once the roles have gone."""
    from ..envs.opening import open_envs

    envs = open_envs(*plan.evaluation, _scored_at_once(plan), scoring=True)
    cleanup.callback(envs.close)
    return _scorer(plan, envs, lease)


def _weights_reader(context: RoleContext) -> WeightsReader:
    """Reads from this role's relay, or from the learner while that is missing."""
    member, relays = context.membership, context.plan.config.processes["relay"]
    relay = f"relay-{context.welcome.index % relays}" if relays else None
    return WeightsReader(member.transport, member.locate(WEIGHTS, rather=relay))


def _scored_at_once(plan: Plan) -> int:
    return min(plan.config.evaluation.envs, plan.config.evaluation.episodes)


def _scorer(plan: Plan, envs: "BatchedEnvs", lease: int) -> "Scorer":
    from ..agents.policy.runner import PolicyRunner
    from ..evaluation.evaluator import Scorer

    return Scorer(plan.config, envs, PolicyRunner(plan.agent, taped=True), lease)


def _evaluator(plan: Plan, scorer: "Scorer", member: Membership) -> "Evaluator":
    from ..evaluation.evaluator import Evaluator

    learner = WeightsReader(member.transport, member.locate(WEIGHTS))
    coordinator = Client(member.transport, member.coordinator, "the coordinator")
    return Evaluator(plan.config, scorer, member, learner, coordinator)


def _open_own_envs(context: RoleContext, count: int, **options: Any) -> "BatchedEnvs":
    """Opens a role's environments, with the indices of its slot, until the role ends."""
    from ..envs.copies import advising_on_copies, first_index
    from ..envs.opening import open_envs

    config, welcome = context.plan.config, context.welcome
    first = first_index(config, context.membership.role, welcome.index, welcome.generation)
    plan = context.plan
    env, spec = plan.evaluation if options.get("scoring") else (config.env, plan.spec)
    with advising_on_copies(env):
        envs = open_envs(env, spec, count, first_index=first, **options)
    context.cleanup.callback(envs.close)
    return envs
