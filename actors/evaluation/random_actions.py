"""An evaluation's epsilon, which means the same for any algorithm: a random legal action."""

from collections.abc import Sequence

import numpy as np

from ...core import seeds


class RandomActions:
    """Replaces some actions by random ones. An episode's draws follow from its seed alone."""

    def __init__(self, actions: int) -> None:
        self._all_legal = np.ones(actions, bool)
        self._generators: dict[int, np.random.Generator] = {}

    def apply(
        self,
        actions: np.ndarray,
        mask: np.ndarray | None,
        epsilons: np.ndarray,
        episodes: np.ndarray,
        first: np.ndarray,
        episode_seeds: Sequence[int | None],
    ) -> np.ndarray:
        """Takes and gives `[batch, player]` indices. The last four have one value for each row."""
        actions = actions.copy()
        for row in np.flatnonzero(epsilons).tolist():
            episode, seed = int(episodes[row]), episode_seeds[row]
            if first[row]:
                own = np.random.default_rng() if seed is None else seeds.generator(seed, "moves")
                self._generators[episode] = own
            rng = self._generators[episode]
            for player in range(actions.shape[1]):
                if rng.random() < epsilons[row]:
                    legal = np.flatnonzero(self._all_legal if mask is None else mask[row, player])
                    actions[row, player] = rng.choice(legal) if len(legal) else 0
        return actions
