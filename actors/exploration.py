"""Epsilon-greedy choices on the Ape-X ladder."""

import numpy as np

from ..agents import td
from ..configs.schema import ActorsConfig
from ..envs.batched import Step


def epsilon_schedule(config: ActorsConfig, slot: int | None = None) -> np.ndarray:
    """ε^(1 + spread·i/(N−1)) for the run's N environments (Horgan et al. 2018), or one actor's.

    The rungs are dealt out in turn, so a slow or missing actor leaves no end of the ladder bare.
    """
    total = config.count * config.envs
    rungs = np.arange(total) if slot is None else np.arange(slot, total, config.count)
    return config.epsilon ** (1 + config.epsilon_spread * rungs / max(1, total - 1))


def epsilon_greedy(
    q: np.ndarray, mask: np.ndarray | None, epsilons: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """`[batch, player]` legal actions for `[batch, player, action]` values. Rates are `[batch]`, or
    `[batch, player]`."""
    return _choose(q, mask, rng.random(q.shape[:2]) < epsilons.reshape(len(q), -1), rng)


def epsilon_floor(config: ActorsConfig, updates: int) -> float:
    """By updates, which a restarted actor learns with its weights."""
    span = config.epsilon_decay_updates
    return 1 - updates / span if updates < span else 0.0


class EzGreedy:
    """εz-greedy (Dabney et al. 2021): an exploring action lasts k steps, with probability ∝ 1/k².

    It ends early with its episode, or when it is no longer legal.
    """

    def __init__(self, longest: int, shape: tuple[int, ...], rng: np.random.Generator) -> None:
        weights = np.arange(1.0, longest + 1) ** -2
        self._thresholds = weights.cumsum()[:-1] / weights.sum()
        self._left, self._rng = np.zeros(shape, np.int64), rng

    def choose(
        self,
        step: Step,
        q: np.ndarray,
        mask: np.ndarray | None,
        epsilons: np.ndarray,
        previous: np.ndarray,
    ) -> np.ndarray:
        left = self._left[step.envs]
        holds = (left > 0) & ~step.first[:, None]
        if mask is not None:
            holds &= td.q_of(mask, previous)
        starts = (self._rng.random(left.shape) < epsilons) & ~holds
        further = self._thresholds.searchsorted(self._rng.random(left.shape))
        self._left[step.envs] = np.where(starts, further, (left - 1) * holds)
        return np.where(holds, previous, _choose(q, mask, starts, self._rng))


def _choose(
    q: np.ndarray, mask: np.ndarray | None, explores: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    if explores.any():
        q = np.where(explores[..., None], rng.random(q.shape), q)
    return td.greedy(q, mask)
