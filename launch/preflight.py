"""Tries the environment and the algorithm once, for the plan of a run that is about to start."""

import contextlib
import time
from dataclasses import replace

import numpy as np

from ..configs.schema import Config
from ..core import seeds
from ..core.errors import ConfigError, RunError
from ..core.experience import Arrays
from ..core.machine import peak_memory
from ..core.spec import MASK, EnvSpec, MemoryHints
from ..core.watchdog import raising_if_stuck
from ..envs.atari import plays_atari
from ..envs.fitting import misfit
from ..envs.opening import open_envs, probe_env
from ..protocol.messages import RunFacts
from ..protocol.packing import pack
from .plan import Plan, make_plan
from .trial_process import open_trial

_SAMPLE_STEPS = 512
_SAMPLE_SECONDS = 1.0
_MARGIN = 1.25  # a trained agent sees more than a random one does


def preflight(
    config: Config, imports_algorithm: bool = False, stored: EnvSpec | None = None
) -> Plan:
    """Unless it `imports_algorithm`, this process stays free of torch and of the user's classes.

    `stored` is the spec of the run that is to go on.
    """
    with open_trial(config, imports_algorithm) as try_algorithm:
        seed, peak = seeds.evaluation_seed(config.seed) - 1, peak_memory()
        with raising_if_stuck(config.cluster.timeout):
            spec = probe_env(config.env, seed, config.team, stored)
            evaluation = _probe_evaluation(config, seed, spec)
        hints = MemoryHints(library_bytes=peak_memory() - peak, atari=plays_atari(config.env))
        algorithm = try_algorithm(spec)
    plan = make_plan(config, RunFacts(spec, hints, algorithm, evaluation))
    if not (plan.layout.packed or algorithm.defaults.sequences):  # else records are large
        return plan
    sample = _Sample(plan)
    # An actor will meet an error too, under `env.on_error`.
    with contextlib.suppress(RunError), raising_if_stuck(config.cluster.timeout):
        sample.play(seed)
    hints = replace(hints, compression=sample.compression, episode_steps=sample.episode_steps)
    return make_plan(config, RunFacts(spec, hints, algorithm, evaluation))


def _probe_evaluation(config: Config, seed: int, training: EnvSpec) -> EnvSpec | None:
    """The spec of evaluation's own environment, if it has one."""
    if (env := config.evaluation_env) == config.env:
        return None
    try:
        spec = probe_env(env, seed, config.team, training)
    except ConfigError as error:
        raise ConfigError(f"evaluation.env: {error}") from None
    if problem := misfit(spec, training):
        raise ConfigError(f"evaluation.env: its spaces do not fit those of training: {problem}")
    return spec


def preflight_from_spec(config: Config, spec: EnvSpec) -> Plan:
    """The plan of a run whose spec is known, made without opening its environment."""
    with open_trial(config, False) as try_algorithm:
        return make_plan(config, RunFacts(spec, MemoryHints(), try_algorithm(spec)))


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
        spec, layout = self._plan.spec, self._plan.layout
        rng, shape = np.random.default_rng(seed), (1, spec.players)
        with contextlib.closing(open_envs(self._plan.config.env, spec, 1)) as envs:
            step, block = envs.reset(seed), []
            deadline = time.monotonic() + _SAMPLE_SECONDS
            while self._steps < _SAMPLE_STEPS and time.monotonic() < deadline:
                block.append(step.observation)
                if len(block) == layout.block_length:
                    self._add(block)
                    block = []
                actions = spec.action_space.random(step.observation.get(MASK), shape, rng)
                step = envs.step(step.envs, actions)
                self._steps += int(not step.first[0])
                self._episodes += int(step.last[0])
            if not self._raw:
                self._add([*block, step.observation])

    def _add(self, block: list[Arrays]) -> None:
        for name in self._plan.layout.packed:
            frames = np.stack([row[name] for row in block], 1)
            self._raw += frames.nbytes
            self._packed += pack(frames, self._plan.layout.codec).data.size
