"""Epsilon-greedy choices on the Ape-X ladder."""

import numpy as np

from ..agents import td
from ..configs.schema import ActorsConfig


def ladder(config: ActorsConfig, slot: int) -> np.ndarray:
    """ε^(1 + spread·i/(N−1)) for one actor's environments, of the run's N (Horgan et al. 2018).

    The rungs are dealt out in turn, so a slow or missing actor leaves no end of the ladder bare.
    """
    rungs = slot + config.count * np.arange(config.envs)
    return config.epsilon ** (
        1 + config.epsilon_spread * rungs / max(1, config.count * config.envs - 1)
    )


def epsilon_greedy(
    q: np.ndarray, mask: np.ndarray | None, epsilons: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """`[batch, player]` legal actions for `[batch, player, action]` values and `[batch]` rates."""
    explores = rng.random(q.shape[:2]) < epsilons[:, None]
    if explores.any():
        q = np.where(explores[..., None], rng.random(q.shape), q)
    return td.greedy(q, mask)
