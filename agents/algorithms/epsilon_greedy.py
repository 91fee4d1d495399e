"""Epsilon-greedy exploration, on Ape-X's schedule."""

import numpy as np

from ...configs.roles import ActorsConfig
from ...core.action_space import ActionSpace
from ...core.experience import REWARD, Arrays
from ..actions import at_action, greedy, select_action
from ..exploration import Acted, ExplorationContext
from .choices import Choices

_EXPLORING_BRANCHES = 0.5


def epsilon_schedule(config: ActorsConfig) -> np.ndarray:
    """ε^(1 + spread·i/(N−1)) for each of the run's N environments (Horgan et al. 2018)."""
    total = config.count * config.envs
    return config.epsilon ** (1 + config.epsilon_spread * np.arange(total) / max(1, total - 1))


class EzGreedy:
    """εz-greedy exploration (Dabney et al. 2021), as the keys of `actors` set it.

    An exploring action lasts k ≤ `actors.hold` steps, with probability ∝ 1/k². It ends early with
    its episode, or when it is no longer legal. Otherwise the output `scores` is followed greedily.
    Any space but `Discrete` needs the `choices` that those scores are for.
    """

    def __init__(
        self, config: ActorsConfig, scores: str = "q", choices: Choices | None = None
    ) -> None:
        self._choices = choices
        self._scores, self._epsilons = scores, epsilon_schedule(config)
        self._redraws, self._decay_updates = config.redraw_epsilon, config.epsilon_decay_updates
        self._patience, self._impatient = config.patience, config.epsilon / 2
        weights = np.arange(1.0, config.hold + 1) ** -2
        self._hold_thresholds = weights.cumsum()[:-1] / weights.sum()

    def __call__(self, outputs: Arrays, context: ExplorationContext) -> Acted:
        scores, mask, rng = outputs[self._scores], context.mask, context.rng
        choices = self._choices or Choices(ActionSpace.discrete(scores.shape[-1]))
        scores, legal = choices.split(scores, mask)
        epsilons = self._current_epsilons(context)
        starts = rng.random(scores.shape[:2]) < epsilons
        if not len(self._hold_thresholds):
            return Acted(choices.action(_random_or_greedy(starts, epsilons, scores, legal, rng)))

        steps_left, previous = context.carry("steps_left", dtype=np.int64), context.previous_action
        holds, previous = steps_left > 0, choices.indices(previous).clip(0)
        if legal is not None:
            previous = previous.clip(max=legal.shape[-1] - 1)  # a set may have shrunk
            holds &= at_action(legal, previous).reshape(*holds.shape, -1).all(-1)
        starts &= ~holds
        further_steps = self._hold_thresholds.searchsorted(rng.random(holds.shape))
        steps_left[:] = np.where(starts, further_steps, (steps_left - 1) * holds)
        fresh = _random_or_greedy(starts, epsilons, scores, legal, rng)
        return Acted(choices.action(select_action(holds, previous, fresh)))

    def _current_epsilons(self, context: ExplorationContext) -> np.ndarray:
        if self._redraws:
            epsilons, first = context.carry("epsilon", dtype=np.float64), context.first
            if first.any():
                epsilons[first] = context.rng.choice(self._epsilons, epsilons[first].shape)
        else:
            epsilons = self._epsilons[context.envs][:, None]
        if self._patience:
            waited = context.carry("waited", dtype=np.int64)
            waited[:] = (waited + 1) * (context.rows[REWARD] == 0)
            epsilons = np.maximum(epsilons, self._impatient * (waited > self._patience))
        floor = context.floor(self._decay_updates)
        return np.maximum(epsilons, floor) if floor else epsilons


def _random_or_greedy(
    explores: np.ndarray,
    epsilons: np.ndarray,
    scores: np.ndarray,
    mask: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """With branches, a step that explores keeps the greedy choice in some of them."""
    if explores.any():
        if scores.ndim > explores.ndim + 1:
            share = np.maximum(epsilons, _EXPLORING_BRANCHES)[..., None]
            explores = explores[..., None] & (rng.random(scores.shape[:-1]) < share)
        scores = np.where(explores[..., None], rng.random(scores.shape), scores)
    return greedy(scores, mask)
