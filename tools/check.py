"""`qtroupe check`: a few seconds of random play and one update, and what they suggest."""

import contextlib
import time
from typing import Any

import numpy as np

from ..actors.experience.builder import ChunkBuilder
from ..actors.experience.items import choose_items
from ..actors.players import ActorState
from ..configs.loading import Overrides, Source, load_config
from ..core.errors import ConfigError, RunError
from ..core.experience import Batch
from ..envs.batched import BatchedEnvs
from ..envs.opening import open_envs
from ..launch.memory import check_fits, describe_memory, run_bytes
from ..launch.plan import Plan
from ..launch.preflight import preflight
from ..launch.startup import importing
from ..launch.user_modules import find_user_modules
from ..protocol.packing import Unpacker
from ..replay.shard import Shard
from .mistakes import RandomPlayStats, likely_mistakes

_ENVS = 4
_STEPS = 10_000
_SECONDS = 2.0
_ITEMS = 8  # in the update, whose time is not the run's anyway


def check(source: Source, overrides: Overrides) -> dict[str, Any]:
    config = load_config(source, overrides)
    find_user_modules()
    plan = preflight(config)
    spec, memory = plan.spec, run_bytes(plan)
    with importing():
        from ..learner.trainer import Trainer

    trainer, stats = Trainer(config, plan.blueprint), RandomPlayStats(spec)
    with contextlib.closing(open_envs(config.env, spec, min(_ENVS, config.actors.envs))) as envs:
        stats.repeats = _repeats(envs)
        stats.time_limit = envs.time_limit
        batch = _play(plan, envs, stats)
    trainer.update(batch)
    return {
        "env": config.env.id,
        "algorithm": config.algorithm,
        "observation": [
            {
                "name": leaf.name,
                "dtype": leaf.dtype,
                "shape": leaf.seen_shape,
                "seen": stats.ranges[leaf.name],
            }
            for leaf in spec.leaves
        ],
        "actions": spec.actions,
        "masked": spec.mask_source is not None,
        "players": spec.players,
        "steps": stats.steps,
        "episodes": len(stats.returns),
        "random_return": float(np.mean(stats.returns)) if stats.returns else None,
        "rewards": stats.rewards,
        "network": str(trainer.online),
        "parameters": sum(parameter.numel() for parameter in trainer.online.parameters()),
        "device": str(trainer.device),
        "loss": trainer.loss_sum,
        "memory": describe_memory(plan, memory),
        "warnings": [*_memory_warnings(plan, memory), *likely_mistakes(config, stats)],
    }


def _memory_warnings(plan: Plan, memory: dict[str, float]) -> list[str]:
    """No error, since the run may be meant for a larger machine."""
    try:
        check_fits(plan, memory)
    except ConfigError as error:
        return [f"A run here would be refused: {error}"]
    return []


def _repeats(envs: BatchedEnvs) -> bool:
    first, second = (envs.reset(0).observation for _ in range(2))
    return all(np.array_equal(first[name], second[name]) for name in first)


def _play(plan: Plan, envs: BatchedEnvs, stats: RandomPlayStats) -> Batch:
    """Through the builders and the table that a run uses."""
    config, blueprint = plan.config, plan.blueprint
    players = ActorState(blueprint, np.ones(envs.count), np.random.default_rng(config.seed))
    builder = ChunkBuilder(choose_items(config, blueprint), config.agent, blueprint, envs.count)
    shard = Shard(config, plan.layout)
    streams = shard.senders.find(0, "check").streams
    step, started = envs.reset(config.seed), time.monotonic()
    while not len(shard.table) or (stats.steps < _STEPS and time.monotonic() < started + _SECONDS):
        if time.monotonic() > started + config.cluster.timeout:
            raise RunError("the environment gave no whole item within cluster.timeout")
        stats.add(step)
        question = players.ask(step)
        q = np.zeros((len(step.envs), blueprint.spec.players, blueprint.spec.actions), np.float32)
        move = players.move(step, question, q, question.state)
        if chunk := builder.add(step, move):
            shard.table.insert(streams, chunk)
        step = envs.step(step.envs, move.actions)
    return Unpacker(plan.layout).unpack(shard.table.sample(1, _ITEMS).at(0))
