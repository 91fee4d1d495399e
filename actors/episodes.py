"""Plays whole episodes for their returns."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ..core import seeds
from ..envs.batched import BatchedEnvs
from .players import BatchPolicy, Players

Result = TypeVar("Result")
Work = Generator[int, None, Result]  # yields the steps of each move, so its owner can stop it


@dataclass(frozen=True)
class Episodes:
    returns: np.ndarray
    lengths: np.ndarray
    cut: np.ndarray  # stopped by us, because the episode did not end

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())


def play_episodes(
    envs: BatchedEnvs, policy: BatchPolicy, count: int, seed: int, epsilon: float, max_steps: int
) -> Work[Episodes]:
    """Plays in rounds of one episode per environment, so that short episodes are not favoured.

    Episode i is seeded with `seed + i`. `max_steps` applies where there is no time limit.
    """
    limit = envs.time_limit or max_steps
    result = Episodes(np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool))
    rng = seeds.generator(seed, "evaluation moves")
    for first in range(0, count, envs.count):
        players = Players(policy, np.full(envs.count, epsilon), rng)
        going = first + np.arange(envs.count) < count
        step = envs.reset(seed + first)
        while True:
            step = step.select(going[step.envs])
            episodes = first + step.envs
            result.returns[episodes] += step.reward.mean(1)
            result.lengths[episodes] += ~step.first
            result.cut[episodes] = cut = (result.lengths[episodes] >= limit) & ~step.last
            if (over := step.last | cut).any():
                going[step.envs[over]] = False
                step = step.select(~over)
            if not going.any():
                break
            idle = np.zeros((0, policy.blueprint.spec.players), np.int64)
            actions = players.move(step).actions if len(step.envs) else idle
            yield len(actions)
            step = envs.step(step.envs, actions)
    return result


def finish(work: Work[Result]) -> Result:
    while True:
        try:
            next(work)
        except StopIteration as done:
            return done.value
