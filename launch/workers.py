"""Builds each role's object from a plan. A role imports only what it needs, torch above all."""

import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ..core import seeds
from ..core.experience import Weights
from ..protocol.clients import ReplaySampler, ReplayWriter, WeightsReader
from ..protocol.membership import Membership
from ..protocol.messages import Role, Welcome
from ..protocol.sockets import Server, address_beside
from .plan import Plan
from .threads import learner_threads, usable_cpus

if TYPE_CHECKING:
    from ..actors.evaluator import Scorer

_HEAVY_PARAMETERS = 1_000_000
_log = logging.getLogger(__name__)


class Worker(Protocol):
    def step(self, timeout: float) -> None: ...

    def counters(self) -> dict[str, float]: ...


class Seat:
    """One role's place in a run. It is built in two stages, so that slow imports and environments
    start in all roles at once, before any needs another's address."""

    def __init__(
        self, plan: Plan, membership: Membership, welcome: Welcome, cleanup: contextlib.ExitStack
    ) -> None:
        self.membership = membership
        self.last_weights: Callable[[], Weights | None] = lambda: None
        self._plan, self._welcome, self._cleanup = plan, welcome, cleanup
        stages: dict[Role, tuple[Callable[[], Callable[[], Worker]], set[str]]] = {
            "replay": (self._replay, set()),
            "learner": (self._learner, {"replay"}),
            "actor": (self._actor, {"replay", "learner"}),
            "evaluator": (self._evaluator, {"learner"}),
        }
        prepare, self._peers = stages[membership.role]
        self._connect = prepare()

    def connect(self) -> Worker | None:
        """None until the coordinator has told it where its peers are."""
        if not self._peers <= self.membership.orders.addresses.keys():
            return None
        worker = self._connect()
        self.membership.counters, self.membership.ready = worker.counters, True
        return worker

    def _peer(self, role: Role) -> str:
        return self.membership.orders.addresses[role]

    def _listen(self) -> Server:
        me = self.membership
        server = Server(me.transport, address_beside(me.coordinator, me.role))
        me.address = server.address
        return server

    def _replay(self) -> Callable[[], Worker]:
        from ..replay.server import ReplayServer

        plan, server = self._plan, self._listen()
        return lambda: ReplayServer(plan.config, plan.layout, server, self.membership.incarnation)

    def _learner(self) -> Callable[[], Worker]:
        import torch

        from ..learner.learner import Learner
        from ..learner.trainer import Trainer

        config, blueprint, me = self._plan.config, self._plan.blueprint, self.membership
        options = config.learner
        trainer = Trainer(config, blueprint)
        size = sum(parameter.numel() for parameter in trainer.online.parameters())
        heavy = size > _HEAVY_PARAMETERS or any(plan.kind == "image" for plan in blueprint.encoders)
        heavy &= trainer.device.type == "cpu"
        threads = options.threads or learner_threads(usable_cpus(), config.actors.count, heavy)
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        _log.debug("training %d parameters on %s with %d threads", size, trainer.device, threads)
        server = self._listen()

        def connect() -> Worker:
            replay = ReplaySampler(
                me.transport,
                self._peer("replay"),
                me.incarnation,
                options.batch_size,
                options.prefetch,
            )
            learner = Learner(trainer, replay, server, me.incarnation, options.publish_every)
            self.last_weights = learner.snapshot
            return learner

        return connect

    def _actor(self) -> Callable[[], Worker]:
        from ..actors.actor import Actor
        from ..agents.policy import NetworkPolicy
        from ..envs.opening import open_envs

        config, blueprint = self._plan.config, self._plan.blueprint
        me, slot, lease = self.membership, self._welcome.index, self._welcome.lease
        seeds.seed_global_generators(seeds.training_seed(config.seed, lease, config.actors.envs))
        envs = open_envs(config.env, blueprint.spec, config.actors.envs)
        self._cleanup.callback(envs.close)
        policy = NetworkPolicy(blueprint)
        return lambda: Actor(
            config,
            slot,
            lease,
            envs,
            policy,
            ReplayWriter(me.transport, self._peer("replay"), slot, me.incarnation),
            WeightsReader(me.transport, self._peer("learner")),
            me.claim if config.stop.env_steps else None,
        )

    def _evaluator(self) -> Callable[[], Worker]:
        from ..actors.evaluator import Evaluator

        me, scorer = self.membership, open_scorer(self._plan, self._cleanup)
        return lambda: Evaluator(
            self._plan.config,
            scorer,
            me,
            WeightsReader(me.transport, self._peer("learner")),
            WeightsReader(me.transport, me.coordinator, "the coordinator"),
        )


def open_scorer(plan: Plan, cleanup: contextlib.ExitStack) -> "Scorer":
    from ..actors.evaluator import Scorer
    from ..agents.policy import NetworkPolicy
    from ..envs.opening import open_envs

    options = plan.config.evaluation
    envs = open_envs(plan.config.env, plan.blueprint.spec, min(options.envs, options.episodes))
    cleanup.callback(envs.close)
    return Scorer(plan.config, envs, NetworkPolicy(plan.blueprint))
