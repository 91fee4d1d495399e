"""Builds the learner: its threads, checkpoints, group and sampler."""

import logging
import os

from ..core import seeds
from ..core.errors import ConfigError
from ..core.experience import Weights
from ..processes.machine import usable_cpus
from ..processes.threads import LEARNER_CPUS, learner_threads, prefetch_threads
from ..protocol.clients import ReplaySampler, Sampler
from ..protocol.messages import Sample
from ..protocol.weights import GridSender
from ..roles.gpus import gpu_place
from ..roles.place import RoleContext, RoleLoop, RoleRunner
from .meeting import RENDEZVOUS, LearnerMeeting
from .policy_series import PolicySeries
from .shards import ShardedSampler

_HEAVY_PARAMETERS = 1_000_000
_log = logging.getLogger(__name__)


class LearnerRunner(RoleRunner):
    """Builds a learner. The first of a group restores the checkpoint, and serves weights."""

    def __init__(self, context: RoleContext) -> None:
        import torch

        from ..agents.devices import describe_device
        from . import checkpoints
        from .learner import Publisher
        from .trainer import Trainer

        super().__init__(context)
        config, member = self._config, self.membership
        place = gpu_place(config, "learner", self._index)
        self._trainer = trainer = Trainer(context.plan.agent, place, context.timed)
        self._announce_device("training", describe_device(trainer.device))
        self._context.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        self._shards = [f"replay-{index}" for index in range(config.replay.shards)]
        self._peers = set(self._shards) | ({RENDEZVOUS} if config.learner.count > 1 else set())
        self._publisher = self._checkpoints = self._learner = None
        self._policies = None
        self._meeting = LearnerMeeting(context)
        if self._index:
            return
        series = context.open_series("learner", CHECKPOINT)
        self._checkpoints = checkpoints.Checkpoints(series, config.checkpoint.every, trainer)
        welcome, allowed = context.welcome, config.checkpoint.if_lost == "use_policy"
        if welcome.start_weights:
            checkpoints.load_weights(trainer.algorithm, welcome.start_weights)
        self._checkpoints.restore(
            checkpoints.Fallback(welcome.had_checkpoint, allowed, welcome.policy)
        )
        if welcome.has_trained and not trainer.updates:
            _log.warning("no checkpoint in %s, so training starts afresh", series.folder)
        every = config.learner.publish_every
        self._publisher = Publisher(
            trainer,
            context.listen(),
            member.incarnation,
            every,
            lambda: member.orders.env_steps,
            GridSender(member),
        )
        if config.checkpoint.policy_every:
            self._policies = PolicySeries(
                context.folder.policies,
                config.checkpoint.policy_every,
                context.plan.agent,
                lambda: member.orders.env_steps,
                self._publisher.newest,
            )
        if config.learner.count > 1:
            self._meeting.open(series.folder)

    def wind_down(self) -> None:
        if self._learner:
            self._learner.wind_down()

    def save(self) -> None:
        if self._checkpoints:
            self._checkpoints.save()
        if self._policies:
            self._policies.step()

    def last_weights(self) -> Weights | None:
        return self._publisher.newest() if self._publisher else None

    def _budget_threads(self) -> None:
        import torch

        from .threads import ThreadTuner

        config, trainer = self._config, self._trainer
        size = sum(parameter.numel() for parameter in trainer.algorithm.network.parameters())
        network = self._context.plan.agent.network
        large = size > _HEAVY_PARAMETERS or network.has_large_images
        heavy = (large or network.convolves) and trainer.device.type == "cpu"
        # Beyond loopback, the other roles are taken to have hosts or CPUs of their own.
        neighbours = config.actors.count * (1 + config.actors.workers) + config.replay.shards
        neighbours += config.processes["inference"] * config.inference.threads
        neighbours *= config.cluster.local
        sharing = config.learner.count if config.cluster.local else 1
        sharing = int(os.environ.get("LOCAL_WORLD_SIZE", sharing))
        cpus = usable_cpus()
        if LEARNER_CPUS in os.environ:
            cpus, neighbours, sharing = min(cpus, int(os.environ[LEARNER_CPUS])), 0, 1
        threads = config.learner.threads or learner_threads(cpus, neighbours, sharing, heavy)
        # Only long operations gain from a core that another role also wants.
        most = learner_threads(cpus, 0, sharing, heavy) if large else threads
        # An inline run must not depend on the clock, and a group's speed is not one learner's.
        fixed = config.learner.threads or config.learner.count > 1 or not self._context.timed
        self._tuner = None
        if most > 1 and not fixed:
            threads = min(most, trainer.tuner.threads or threads)
            self._tuner = ThreadTuner(1, most, torch.set_num_threads, first=threads)
        torch.set_num_threads(threads)
        _log.debug("training %d parameters on %s with %d threads", size, trainer.device, threads)

    def _build(self) -> RoleLoop | None:
        from .group import Group
        from .learner import Learner
        from .prefetch import Prefetcher

        config, trainer, group = self._config, self._trainer, None
        if config.learner.count > 1:
            if not (rendezvous := self._meeting.attend()):
                return None
            group = Group(rendezvous, self._index, config.learner.count, trainer.device)
            self._context.cleanup.callback(group.close)  # after the last checkpoint
            trainer.import_state(group.first_learners(trainer.export_state()))
        self._budget_threads()
        layout = self._context.plan.layout
        threads = prefetch_threads(
            usable_cpus(), bool(layout.packed), trainer.device.type == "cuda"
        )
        batches = Prefetcher(self._sampler(), layout, trainer.stage, threads)
        self._context.cleanup.callback(batches.close)
        self._learner = Learner(
            trainer, batches, self._publisher, self._checkpoints, group, self._tuner, self._policies
        )
        return self._learner

    def _sampler(self) -> Sampler:
        if (rows := self._context.welcome.demonstrations) is None:
            return self._replay_sampler()
        from ..agents.tensors import export_weights
        from ..launch.demonstration_table import DemonstrationTable
        from .demonstrations import MixingSampler

        config, trainer = self._config, self._trainer
        rng = seeds.generator(config.seed, "demonstrations", self._context.welcome.lease)
        table = DemonstrationTable(
            self._context.plan, rows, rng, lambda: export_weights(trainer.algorithm.network)
        )
        return MixingSampler(config, self._replay_sampler(), table.sample, lambda: trainer.updates)

    def _replay_sampler(self) -> Sampler:
        config, member = self._config, self.membership
        part = config.learner.batch_size // config.learner.count - config.demonstrated_items
        request = Sample(slot=self._index, batches=self._context.plan.prefetch, batch_size=part)
        if config.replay.shards == 1:
            return ReplaySampler(member.transport, member.locate(self._shards[0]), request)
        return ShardedSampler(
            member.transport,
            [member.locate(shard) for shard in self._shards],
            request,
            member.incarnation,
            config.replay.warmup,
            self._context.plan.layout.trained_steps,
        )


def torchrun_rank(count: int) -> int | None:
    """The learner's slot, if `torchrun` started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if (started := int(os.environ["WORLD_SIZE"])) != count:
        raise ConfigError(f"learner.count is {count}, but torchrun started {started} processes")
    return int(os.environ["RANK"])
