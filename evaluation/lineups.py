"""Seats several contestants at the games of one round."""

from collections.abc import Sequence

import numpy as np

from ..core.spec import EnvSpec
from ..core.trees import Tree, at_rows
from ..envs.batched import Step
from .contestants import Contestant
from .rounds import Player, Round

MARGIN, SIDE = "margin", "side"  # of an episode's `estimates`


class Lineup(Player):
    """Each `[game, seat]` is played by the one of the `contestants` that `seating` names.

    An episode's score is the mean return of the first contestant's seats, and its `MARGIN` is by
    how much that beats the best other side. `sides` has each seat's.
    """

    def __init__(
        self,
        round_: Round,
        spec: EnvSpec,
        contestants: Sequence[Contestant],
        seating: np.ndarray,
        sides: Sequence[int],
    ) -> None:
        self._round, self._contestants, self._seating = round_, contestants, seating
        self._sides, self._returns = np.array(sides), np.zeros(seating.shape)
        self._actions = spec.action_space.random(None, seating.shape, None)

    def see(self, step: Step) -> None:
        self._returns[step.envs] += step.reward
        for game in step.envs[~self._round.going[step.envs]].tolist():
            own, returns = self._seating[game] == 0, self._returns[game]
            episode, others = self._round.episodes[game], np.unique(self._sides[~own])
            episode.score = float(returns[own].mean())
            if len(others):
                best = max(returns[self._sides == side].mean() for side in others)
                episode.estimates[MARGIN] = episode.score - best
                episode.estimates[SIDE] = self._sides[own][0]

    def act(self, step: Step) -> Tree:
        seating = self._seating[step.envs]
        for index, contestant in enumerate(self._contestants):
            if (own := seating == index).any():
                contestant.act(step, own, self._actions)
        return at_rows(self._actions, step.envs)


class Slipping(Contestant):
    """Lets `chance` move in place of a contestant: in a game's first `opening` steps, and then
    with probability `epsilon`."""

    def __init__(
        self,
        round_: Round,
        contestant: Contestant,
        chance: Contestant,
        rng: np.random.Generator,
        opening: int = 0,
        epsilon: float = 0.0,
    ) -> None:
        self._round, self._contestant, self._chance, self._rng = round_, contestant, chance, rng
        self._opening, self._epsilon = opening, epsilon

    def act(self, step: Step, own: np.ndarray, actions: Tree) -> None:
        self._contestant.act(step, own, actions)
        slips = (self._round.times[step.envs] < self._opening)[:, None]
        slips = slips | (self._rng.random(own.shape) < self._epsilon)
        self._chance.act(step, own & slips, actions)


def rotation(turns: np.ndarray, sides: Sequence[int], opponents: int = 1) -> np.ndarray:
    """`[game, seat]` seating for games with these numbers: contestant 0 takes each side in turn,
    and after each round of those, the next of the `opponents` takes all the others."""
    opponent, side = np.divmod(turns, max(sides) + 1)
    return np.where(np.array(sides) == side[:, None], 0, 1 + opponent[:, None] % opponents)
