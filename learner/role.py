"""Builds the learner role: its checkpoints, group, threads and sampler."""

import functools
import logging
import os
from collections.abc import Callable

import numpy as np
import torch

from ..agents.devices import describe_device, repeatable_kernels
from ..agents.tensors import export_weights
from ..agents.tuning import ThreadTuner
from ..core import seeds
from ..core.experience import Arrays, Batch
from ..processes.machine import LEARNER_CPUS, learner_threads, prefetch_threads, usable_cpus
from ..protocol.clients import QueueReader, ReplaySampler, Sampler
from ..protocol.messages import Sample
from ..protocol.weights import GridSender
from ..roles.gpus import gpu_place
from ..roles.place import Building, Place, Plan, Work
from ..storage.upgrade import CHECKPOINT
from .group import Group, meet
from .learner import Checkpoints, Learner, Publisher
from .rollout_learner import RolloutLearner
from .rollouts import RolloutTrainer
from .rounds import FreeRunning, RolloutSource, Rounds
from .sampling import MixingSampler, Prefetcher, ShardedSampler
from .trainer import Staged, Trainer
from .updater import Updater

# From demonstrated rows and a source of the newest weights, to a function that draws items.
Tabulate = Callable[
    [Plan, Arrays, np.random.Generator, Callable[[], Arrays]], Callable[[int], Batch]
]
_HEAVY_PARAMETERS = 1_000_000
_ASKING_SECONDS = 0.002  # in which the last actor of a round asks for the next one's weights
_log = logging.getLogger(__name__)


def build_learner(place: Place, tabulate: Tabulate) -> Building[Work]:
    """A learner. The first of a group restores the checkpoint, saves, and serves the weights."""
    plan, config, member = place.plan, place.config, place.member
    kind = RolloutTrainer if plan.has_rollouts else Trainer
    trainer = kind(plan.agent, gpu_place(config, "learner", place.index), place.timed)
    place.announce_device("training", describe_device(trainer.device))
    place.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    checkpoints = publisher = group = None
    if not place.index:
        series, welcome = place.open_series("learner", CHECKPOINT), place.welcome
        checkpoints = Checkpoints(series, config.checkpoint.every, trainer)
        if welcome.start_weights:
            trainer.load_weights(welcome.start_weights)
        checkpoints.restore(welcome.had_checkpoint, welcome.policy)
        if welcome.has_trained and not trainer.updates:
            _log.warning("no checkpoint in %s, so training starts afresh", series.folder)
        server, grid, every = place.listen(), GridSender(member), config.learner.publish_every
        every = None if plan.has_rollouts and config.agent.rollout_mode != "free" else every
        publisher = Publisher(
            trainer, server, member.incarnation, every, place.run_steps, grid, place.policies
        )
        place.last_weights = publisher.newest

    shards = [f"replay-{index}" for index in range(config.replay.shards)]
    if config.learner.count == 1:
        yield from place.wait_for(*shards)
    else:
        store = yield from meet(place, shards)
        group = Group(store, place.index, config.learner.count, trainer.device)
        place.cleanup.callback(group.close)  # after the last checkpoint
        trainer.import_state(group.first_learners(trainer.export_state()))

    parts = publisher, checkpoints, group, _budget_threads(place, trainer), place.progress
    repeatable = trainer.device.type == "cuda" and not place.timed
    if repeatable:
        place.cleanup.enter_context(repeatable_kernels())
    if isinstance(trainer, RolloutTrainer):
        source = _rollout_source(place, shards, publisher) if publisher else None
        learner = RolloutLearner(trainer, source, plan.layout, *parts)
    else:
        learner = Learner(trainer, _table_batches(place, shards, trainer, tabulate), *parts)
        if repeatable:
            learner.ahead = 0  # or priorities would come back when the GPU happens to be done
    return Work(learner.step, learner.counters, learner.save, learner.wind_down)


def _rollout_source(place: Place, shards: list[str], publisher: Publisher) -> RolloutSource:
    config, member = place.config, place.member
    queue = QueueReader(member.transport, [*map(member.locate, shards)], place.plan.batch_bytes)
    if config.agent.rollout_mode == "free":
        return FreeRunning(config, queue)
    publish = functools.partial(publisher.open_round, _ASKING_SECONDS * place.timed)
    rounds = Rounds(config, queue, publish, place.timed)
    rounds.paused = lambda: member.orders.held or member.orders.cut_off
    return rounds


def _table_batches(
    place: Place, shards: list[str], trainer: Trainer, tabulate: Tabulate
) -> Prefetcher[Staged]:
    plan, config, sampler = place.plan, place.config, _replay_sampler(place, shards)
    if (rows := place.welcome.demonstrations) is not None:
        rng = seeds.generator(config.seed, "demonstrations", place.welcome.lease)
        draw = tabulate(plan, rows, rng, lambda: export_weights(trainer.algorithm.network))
        sampler = MixingSampler(config, sampler, draw, lambda: trainer.updates)
    gpu = trainer.device.type == "cuda"
    threads = prefetch_threads(usable_cpus(), bool(plan.layout.packed), gpu)
    batches = Prefetcher(sampler, plan.layout, trainer.stage, threads)
    place.cleanup.callback(batches.close)
    return batches


def _budget_threads(place: Place, trainer: Updater) -> ThreadTuner | None:
    """Sets torch's threads. Returns a tuner where other counts are worth trying."""
    config, network = place.config, place.plan.agent.network
    size = sum(parameter.numel() for parameter in trainer.algorithm.network.parameters())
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
    fixed = config.learner.threads or config.learner.count > 1 or not place.timed
    torch.set_num_threads(threads)
    _log.debug("training %d parameters on %s with %d threads", size, trainer.device, threads)
    return ThreadTuner(threads, most) if most > 1 and not fixed else None


def _replay_sampler(place: Place, shards: list[str]) -> Sampler:
    plan, config, member = place.plan, place.config, place.member
    part = config.learner.batch_size // config.learner.count - config.demonstrated_items
    request = Sample(slot=place.index, batches=plan.prefetch, batch_size=part)
    addresses = [member.locate(shard) for shard in shards]
    if len(shards) == 1:
        return ReplaySampler(member.transport, addresses[0], request)
    warmup, steps = config.replay.warmup, plan.layout.trained_steps
    return ShardedSampler(member.transport, addresses, request, member.incarnation, warmup, steps)
