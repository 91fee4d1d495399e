"""What actors and the learner both compute for any algorithm: n-step returns and priorities."""

import math
from typing import NamedTuple

import numpy as np

from .actions import Array

_FIRST_HORIZON = 30  # steps


class NStep(NamedTuple):
    returns: np.ndarray  # [time, batch, player]
    discounts: np.ndarray  # [time, batch, 1]: 0 after termination, else γᵏ for the k steps taken
    bootstrap: np.ndarray  # [time, batch, 1]: the row whose value completes the target
    valid: np.ndarray  # [time, batch, 1]: False for padding


def n_step_returns(
    rewards: np.ndarray, steps: np.ndarray, terminated: np.ndarray, gamma: float, n: int
) -> NStep:
    """Up to n discounted rewards from each time, cut where the real steps end.

    rewards: `[time + n − 1, batch, player]`, where `rewards[t]` follows the action of row t.
    steps: `[batch]`, how many of those are real.
    terminated: `[batch]`, whether the last real step terminated the episode.
    """
    length = len(rewards) - n + 1
    times = np.arange(len(rewards))[:, None, None]
    left = steps[:, None] - times
    rewards = np.where(left > 0, rewards, 0).astype(np.float64)
    returns = sum(gamma**k * rewards[k : k + length] for k in range(n))
    left = left[:length]
    taken = np.clip(left, 0, n)
    discounts = np.where(terminated[:, None] & (left <= n), 0, gamma**taken)
    return NStep(
        np.asarray(returns, np.float32),
        discounts.astype(np.float32),
        times[:length] + taken,
        left > 0,
    )


def discount_power(gamma: float, warmup: float, updates: int) -> float:
    """The power that turns stored discounts into those of `agent.gamma_warmup` at this update."""
    if not (warmup and 0 < gamma < 1):
        return 1.0
    return max(1.0, math.log1p(-1 / (_FIRST_HORIZON + updates / warmup)) / math.log(gamma))


def valid_players(valid: Array, mask: Array | None) -> Array:
    """`[time, batch, player]` from `[time, batch, 1]`: False too for a player who is out."""
    return valid if mask is None or mask.shape[2] == 1 else valid & mask.any(-1)


def item_priority(errors: np.ndarray, valid: np.ndarray, eta: float) -> np.ndarray:
    """η·max + (1−η)·mean of each item's valid steps' |errors| (Kapturowski et al. 2019).

    Both are `[time, batch, player]`. One step gives just its |error|.
    """
    assert errors.shape == valid.shape
    if errors.size == errors.shape[1]:  # one step, which is valid: spare the reductions
        largest = np.abs(errors[0, :, 0])
        return (eta * largest + (1 - eta) * largest.astype(np.float64)).astype(np.float32)
    errors = np.where(valid, np.abs(errors), 0)
    mean = errors.sum((0, 2)) / valid.sum((0, 2))
    return (eta * errors.max((0, 2)) + (1 - eta) * mean).astype(np.float32)
