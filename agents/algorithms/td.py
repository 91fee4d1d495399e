"""The equations of temporal-difference learning. An `Array` is NumPy's in actors, or a tensor."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..actions import Array, at_action, greedy
from ..networks.cores import linear_scan

RESCALING_EPS = 1e-3


def playing_value(value: Array, mask: Array | None) -> Array:
    """`[...]` values, with 0 where no action is legal: a player who is out earns no more."""
    return value if mask is None else value * mask.any(-1)


def mean_over_players(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """The `[batch]` means of `[batch, player]` values, over those who are in the game."""
    return np.average(values, 1, None if mask is None else mask.any(-1))


def rescale(x: Array) -> Array:
    """h(x) = sign(x)(√(|x|+1) − 1) + εx (Pohlen et al. 2018), in a form that does not cancel."""
    return x / ((abs(x) + 1) ** 0.5 + 1) + RESCALING_EPS * x


def unrescale(y: Array) -> Array:
    """h⁻¹(y). With u = √(|x|+1) − 1, h is the quadratic εu² + (1+2ε)u."""
    linear = 1 + 2 * RESCALING_EPS
    root = 2 * y / (linear + (linear**2 + 4 * RESCALING_EPS * abs(y)) ** 0.5)
    return root * (abs(root) + 2)


def double_q_value(online_q: Array, target_q: Array, mask: Array | None) -> Array:
    """The target network's value of the online network's choice (van Hasselt et al. 2016).

    A state with no legal action is worth 0.
    """
    value = at_action(target_q, greedy(online_q, mask))
    return playing_value(value, mask)


def soft_value(q: Array, mask: Array | None, temperature: float) -> Array:
    """τ·log Σ exp(Q/τ) over legal actions. A state with none is worth 0."""
    best = at_action(q, greedy(q, mask))
    weights = math.e ** ((q - best[..., None]) / temperature).clip(-50, 0)
    total = (weights if mask is None else weights * mask).sum(-1).clip(1, None)
    value = best + temperature * (np.log(total) if isinstance(total, np.ndarray) else total.log())
    return playing_value(value, mask)


def munchausen_term(q: Array, action: Array, mask: Array | None, temperature: float) -> Array:
    """τ·log π(action), at least −1, with π the softmax of Q/τ (Vieillard et al. 2020).

    No gradient flows through it.
    """
    q = q if isinstance(q, np.ndarray) else q.detach()
    term = (at_action(q, action) - soft_value(q, mask, temperature)).clip(-1, 0)
    return playing_value(term, mask)


def advantage(q: Array, action: Array, mask: Array | None, limit: Array | None = None) -> Array:
    """Q(action) − max Q over legal actions, which advantage learning adds to its targets (Bellemare
    et al. 2016). It is at least −`limit`. No gradient flows through it."""
    q = q if isinstance(q, np.ndarray) else q.detach()
    gap = at_action(q, action) - at_action(q, greedy(q, mask))
    if limit is not None:
        gap = gap.clip(-float(limit) if isinstance(gap, np.ndarray) else -limit, None)
    return playing_value(gap, mask)


def td_target(returns: Array, discounts: Array, value: Array, rescaling: bool) -> Array:
    """R + γᵏ·V, or h(R + γᵏ·h⁻¹(V)) if the network learns rescaled values."""
    assert returns.shape == value.shape and discounts.shape == (*value.shape[:-1], 1)
    if rescaling:
        return rescale(returns + discounts * unrescale(value))
    return returns + discounts * value


def error_loss(name: str, value: Tensor, target: Tensor) -> Tensor:
    """For each element, the loss that `agent.loss` names."""
    if name == "huber":
        return functional.huber_loss(value, target, reduction="none")
    return functional.mse_loss(value, target, reduction="none") / 2


def lambda_returns(
    targets: Tensor, next_values: Tensor, discounts: Tensor, valid: Tensor, trace: float, n: int
) -> Tensor:
    """Peng's Q(λ) (Peng and Williams 1996), from `[time, batch, player]` n-step targets.

    The share `trace` of each target's next value gives way to the λ-return of that next step, if
    it is a valid step of the same sequence.
    """
    if (count := len(targets) - n) <= 0:
        return targets
    decays = trace * discounts[:count] * valid[n:]
    gaps = decays * (targets[n:] - next_values[:count])
    # Steps that are n apart form a chain, which is followed from its end.
    padding = gaps.new_zeros(-count % n, *gaps.shape[1:])
    decays, gaps = (
        torch.cat([padding, one.flip(0)]).unflatten(0, (-1, n)) for one in (decays, gaps)
    )
    sums = linear_scan(decays, gaps, torch.zeros_like(gaps[0])).flatten(0, 1).flip(0)
    return torch.cat([targets[:count] + sums[:count], targets[count:]])


def gae(errors: Tensor, discounts: Tensor, valid: Tensor, trace: float) -> Tensor:
    """Generalised advantages (Schulman et al. 2016), from `[time, batch, player]` TD errors.

    The sum over time stops at a step that is not valid.
    """
    return _sums_ahead(trace * discounts * valid, errors * valid)


def vtrace(
    errors: Tensor, discounts: Tensor, ratios: Tensor, trace: float
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al. 2018) with ρ̄ = c̄ = 1, from `[time, batch, player]` TD errors.

    `ratios` are π/μ of the actions, and 0 where a step is not valid. It gives the value targets
    less the values, and the policy's advantages. With a `trace` of 1, the two are the same.
    """
    rho = ratios.clamp(max=1)
    corrections = _sums_ahead(trace * discounts * rho, rho * errors)
    following = torch.cat([corrections[1:], torch.zeros_like(corrections[:1])])
    return corrections, rho * (errors + discounts * following)


def _sums_ahead(decays: Tensor, terms: Tensor) -> Tensor:
    """Every sₜ = bₜ + aₜ·sₜ₊₁, for `[time, ...]` decays a and terms b."""
    return linear_scan(decays.flip(0), terms.flip(0), torch.zeros_like(terms[0])).flip(0)
