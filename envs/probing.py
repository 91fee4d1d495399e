"""Probes both environments of a run, that of training and that of evaluation, before it starts.

What needs more than a first step is found from one stretch of random play, by pure functions.
"""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..configs.env import EnvConfig
from ..configs.import_paths import find, is_import_path
from ..configs.schema import Config
from ..core.errors import ConfigError, RunError
from ..core.experience import Arrays
from ..core.fitting import misfit
from ..core.reward_origin import RewardOrigin
from ..core.spec import EnvSpec
from .atari import plays_atari
from .batched import Step, random_steps
from .making import creator_of, find_registration
from .opening import open_envs, probe_env

Specs = tuple[EnvSpec, EnvSpec | None]  # training's, and evaluation's if it has its own

_FALSE_WORDS = ("no", "n", "off", "false", "none")
_REPEATS = 3  # of a reward that is one of a few fixed values
_OUTSIDE = 0.25  # the share of other rewards that may lie outside a familiar range
# How far from 0 a band of rewards must be for an origin, in its own widths. An end that the agent
# cannot foresee turns any constant into noise. Where it can, values would lose their meaning to an
# origin. And without a fixed horizon, the constant may pay for a goal that random play has missed.
_BLIND_HORIZON, _SEEN_HORIZON, _NO_HORIZON = 0.5, 30, 10_000
_FEW, _MANY = 3, 10  # episodes that show a horizon, and that nothing announces it
_FIRST_LOOK = 12  # steps, after which most tasks need no more play
_TRIMMED = 0.05  # at each end, as outliers
_log = logging.getLogger(__name__)


def probe_run(config: Config, seed: int, stored: EnvSpec | None = None) -> Specs:
    """Raises ConfigError if either environment does not suit. `stored` is a resumed run's spec."""
    if new := stored is None:
        _refuse_false_words(config)
    spec = probe_env(config.env, seed, config.team, stored, new)
    if stored:
        spec = replace(
            spec, shaping_wrappers=stored.shaping_wrappers, reward_origin=stored.reward_origin
        )
    elif _may_have_origin(config, spec):
        with contextlib.closing(_play(config.env, spec, seed)) as steps:
            spec = replace(spec, reward_origin=_origin_of(steps, config.agent.gamma))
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
    spec = replace(spec, reward_input="unshaped", shaping_wrappers=shaping)
    evaluation = replace(evaluation, reward_input="unshaped")
    ours, theirs = [], []
    plays = list(_play(env, spec, seed))[1:], list(_play(other, evaluation, seed))[1:]
    for one, rival in zip(*plays, strict=False):
        seen = ((one.observation[leaf.name], rival.observation[leaf.name]) for leaf in spec.leaves)
        if not all(np.array_equal(*pair) for pair in seen):
            break  # from here on, the two are not paid for the same things
        ours += one.input_reward[~one.first].ravel().tolist()
        theirs += rival.input_reward[~rival.first].ravel().tolist()
    if np.allclose(ours, theirs, 1e-6, 0) or (_among(ours, theirs) and _among(theirs, ours)):
        return spec, evaluation
    _log.info("evaluation.env pays other rewards for the same play, so the memory reads none")
    blind = replace(spec, reward_input="none", shaping_wrappers=())
    return blind, replace(evaluation, reward_input="none")


def _play(config: EnvConfig, spec: EnvSpec, seed: int) -> Generator[Step, None, None]:
    """A little random play of one new copy. It ends at an error, which an actor will meet too."""
    with (
        contextlib.suppress(RunError),
        contextlib.closing(open_envs(config, spec, 1, scoring=True, singly=True)) as envs,
    ):
        yield from random_steps(envs, spec, seed)


def _among(rewards: list[float], familiar: list[float]) -> bool:
    """Whether the rewards are of the familiar kind, as those of a bandit with other odds are."""
    values, counts = np.unique(rewards, return_counts=True)
    outside = (values < min(familiar)) | (values > max(familiar))
    fixed = values[counts >= _REPEATS]
    return bool(np.isin(fixed, familiar).all() and counts @ outside <= _OUTSIDE * len(rewards))


