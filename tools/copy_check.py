"""Finds out whether the copies of an environment that a run would open can exist together."""

import contextlib
import time

import numpy as np

from ..configs.schema import Config
from ..core.errors import ConfigError, RunError
from ..core.spec import MASK, EnvSpec
from ..envs.copies import CLOSE_ADVICE, copies_advice
from ..envs.opening import has_separate_copies, open_envs
from ..processes.watchdog import raising_if_stuck

# A second copy that takes this much longer than the first is taken to be waiting for it.
_SLOWER_FACTOR, _SLOWER_SECONDS = 10, 5.0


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
    # Some locks keep out only other processes, and some only the holder's own.
    shares = actors.envs > max(1, actors.workers) or min(scoring.envs, scoring.episodes) > 1
    places = {0: "the same", 1: "another"} if shares else {1: "another"}
    for workers, place in places.items():
        # Each has a new first copy, since closing a second one drops its process's POSIX locks.
        with contextlib.ExitStack() as first:
            began, limit = time.monotonic(), config.cluster.timeout
            _start(config, spec, first, 0, 0, limit)
            if not workers:
                limit = min(limit, _SLOWER_SECONDS + _SLOWER_FACTOR * (time.monotonic() - began))
            error = _second_fails(config, spec, workers, limit)
        # What fails in a worker even alone is no matter of copies.
        if error and not (workers and _second_fails(config, spec, workers, limit)):
            raise ConfigError(
                f"a second copy of {env.id} does not start in {place} process while the first is "
                f"open: {error}\n{copies_advice(env)}"
            )


def _second_fails(config: Config, spec: EnvSpec, workers: int, limit: float) -> Exception | None:
    try:
        with contextlib.ExitStack() as cleanup:
            _start(config, spec, cleanup, 1, workers, limit)
    except (RunError, ConfigError) as error:
        return error
    return None


def _start(
    config: Config,
    spec: EnvSpec,
    cleanup: contextlib.ExitStack,
    index: int,
    workers: int,
    limit: float,
) -> None:
    """Opens a copy and takes one step in it, since a simulator may start as late as that."""
    rng, shape = np.random.default_rng(config.seed), (1, spec.players)
    with raising_if_stuck(limit):
        envs = open_envs(config.env, spec, 1, workers=workers, timeout=limit, first_index=index)
        cleanup.callback(envs.close)
        step = envs.reset(config.seed)
        envs.step(step.envs, spec.action_space.random(step.observation.get(MASK), shape, rng))
