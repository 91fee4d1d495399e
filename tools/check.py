"""`qtroupe check`: a few seconds of random play and one update, and what they suggest."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..configs.import_paths import find_user_modules
from ..configs.loading import Overrides, Source, load_config
from ..configs.schema import Config
from ..core.errors import ConfigError, RunError
from ..core.figures import as_columns
from ..core.spec import EnvSpec
from ..envs.batched import random_steps
from ..envs.copies import CLOSE_ADVICE, copies_advice
from ..envs.opening import has_separate_copies, open_envs
from ..envs.spaces import gymnasium_space
from ..launch.preflight.memory import check_fits, describe_memory, run_bytes
from ..launch.preflight.origin import Origin
from ..launch.preflight.preflight import preflight
from ..processes.logs import logging_to
from ..processes.own_process import gc_paused
from ..processes.watchdog import raising_if_stuck
from ..roles.place import Plan
from . import views
from .mistakes import RandomPlay, likely_mistakes

_ENVS = 4
_STEPS, _SECONDS = 10_000, 2.0  # of all copies together
_LONG_STEPS, _LONG_SECONDS = 100_000, 5.0  # for one copy, until an episode has ended
# A second copy that takes this much longer than the first is taken to be waiting for it.
_SLOWER_FACTOR, _SLOWER_SECONDS = 10, 5.0


def check(source: Source, overrides: Overrides) -> dict[str, Any]:
    config = load_config(source, overrides)
    find_user_modules()
    with gc_paused(), logging_to(notices := views.Notices()):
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
    trainer, runner = Trainer(plan.agent), PolicyRunner(plan.agent)
    runner.load(export_weights(trainer.algorithm.network))
    with contextlib.closing(open_envs(config.env, spec, min(_ENVS, config.actors.envs))) as envs:
        play = RandomPlay(envs, spec)
        play.record(envs, config.seed, _STEPS // envs.count, _SECONDS)
        if not play.returns:  # episodes may be long
            play.record(envs.first_alone(), config.seed, _LONG_STEPS, _LONG_SECONDS, until_end=True)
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
                "seen": play.range_of(leaf),
                "space": views.describe_space(leaf),
                "input": views.describe_input(plan.agent, leaf, encoder),
            }
            for leaf, encoder in zip(spec.leaves, plan.agent.network.encoders, strict=True)
        ],
        "notes": [*notices.notes, *views.other_changes(plan.agent)],
        "actions": None if spec.action_tree else spec.actions,
        "action_space": str(gymnasium_space(spec.action_space)),
        "choices": views.describe_choices(runner.algorithm),
        "masked": spec.mask_source is not None,
        "mask": views.describe_mask(plan.agent),
        "players": spec.players,
        "steps": play.steps,
        "episodes": len(play.returns),
        "longest_episode": play.longest,
        "random_return": float(np.mean(play.returns)) if play.returns else None,
        "rewards": play.score_range,
        "info": {name: float(np.nanmean(one)) for name, one in as_columns(play.figures).items()},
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
            *views.flattened_images(plan.agent),
            *likely_mistakes(config, play, has_values(runner.network)),
        ],
    }


def _memory_warnings(plan: Plan, memory: dict[str, float]) -> list[str]:
    """A lack of memory as a warning, since the run may be meant for a larger machine."""
    try:
        check_fits(plan, memory)
    except ConfigError as error:
        return [f"A run here would be refused: {error}"]
    return []


def check_copies(config: Config, spec: EnvSpec) -> None:
    """Raises ConfigError, with the settings that help, if a second copy cannot start."""
    env, actors, scoring = config.env, config.actors, config.evaluation
    if not has_separate_copies(env):
        return
    try:
        with raising_if_stuck(config.cluster.timeout):
            open_envs(env, spec, 1).close()
    except RunError as error:
        raise ConfigError(
            f"{env.id} does not start again once it has been closed: {error}\n{CLOSE_ADVICE}"
        ) from None
    if env.single_copy:
        return

    @contextlib.contextmanager
    def started(index: int, workers: int, limit: float) -> Iterator[None]:
        """Opens a copy and takes one step in it, since a simulator may start as late as that."""
        with contextlib.ExitStack() as cleanup:
            with raising_if_stuck(limit):
                envs = open_envs(env, spec, 1, workers=workers, timeout=limit, first_index=index)
                cleanup.callback(envs.close)
                list(random_steps(envs, spec, config.seed, steps=1))
            yield

    def second_fails(workers: int, limit: float) -> Exception | None:
        try:
            with started(1, workers, limit):
                return None
        except (RunError, ConfigError) as error:
            return error

    # Some locks keep out only other processes, and some only the holder's own.
    shares = actors.envs > max(1, actors.workers) or min(scoring.envs, scoring.episodes) > 1
    for workers in (0, 1) if shares else (1,):
        began, limit = time.monotonic(), config.cluster.timeout
        # Each has a new first copy, since closing a second one drops its process's POSIX locks.
        with started(0, 0, limit):
            if not workers:
                limit = min(limit, _SLOWER_SECONDS + _SLOWER_FACTOR * (time.monotonic() - began))
            error = second_fails(workers, limit)
        # What fails in a worker even alone is no matter of copies.
        if error and not (workers and second_fails(workers, limit)):
            place = "another" if workers else "the same"
            raise ConfigError(
                f"a second copy of {env.id} does not start in {place} process while the first is "
                f"open: {error}\n{copies_advice(env)}"
            )