def _may_have_origin(config: Config, spec: EnvSpec) -> bool:
    """Whether a new run may leave a constant out of its rewards: no scale or code needs them."""
    agent = config.agent
    scaled = agent.reward_clip or agent.value_rescaling or agent.network.output_scale
    own = not config.algorithm.built_in
    return not (scaled or own or spec.team or config.env.limits_copies or plays_atari(config.env))


def _origin_of(steps: Iterable[Step], gamma: float) -> RewardOrigin | None:
    """The origin for these steps of one environment, if their rewards lie in a band far from 0."""
    rewards, horizons, episode, firsts, lasts = [], set(), [], [], []
    for step in steps:
        if not step.first[0]:
            rewards.append(step.reward[0, 0])
        if step.last[0]:
            horizons.add(len(episode) if step.terminated[0] else None)
            firsts, lasts, episode = [*firsts, episode[0]], [*lasts, episode[-1]], []
        else:
            episode.append(step.observation)
        # Where episodes end at different lengths, a constant is what pays for their length.
        is_near = len(rewards) == _FIRST_LOOK and not _level(rewards[1:], _BLIND_HORIZON)
        if is_near or len(horizons) > 1:
            return None
    horizon = next(iter(horizons), None)
    if not horizon or len(lasts) < _FEW:
        far = _NO_HORIZON
    else:
        far = _SEEN_HORIZON if len(lasts) < _MANY or _differ(firsts, lasts) else _BLIND_HORIZON
    level = _level(rewards, far) if len(rewards) >= _FIRST_LOOK else 0
    return RewardOrigin(level, horizon) if level and (horizon or gamma < 1) else None


def _differ(firsts: list[Arrays], lasts: list[Arrays]) -> bool:
    """Whether some number of the observation tells all first steps from all last ones."""
    for name in firsts[0]:
        early, late = (np.stack([row[name] for row in rows]) for rows in (firsts, lasts))
        if ((early.max(0) < late.min(0)) | (early.min(0) > late.max(0))).any():
            return True
    return False


def _level(rewards: list[float], far: float) -> float:
    """The band's edge that is nearer to 0, so that costs stay costs. 0 without such a band."""
    low, high = np.quantile(rewards, [_TRIMMED, 1 - _TRIMMED], method="nearest").tolist()
    edge = min(low, high, key=abs)
    return edge if abs(edge) >= far * (high - low) > 0 else 0


def _refuse_false_words(config: Config) -> None:
    """Raises ConfigError if any part's switch is set to a text such as `no`, which is true."""
    parts = [(key, part) for key, part in config.import_paths if key != "algorithm"]  # validated
    for env in (config.env, config.evaluation_env):
        refuse_in_env(env, env.kwargs)
        parts += [("env.wrappers", part) for part in env.wrappers]
    for key, part in parts:
        _refuse_switches(key, part.kwargs, functools.partial(find, part.id, key))


def refuse_in_env(env: EnvConfig, kwargs: Mapping[str, Any]) -> None:
    """Raises ConfigError if these arguments set one of an environment's switches to such a text."""

    def maker() -> Any:
        if env.library == "gymnasium":
            return creator_of(find_registration(env.id))
        return find(env.id, "env.id") if is_import_path(env.id) else None

    _refuse_switches("env", kwargs, maker)


def _refuse_switches(key: str, kwargs: Mapping[str, Any], find_maker: Callable[[], Any]) -> None:
    for name, value in kwargs.items():
        says_false = isinstance(value, str) and value.lower() in _FALSE_WORDS
        if says_false and _is_switch(find_maker, name):
            raise ConfigError(
                f"{key}: its argument {name} is a switch, and the text {value!r} would turn it "
                "on. Write false, without quotes."
            )


def _is_switch(find_maker: Callable[[], Any], name: str) -> bool:
    """Whether the argument is a `bool`, in the maker or in a parent class that it is passed to."""
    with contextlib.suppress(ConfigError, ImportError, TypeError, ValueError):  # shown elsewhere
        maker = find_maker()
        for one in getattr(maker, "__mro__", [maker]):
            if (found := inspect.signature(one).parameters.get(name)) is not None:
                if found.annotation is found.empty:
                    return isinstance(found.default, bool)
                return found.annotation in (bool, "bool", bool | None, "bool | None")
    return False
