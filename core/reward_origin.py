"""A constant part of every reward, which learning leaves out since it would drown the rest."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RewardOrigin:
    """Each step pays `level`, and episodes terminate after `horizon` steps, or never.

    Leaving it out lowers the return of every episode by the same `value`, whatever its length. So
    the best policy stays the best even if episodes turn out to end elsewhere (Ng et al. 1999).
    """

    level: float
    horizon: int | None = None

    def value(self, gamma: float) -> float:
        """What it adds to the discounted return from an episode's start."""
        return float(self._worth(self.horizon or np.inf, gamma))

    def centre(
        self, reward: np.ndarray, age: np.ndarray, terminated: np.ndarray, gamma: float
    ) -> np.ndarray:
        """`[batch, player]` rewards without it. `age` counts the episode's steps, these too."""
        left = (self.horizon or np.inf) - age
        forgone = self._worth(np.where(terminated & (left > 0), left, 0), gamma)
        return reward - (self.level * (left >= 0) + gamma * forgone)[:, None]

    def _worth(self, steps: np.ndarray | float, gamma: float) -> np.ndarray:
        """The discounted sum of so many steps' levels."""
        steps = np.asarray(steps, np.float64)
        return self.level * (steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma))
