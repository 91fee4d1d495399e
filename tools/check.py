"""`qtroupe check`: a few seconds of random play and one update, and what they suggest."""

import contextlib
import time
from typing import Any

import numpy as np

from ..configs.import_paths import find_user_modules
from ..configs.loading import Overrides, Source, load_config
from ..core.errors import ConfigError
from ..core.figures import as_columns
from ..core.spec import MASK
from ..envs.batched import BatchedEnvs, Step
from ..envs.opening import open_envs
from ..envs.spaces import gymnasium_space
from ..launch.preflight.memory import check_fits, describe_memory, run_bytes
from ..launch.preflight.origin import Origin
from ..launch.preflight.preflight import preflight
from ..processes.own_process import gc_paused
from ..roles.place import Plan
from .copy_check import check_copies
from .mistakes import RandomPlayStats, likely_mistakes
from .views import (
    Notices,
    describe_choices,
    describe_input,
    describe_mask,
    describe_space,
    flattened_images,
    other_changes,
)

_ENVS = 4
_STEPS = 10_000
_SECONDS = 2.0
_LONG_STEPS, _LONG_SECONDS = 100_000, 5.0  # for one copy, until an episode has ended


def check(source: Source, overrides: Overrides) -> dict[str, Any]:
    config = load_config(source, overrides)
    find_user_modules()
    with gc_paused(), (notices := Notices()).listening():
        plan = preflight(config, imports_algorithm=True)
    origin = Origin(plan)
    check_copies(plan.config, plan.spec)
    from ..agents.networks.network import has_values
    from ..agents.policy.runner import PolicyRunner
    from ..agents.shapes import blaming
    from ..agents.tensors import export_weights
    from ..launch.preflight.trial import collect_batch
    from ..learner.trainer import Trainer

    config, spec, facts, memory = plan.config, plan.spec, plan.facts.algorithm, run_bytes(plan)
    trainer, runner, stats = Trainer(plan.agent), PolicyRunner(plan.agent), RandomPlayStats(spec)
    runner.load(export_weights(trainer.algorithm.network))
    with contextlib.closing(open_envs(config.env, spec, min(_ENVS, config.actors.envs))) as envs:
        stats.repeats = _repeats(envs)
        stats.time_limit = envs.time_limit
        _play_at_random(plan, envs, stats)
        with blaming("algorithm", config.algorithm, "failed on the environment's observations"):
            trainer.update(collect_batch(runner, facts, envs, config.cluster.timeout)[0])
    return {
        "env": config.env.id,
        "algorithm": config.algorithm.id,
        "options": config.algorithm.kwargs,
        "items": "sequences" if facts.defaults.sequences else "transitions",
        "extras": {
            name: f"{dtype}{list(shape[1:])}" for name, (shape, dtype) in facts.extras.items()
        },
        "observation": [
            {
                "name": leaf.name,
                "dtype": leaf.dtype,
                "shape": leaf.seen_shape,
                "seen": stats.ranges[leaf.name],
                "space": describe_space(leaf),
                "input": describe_input(plan.agent, leaf, encoder),
            }
            for leaf, encoder in zip(spec.leaves, plan.agent.network.encoders, strict=True)
        ],
        "notes": [*notices.notes, *other_changes(plan.agent)],
        "actions": None if spec.action_tree else spec.actions,
        "action_space": str(gymnasium_space(spec.action_space)),
        "choices": describe_choices(runner.algorithm),
        "masked": spec.mask_source is not None,
        "mask": describe_mask(plan.agent),
        "players": spec.players,
        "steps": stats.steps,
        "episodes": len(stats.returns),
        "longest_episode": stats.longest,
        "random_return": float(np.mean(stats.returns)) if stats.returns else None,
        "rewards": stats.rewards,
        "info": {name: float(np.nanmean(one)) for name, one in as_columns(stats.figures).items()},
        "start": origin.describe(),
        "network": str(runner.network),
        "parameters": facts.acting_parameters,
        "optimizers": {
            name: sum(one.numel() for one in parameters)
            for name, parameters in trainer.optimizers.parameters.items()
        },
        "device": str(trainer.device),
        "loss": trainer.loss_sum,
        "metrics": trainer.metrics.means(),
        "memory": describe_memory(plan, memory),
        "warnings": [
            *_memory_warnings(plan, memory),
            *facts.warnings,
            *notices.warnings,
            *flattened_images(plan.agent),
            *likely_mistakes(config, stats, has_values(runner.network)),
        ],
    }


def _memory_warnings(plan: Plan, memory: dict[str, float]) -> list[str]:
    """A lack of memory as a warning, since the run may be meant for a larger machine."""
    try:
        check_fits(plan, memory)
    except ConfigError as error:
        return [f"A run here would be refused: {error}"]
    return []


def _repeats(envs: BatchedEnvs) -> bool:
    first, second = (envs.reset(0).observation for _ in range(2))
    return all(np.array_equal(first[name], second[name]) for name in first)


def _play_at_random(plan: Plan, envs: BatchedEnvs, stats: RandomPlayStats) -> None:
    """Plays all copies. If no episode has ended by then, one goes on, as episodes may be long."""
    spec, rng = plan.spec, np.random.default_rng(plan.config.seed)

    def play(step: Step) -> Step:
        mask, shape = step.observation.get(MASK), (len(step.envs), spec.players)
        stats.add(step := envs.step(step.envs, spec.action_space.random(mask, shape, rng)))
        if step.last.any():
            stats.figures += envs.figures(step.envs[step.last].tolist())
        return step

    step, deadline = envs.reset(plan.config.seed), time.monotonic() + _SECONDS
    stats.add(step)
    while not stats.steps or (stats.steps < _STEPS and time.monotonic() < deadline):
        step = play(step)
    step, deadline = step.select(np.arange(1)), time.monotonic() + _LONG_SECONDS
    while not stats.returns and stats.longest < _LONG_STEPS and time.monotonic() < deadline:
        step = play(step)
