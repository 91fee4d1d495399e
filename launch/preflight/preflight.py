"""Tries the environment and the algorithm once, for the plan of a run that is about to start."""

import contextlib
from dataclasses import replace

import numpy as np

from ...configs.schema import Config
from ...core import seeds
from ...core.algorithm_facts import AlgorithmFacts
from ...core.errors import RunError
from ...core.experience import Arrays, Layout
from ...core.spec import EnvSpec, MemoryHints
from ...envs.atari import plays_atari
from ...envs.batched import random_steps
from ...envs.opening import open_envs
from ...envs.probing import Specs, match_reward_inputs, probe_run
from ...envs.registrations import (
    Registrations,
    as_record,
    refuse_other_registrations,
    registrations_here,
)
from ...processes.machine import peak_memory
from ...processes.watchdog import raising_if_stuck
from ...protocol.messages import RunFacts
from ...protocol.packing import pack
from ...roles.place import Plan
from ..plan import make_plan
from .probe import probe, probing

_MARGIN = 1.25  # a trained agent sees more than a random one does


def preflight(
    config: Config, imports_algorithm: bool = False, stored: EnvSpec | None = None
) -> Plan:
    """Unless it `imports_algorithm`, this process stays free of torch and of the user's code.

    `stored` is the spec of the run that is to go on.
    """
    with contextlib.nullcontext() if imports_algorithm else probing(config.cluster.timeout):
        callers = registrations_here(config)
        spec, evaluation, hints = probe(_probe_envs, config, stored, callers)
        if imports_algorithm and not stored:
            spec = replace(spec, registered=as_record(callers))
        algorithm = probe(_try_algorithm, config, spec, torch=True)
        if evaluation and algorithm.state_shape and not stored:
            spec, evaluation = probe(_match_reward_inputs, config, spec, evaluation)
        plan = make_plan(config, RunFacts(spec, hints, algorithm, evaluation))
        if not (plan.layout.packed or algorithm.defaults.sequences):  # else records are large
            return plan
        return make_plan(config, RunFacts(spec, probe(_sample, plan), algorithm, evaluation))


def preflight_from_spec(config: Config, spec: EnvSpec) -> Plan:
    """The plan of a run whose spec is known, made without opening its environment."""
    with probing(config.cluster.timeout):
        algorithm = probe(_try_algorithm, config, spec, torch=True)
    return make_plan(config, RunFacts(spec, MemoryHints(), algorithm))


def _seed(config: Config) -> int:
    return seeds.evaluation_seed(config.seed) - 1


def _probe_envs(
    config: Config, stored: EnvSpec | None, callers: Registrations
) -> tuple[EnvSpec, EnvSpec | None, MemoryHints]:
    """The specs for training and for evaluation, and what the environment's libraries take."""
    peak = peak_memory()
    with raising_if_stuck(config.cluster.timeout):
        spec, evaluation = probe_run(config, _seed(config), stored)
    refuse_other_registrations(config, callers)  # once the modules have made their own
    hints = MemoryHints(library_bytes=peak_memory() - peak, atari=plays_atari(config.env))
    return spec, evaluation, hints


def _match_reward_inputs(config: Config, spec: EnvSpec, evaluation: EnvSpec) -> Specs:
    with raising_if_stuck(config.cluster.timeout):
        return match_reward_inputs(config, _seed(config), spec, evaluation)


def _try_algorithm(config: Config, spec: EnvSpec) -> AlgorithmFacts:
    from .trial import try_algorithm

    with raising_if_stuck(config.cluster.timeout):
        return try_algorithm(config, spec)


def _sample(plan: Plan) -> MemoryHints:
    """Plays at random, for the length of episodes and the compression of images.

    A slow environment gives less than a block, which compresses worse.
    """
    config, layout = plan.config, plan.layout
    block: list[Arrays] = []
    sizes: list[tuple[int, int]] = []
    steps = episodes = 0
    with (
        contextlib.suppress(RunError),  # an actor will meet it too, under `env.on_error`
        raising_if_stuck(config.cluster.timeout),
        contextlib.closing(open_envs(config.env, plan.spec, 1)) as envs,
    ):
        for step in random_steps(envs, plan.spec, _seed(config)):
            block.append(step.observation)
            if len(block) == layout.block_length:
                sizes, block = sizes + _sizes(block, layout), []
            steps, episodes = steps + int(not step.first[0]), episodes + int(step.last[0])
        sizes = sizes or _sizes(block, layout)
    raw, packed = map(sum, zip((0, 0), *sizes, strict=True))
    return replace(
        plan.hints,
        compression=min(1, _MARGIN * packed / raw) if raw else 1,
        episode_steps=steps / episodes if episodes else None,
    )


def _sizes(block: list[Arrays], layout: Layout) -> list[tuple[int, int]]:
    """The raw and the packed bytes of each column of images."""
    columns = [np.stack([row[name] for row in block], 1) for name in layout.packed]
    return [(frames.nbytes, pack(frames, layout.codec).data.size) for frames in columns]
