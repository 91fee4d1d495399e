"""A little random play, by which a run learns about its environment before it starts."""

import time
from collections.abc import Iterator

import numpy as np

from ..core.spec import MASK, EnvSpec
from .batched import BatchedEnvs, Step

_STEPS, _SECONDS = 512, 1.0


def random_steps(envs: BatchedEnvs, spec: EnvSpec, seed: int) -> Iterator[Step]:
    """The rows of one environment from a reset on: some hundreds, or fewer if it is slow."""
    rng = np.random.default_rng(seed)
    yield (step := envs.reset(seed))
    deadline = time.monotonic() + _SECONDS
    for _ in range(_STEPS):
        actions = spec.action_space.random(step.observation.get(MASK), (1, spec.players), rng)
        yield (step := envs.step(step.envs, actions))
        if time.monotonic() > deadline:
            return
