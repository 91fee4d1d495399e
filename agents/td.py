"""The temporal-difference equations. Actors call them on NumPy arrays, the learner on tensors."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..configs.schema import AgentConfig

Array = Any  # a NumPy array or a torch tensor; naming the second would import torch

RESCALING_EPS = 1e-3


def rescale(x: Array) -> Array:
    """h(x) = sign(x)(√(|x|+1) − 1) + εx (Pohlen et al. 2018), in a form that does not cancel."""
    return x / ((abs(x) + 1) ** 0.5 + 1) + RESCALING_EPS * x


def unrescale(y: Array) -> Array:
    """h⁻¹(y). With u = √(|x|+1) − 1, h is the quadratic εu² + (1+2ε)u."""
    linear = 1 + 2 * RESCALING_EPS
    root = 2 * y / (linear + (linear**2 + 4 * RESCALING_EPS * abs(y)) ** 0.5)
    return root * (abs(root) + 2)


def pick(values: Array, index: Array, axis: int) -> Array:
    """`values` at `index` along an axis. Both have the same number of axes."""
    if isinstance(values, np.ndarray):
        return np.take_along_axis(values, index, axis)
    return values.take_along_dim(index, axis)


def q_of(q: Array, actions: Array) -> Array:
    """`[..., action]` values at `[...]` actions."""
    return pick(q, actions[..., None], -1)[..., 0]


def greedy(q: Array, mask: Array | None) -> Array:
    """The best legal action, or action 0 where none is legal."""
    if mask is not None:
        q = np.where(mask, q, -np.inf) if isinstance(q, np.ndarray) else q.where(mask, -np.inf)
    return q.argmax(-1)


def double_q_value(online_q: Array, target_q: Array, mask: Array | None) -> Array:
    """The target network's value of the online network's choice (van Hasselt et al. 2016).

    A state with no legal action is worth 0.
    """
    value = q_of(target_q, greedy(online_q, mask))
    return value if mask is None else value * mask.any(-1)


def soft_value(q: Array, mask: Array | None, temperature: float) -> Array:
    """τ·log Σ exp(Q/τ) over legal actions. A state with none is worth 0."""
    best = q_of(q, greedy(q, mask))
    weights = math.e ** ((q - best[..., None]) / temperature).clip(-50, 0)
    total = (weights if mask is None else weights * mask).sum(-1).clip(1, None)
    value = best + temperature * (np.log(total) if isinstance(total, np.ndarray) else total.log())
    return value if mask is None else value * mask.any(-1)


def add_munchausen(
    target: Array, q: Array, actions: Array, mask: Array | None, config: AgentConfig, vdn: bool
) -> Array:
    """Adds α·τ·log π(action), at least −α, with π the softmax of Q/τ (Vieillard et al. 2020)."""
    if not config.munchausen:
        return target
    gap = (q_of(q, actions) - soft_value(q, mask, config.munchausen_temperature)).clip(-1, 0)
    gap = gap if mask is None else gap * mask.any(-1)
    return target + config.munchausen * (gap.sum(-1)[..., None] if vdn else gap)


def td_target(returns: Array, discounts: Array, value: Array, rescaling: bool) -> Array:
    """R + γᵏ·V, or h(R + γᵏ·h⁻¹(V)) if the network learns rescaled values."""
    assert returns.shape == value.shape and discounts.shape == (*value.shape[:-1], 1)
    if rescaling:
        return rescale(returns + discounts * unrescale(value))
    return returns + discounts * value


def value_and_target(
    q: Array,
    mask: Array | None,
    returns: Array,
    discounts: Array,
    value: Array,
    rescaling: bool,
    vdn: bool,
) -> tuple[Array, Array]:
    """The two sides of the TD error, for each player or for the team as one.

    With `vdn`, a team's Q-value is the sum of its players' (Sunehag et al. 2017), and each of them
    holds the team's returns. `mask` is from where `q` was taken.
    """
    if vdn:
        assert mask is not None
        q, value = (q * mask.any(-1)).sum(-1)[..., None], value.sum(-1)[..., None]
        returns = returns[..., :1]
    return q, td_target(returns, discounts, value, rescaling)


def trained_steps(real: np.ndarray, mask: np.ndarray | None, vdn: bool) -> np.ndarray:
    """Which TD errors count: none of padding, and none of a player who is out of the game."""
    return real if mask is None or vdn else real & mask.any(-1)


class NStep(NamedTuple):
    returns: np.ndarray  # [time, batch, player]
    discounts: np.ndarray  # [time, batch, 1]: 0 after termination, else γᵏ for the k steps taken
    bootstrap: np.ndarray  # [time, batch, 1]: the row whose value completes the target
    real: np.ndarray  # [time, batch, 1]: False for padding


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


def item_priority(errors: np.ndarray, real: np.ndarray, eta: float) -> np.ndarray:
    """η·max + (1−η)·mean of each item's real steps' |errors| (Kapturowski et al. 2019).

    Both are `[time, batch, player]`. One step gives just its |error|.
    """
    assert errors.shape == real.shape
    errors = np.where(real, np.abs(errors), 0)
    mean = errors.sum((0, 2)) / real.sum((0, 2))
    return (eta * errors.max((0, 2)) + (1 - eta) * mean).astype(np.float32)
