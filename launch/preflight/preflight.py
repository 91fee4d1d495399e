"""Tries the environment and the algorithm once, for the plan of a run that is about to start."""

import contextlib
from dataclasses import replace

import numpy as np

from ...configs.schema import Config
from ...core import seeds
from ...core.algorithm_facts import AlgorithmFacts
from ...core.errors import RunError
from ...core.experience import Arrays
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
    sample = _Sample(plan)
    # An actor will meet an error too, under `env.on_error`.
    with contextlib.suppress(RunError), raising_if_stuck(plan.config.cluster.timeout):
        sample.play(_seed(plan.config))
    return replace(plan.hints, compression=sample.compression, episode_steps=sample.episode_steps)


class _Sample:
    """Random play, for the length of episodes and the compression of images.

    A slow environment gives less than a block, which compresses worse.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._raw = self._packed = self._steps = self._episodes = 0

    @property
    def compression(self) -> float:
        return min(1, _MARGIN * self._packed / self._raw) if self._raw else 1

    @property
    def episode_steps(self) -> float | None:
        return self._steps / self._episodes if self._episodes else None

    def play(self, seed: int) -> None:
        spec, layout, block = self._plan.spec, self._plan.layout, []
        with contextlib.closing(open_envs(self._plan.config.env, spec, 1)) as envs:
            for step in random_steps(envs, spec, seed):
                block.append(step.observation)
                if len(block) == layout.block_length:
                    self._add(block)
                    block = []
                self._steps += int(not step.first[0])
                self._episodes += int(step.last[0])
            if not self._raw:
                self._add(block)

    def _add(self, block: list[Arrays]) -> None:
        for name in self._plan.layout.packed:
            frames = np.stack([row[name] for row in block], 1)
            self._raw += frames.nbytes
            self._packed += pack(frames, self._plan.layout.codec).data.size
