"""What exploration gets and gives, and epsilon-greedy exploration on Ape-X's schedule."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..configs.schema import ActorsConfig
from ..core.action_space import ActionSpace
from ..core.errors import BadValueError
from ..core.experience import PREVIOUS_ACTION, Arrays
from ..core.spec import MASK
from ..core.trees import Tree, unflatten
from .actions import at_action, greedy, select_action
from .choices import Choices

_EXPLORING_BRANCHES = 0.5


class Acted(NamedTuple):
    """The result of exploring."""

    action: Tree
    """`[batch, player, ...]` legal actions: indices from 0, or continuous values from −1 to 1."""
    extras: Tree = None
    """`[batch, player, ...]` arrays to store with them, such as `{"log_prob": …}`."""


@dataclass
class ExplorationContext:
    """One step of some environments, beside the network's outputs for it.

    Draw only from `rng`, and remember only through `carry`. Both travel with each request to an
    inference server, so local and remote inference act alike.
    """

    rows: Arrays
    """The network's `[batch, player, ...]` inputs."""
    first: np.ndarray
    """`[batch]`: True at an episode's first step."""
    envs: np.ndarray
    """`[batch]`: each environment's index among all `total_envs` of the run."""
    total_envs: int
    updates: int
    """Of the weights that gave the outputs."""
    rng: np.random.Generator
    carried: Arrays = field(default_factory=dict)
    warm_start: bool = False
    """Whether the run began with trained weights, from `start.weights`."""

    @property
    def mask(self) -> np.ndarray | None:
        """`[batch, player, action]` legal actions, or None if the environment has no mask."""
        return self.rows.get(MASK)

    @property
    def previous_action(self) -> Tree:
        """As `Acted.action`. At an episode's first step, indices are −1 and values 0."""
        return unflatten(PREVIOUS_ACTION, self.rows)

    @property
    def position(self) -> np.ndarray:
        """`[batch]`: `envs` from 0 to 1, for a range of exploration levels over the run."""
        return self.envs / max(1, self.total_envs - 1)

    def floor(self, updates: int) -> float:
        """A floor under exploration that falls from 1 to 0 over the run's first `updates`.

        It is 0 after a warm start, whose weights need no random play to begin with.
        """
        return 0 if self.warm_start or self.updates >= updates else 1 - self.updates / updates

    def carry(self, name: str, shape: tuple[int, ...] = (), dtype: Any = np.float32) -> np.ndarray:
        """A `[batch, player, *shape]` array to change in place, which lasts from step to step.

        It is zeros at each episode's start.
        """
        shape = (*next(iter(self.rows.values())).shape[:2], *shape)
        if name not in self.carried:
            self.carried[name] = np.zeros(shape, dtype)
        array = self.carried[name]
        if array.shape != shape or array.dtype != dtype:
            raise BadValueError(f"context.carry: {name} was {array.dtype}{array.shape} before")
        return array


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
