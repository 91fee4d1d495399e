"""An evaluation's epsilon, which means the same for any algorithm: a random legal action."""

from collections.abc import Sequence

import numpy as np

from ..core import seeds
from ..core.action_space import ActionSpace
from ..core.trees import Tree, map_tree


class RandomActions:
    """Replaces some actions by random ones. An episode's draws follow from its seed alone."""

    def __init__(self, space: ActionSpace) -> None:
        self._space = space
        self._generators: dict[int, np.random.Generator] = {}

    def apply(
        self,
        actions: Tree,
        mask: np.ndarray | None,
        epsilons: np.ndarray,
        episodes: np.ndarray,
        first: np.ndarray,
        episode_seeds: Sequence[int | None],
    ) -> Tree:
        """Takes and gives `[batch, player, ...]` actions. The last four are `[batch]`."""
        actions, space = map_tree(np.copy, actions), self._space
        players = space.leaves[0].of(actions).shape[1]
        for row in np.flatnonzero(epsilons).tolist():
            episode, seed = int(episodes[row]), episode_seeds[row]
            if first[row]:
                own = np.random.default_rng() if seed is None else seeds.generator(seed, "moves")
                self._generators[episode] = own
            rng = self._generators[episode]
            for player in range(players):
                if rng.random() < epsilons[row]:
                    drawn = space.random(None if mask is None else mask[row, player], (), rng)
                    for leaf in space.leaves:
                        leaf.of(actions)[row, player] = leaf.of(drawn)
        return actions
