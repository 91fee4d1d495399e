"""What an algorithm's `explore` gets and gives."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import BadValueError
from ..core.experience import PREVIOUS_ACTION, Arrays
from ..core.leaves import MASK
from ..core.trees import Tree, unflatten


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
