"""Finds out by random play whether a task's rewards lie in a narrow band far from 0."""

import contextlib
from collections.abc import Iterable

import numpy as np

from ..configs.schema import Config
from ..core.errors import RunError
from ..core.experience import Arrays
from ..core.reward_origin import RewardOrigin
from ..core.spec import EnvSpec
from .atari import plays_atari
from .batched import Step
from .opening import open_envs
from .random_steps import random_steps

# How far from 0 the band must be, in its own widths. An end that the agent cannot foresee turns any
# constant into noise. Where it can, values would lose their meaning to an origin. And without a
# fixed horizon, the constant may pay for reaching a goal that random play has not found.
_BLIND_HORIZON, _SEEN_HORIZON, _NO_HORIZON = 0.5, 30, 10_000
_FEW, _MANY = 3, 10  # episodes that show a horizon, and that nothing announces it
_FIRST_LOOK = 12  # steps, after which most tasks need no more play
_TRIMMED = 0.05  # at each end, as outliers


def find_reward_origin(config: Config, spec: EnvSpec, seed: int) -> RewardOrigin | None:
    """The origin of a new run, unless the user's own scale or code needs rewards as they are."""
    agent = config.agent
    scaled = agent.reward_clip or agent.value_rescaling or agent.network.output_scale
    own = not config.algorithm.built_in
    if scaled or own or spec.team or config.env.limits_copies or plays_atari(config.env):
        return None
    with (
        contextlib.suppress(RunError),  # an actor will meet it too, under `env.on_error`
        contextlib.closing(open_envs(config.env, spec, 1, singly=True)) as envs,
    ):
        return origin_of(random_steps(envs, spec, seed), agent.gamma)
    return None


def origin_of(steps: Iterable[Step], gamma: float) -> RewardOrigin | None:
    """The origin that these steps of one environment call for, if any."""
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
