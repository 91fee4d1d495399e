"""Builds the learner: its threads, checkpoints, group and sampler."""

import logging
import os
import tempfile

from ...core import seeds
from ...core.errors import ConfigError
from ...core.experience import Weights
from ...core.machine import usable_cpus
from ...learner.shards import ShardedSampler
from ...protocol.clients import ReplaySampler, Sampler
from ...protocol.messages import Sample
from ..addresses import advertised_host
from ..threads import learner_threads, prefetch_threads
from .runner import RoleContext, RoleLoop, RoleRunner

_RENDEZVOUS = "learners"
_HEAVY_PARAMETERS = 1_000_000
_log = logging.getLogger(__name__)


class LearnerRunner(RoleRunner):
    """Builds a learner. The first of a group restores the checkpoint, and serves weights."""

    def __init__(self, context: RoleContext) -> None:
        import torch

        from ...learner import checkpoints
        from ...learner.learner import Publisher
        from ...learner.trainer import Trainer

        super().__init__(context)
        config, member = self._config, self.membership
        on_this_host = int(os.environ.get("LOCAL_RANK", self._index))
        self._trainer = trainer = Trainer(context.plan.agent, on_this_host)
        # For the random numbers of a loss or of dropout.
        torch.manual_seed(seeds.torch_seed(config.seed, "learner", context.welcome.lease))
        self._budget_threads()
        self._shards = [f"replay-{index}" for index in range(config.replay.shards)]
        self._peers = set(self._shards) | ({_RENDEZVOUS} if config.learner.count > 1 else set())
        self._publisher = self._checkpoints = self._rendezvous = None
        if self._index:
            return
        series = context.open_series("learner", "checkpoint", checkpoints.FORMAT)
        self._checkpoints = checkpoints.Checkpoints(series, config.checkpoint.every, trainer)
        self._checkpoints.restore()
        if context.welcome.has_trained and not trainer.updates:
            _log.warning("no checkpoint in %s, so training starts afresh", series.folder)
        every = config.learner.publish_every
        self._publisher = Publisher(
            trainer, context.listen(), member.incarnation, every, lambda: member.orders.env_steps
        )
        if config.learner.count > 1:
            self._open_rendezvous()

    def save(self) -> None:
        if self._checkpoints:
            self._checkpoints.save()

    def last_weights(self) -> Weights | None:
        return self._publisher.newest() if self._publisher else None

    def _budget_threads(self) -> None:
        import torch

        from ...learner.threads import ThreadTuner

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
        threads = config.learner.threads or learner_threads(
            usable_cpus(), neighbours, sharing, heavy
        )
        # Only long operations gain from a core that another role also wants.
        most = learner_threads(usable_cpus(), 0, sharing, heavy) if large else threads
        # An inline run must not depend on the clock, and a group's speed is not one learner's.
        fixed = (
            config.learner.threads
            or config.learner.count > 1
            or self.membership.transport.run_servers
        )
        self._tuner = (
            None if fixed or most == threads else ThreadTuner(threads, most, torch.set_num_threads)
        )
        self._context.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        _log.debug("training %d parameters on %s with %d threads", size, trainer.device, threads)

    def _open_rendezvous(self) -> None:
        from ...learner.group import Rendezvous

        cluster = self._config.cluster
        if cluster.local:
            private = tempfile.TemporaryDirectory(prefix="qtroupe-", ignore_cleanup_errors=True)
            address = f"file://{self._context.cleanup.enter_context(private)}/store"
        else:
            address = f"tcp://{advertised_host(cluster)}:0"
        self._rendezvous = Rendezvous(address, True, cluster.timeout)
        member = self.membership
        member.addresses = member.addresses | {_RENDEZVOUS: self._rendezvous.address}

    def _build(self) -> RoleLoop | None:
        from ...learner.group import Group, Rendezvous
        from ...learner.learner import Learner
        from ...learner.prefetch import Prefetcher

        config, trainer, group = self._config, self._trainer, None
        if config.learner.count > 1:
            address = self.membership.orders.addresses[_RENDEZVOUS]
            rendezvous = self._rendezvous or Rendezvous(address, False, config.cluster.timeout)
            self._rendezvous = rendezvous
            if not rendezvous.all_present(self._index, config.learner.count):
                return None
            group = Group(rendezvous, self._index, config.learner.count, trainer.device)
            trainer.import_state(group.first_learners(trainer.export_state()))
        layout = self._context.plan.layout
        threads = prefetch_threads(
            usable_cpus(), bool(layout.packed), trainer.device.type == "cuda"
        )
        batches = Prefetcher(self._sampler(), layout, trainer.stage, threads)
        self._context.cleanup.callback(batches.close)
        return Learner(trainer, batches, self._publisher, self._checkpoints, group, self._tuner)

    def _sampler(self) -> Sampler:
        config, member = self._config, self.membership
        part = config.learner.batch_size // config.learner.count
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
