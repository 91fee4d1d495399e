"""Probes both environments of a run, that of training and that of evaluation, before it starts."""

import contextlib
import dataclasses
import itertools
import logging

import numpy as np

from ..configs.schema import Config, EnvConfig
from ..core.errors import ConfigError, RunError
from ..core.fitting import misfit
from ..core.spec import EnvSpec
from .opening import open_envs, probe_env
from .random_steps import random_steps
from .reward_band import find_reward_origin
from .switches import refuse_false_words

Specs = tuple[EnvSpec, EnvSpec | None]  # training's, and evaluation's if it has its own

_REPEATS = 3  # of a reward that is one of a few fixed values
_OUTSIDE = 0.25  # the share of other rewards that may lie outside a familiar range
_log = logging.getLogger(__name__)


def probe_run(config: Config, seed: int, stored: EnvSpec | None = None) -> Specs:
    """Raises ConfigError if either environment does not suit. `stored` is a resumed run's spec."""
    if new := stored is None:
        refuse_false_words(config)
    spec = probe_env(config.env, seed, config.team, stored, new)
    if stored:
        spec = dataclasses.replace(spec, shaping_wrappers=stored.shaping_wrappers)
    origin = stored.reward_origin if stored else find_reward_origin(config, spec, seed)
    spec = dataclasses.replace(spec, reward_origin=origin)
    if (env := config.evaluation_env) == config.env:
        return spec, None
    try:
        evaluation = probe_env(env, seed, config.team, spec, new)
    except ConfigError as error:
        raise ConfigError(f"evaluation.env: {error}") from None
    if problem := misfit(evaluation, spec):
        raise ConfigError(f"evaluation.env: its spaces do not fit those of training: {problem}")
    return spec, evaluation


def match_reward_inputs(config: Config, seed: int, spec: EnvSpec, evaluation: EnvSpec) -> Specs:
    """The specs under which a new agent with memory reads the same rewards in both environments.

    It reads them from beneath the wrappers that only training has. If they still differ, as with
    shaping that an argument turns on, it reads none.
    """
    env, other = config.env, config.evaluation_env
    if (env.id, env.kwargs, env.wrappers) == (other.id, other.kwargs, other.wrappers):
        return spec, evaluation
    shaping = tuple(i for i, one in enumerate(env.wrappers) if one not in other.wrappers)
    spec = dataclasses.replace(spec, reward_input="unshaped", shaping_wrappers=shaping)
    evaluation = dataclasses.replace(evaluation, reward_input="unshaped")
    ours, theirs = [], []
    for (seen, reward), (same, rival) in zip(
        _play(env, spec, seed), _play(other, evaluation, seed), strict=False
    ):
        if seen != same:  # from here on, the two are not paid for the same things
            break
        ours += reward
        theirs += rival
    if np.allclose(ours, theirs, 1e-6, 0) or (_among(ours, theirs) and _among(theirs, ours)):
        return spec, evaluation
    _log.info("evaluation.env pays other rewards for the same play, so the memory reads none")
    blind = dataclasses.replace(spec, reward_input="none", shaping_wrappers=())
    return blind, dataclasses.replace(evaluation, reward_input="none")


def _play(config: EnvConfig, spec: EnvSpec, seed: int) -> list[tuple[list[bytes], list[float]]]:
    """The observations of a little random play, each with the rewards that the agent reads."""
    rows = []
    with (
        contextlib.suppress(RunError),  # an actor will meet it too, under `env.on_error`
        contextlib.closing(open_envs(config, spec, 1, scoring=True, singly=True)) as envs,
    ):
        for step in itertools.islice(random_steps(envs, spec, seed), 1, None):
            seen = [step.observation[leaf.name].tobytes() for leaf in spec.leaves]
            rows.append((seen, [] if step.first[0] else step.input_reward[0].tolist()))
    return rows


def _among(rewards: list[float], familiar: list[float]) -> bool:
    """Whether the rewards are of the familiar kind, as those of a bandit with other odds are."""
    values, counts = np.unique(rewards, return_counts=True)
    outside = (values < min(familiar)) | (values > max(familiar))
    fixed = values[counts >= _REPEATS]
    return bool(np.isin(fixed, familiar).all() and counts @ outside <= _OUTSIDE * len(rewards))
