"""Finds out by random play whether a task's rewards lie in a narrow band far from 0."""

import contextlib
from collections.abc import Iterable

import numpy as np

from ..configs.schema import Config
from ..core.errors import RunError
from ..core.reward_origin import RewardOrigin
from ..core.spec import EnvSpec
from .atari import plays_atari
from .batched import Step
from .opening import open_envs
from .random_steps import random_steps

# In widths of the band. Values in the middle of a fixed horizon lose their meaning to an origin,
# so there it is taken only where nothing could be learned without it.
_FAR, _FAR_WITH_HORIZON = 8, 30
_FIRST_LOOK = 12  # steps, after which most tasks need no more play
_TRIMMED = 0.05  # at each end, as outliers


def find_reward_origin(config: Config, spec: EnvSpec, seed: int) -> RewardOrigin | None:
    """The origin of a new run, unless its config asks for rewards on a scale of the user's own."""
    agent = config.agent
    scaled = agent.reward_clip or agent.value_rescaling or agent.network.output_scale
    if scaled or spec.team or config.env.limits_copies or plays_atari(config.env):
        return None
    with (
        contextlib.suppress(RunError),  # an actor will meet it too, under `env.on_error`
        contextlib.closing(open_envs(config.env, spec, 1, singly=True)) as envs,
    ):
        return origin_of(random_steps(envs, spec, seed), agent.gamma)
    return None


def origin_of(steps: Iterable[Step], gamma: float) -> RewardOrigin | None:
    """Where episodes terminate at different lengths, a constant is what pays for their length."""
    rewards, horizons, age = [], set(), 0
    for step in steps:
        if step.first[0]:
            age = 0
            continue
        age += 1
        rewards.append(step.reward[0, 0])
        if step.last[0]:
            horizons.add(age if step.terminated[0] else None)
        if len(horizons) > 1 or (len(rewards) == _FIRST_LOOK and not _level(rewards[1:], _FAR)):
            return None
    horizon = next(iter(horizons), None)
    far = _FAR if horizon in (None, 1) else _FAR_WITH_HORIZON
    level = _level(rewards, far) if len(rewards) >= _FIRST_LOOK else 0
    return RewardOrigin(level, horizon) if level and (horizon or gamma < 1) else None


def _level(rewards: list[float], far: float) -> float:
    """The band's edge that is nearer to 0, so that costs stay costs. 0 without such a band."""
    low, high = np.quantile(rewards, [_TRIMMED, 1 - _TRIMMED], method="nearest").tolist()
    edge = min(low, high, key=abs)
    return edge if abs(edge) >= far * (high - low) > 0 else 0
