"""Seats several contestants at the games of one round, as opponents or as partners."""

from collections.abc import Sequence

import numpy as np

from ..core import seeds
from ..core.spec import EnvSpec
from ..core.trees import Tree, at_rows
from ..envs.batched import Step
from ..envs.multiagent.tables import Tables
from ..envs.multiagent.teams import TeamEnvs
from .contestants import Contestant, Entry, RandomContestant
from .rounds import Player, Round, Stepwise
from .scoring import Dealer, Evaluation

Limits = tuple[int, int | None]  # as in `episode_limit`
# Of an episode's `estimates`: the first contestant's side, by how much its return beats the best
# other side's, the mean return of the other sides, and the index of their contestant, less 1.
SIDE, MARGIN, OTHERS, OPPONENT = "side", "margin", "others", "opponent"
WON, DRAWN, LOST = "won", "drawn", "lost"  # of its `outcomes`


class Lineup(Player):
    """Each `[game, seat]` is played by the one of the `contestants` that `seating` names.

    `sides` has each seat's. Where the first contestant has opponents, an episode's score is the
    mean return of its seats, and else that of all seats.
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
        self._sides, self._actions = (
            np.array(sides),
            spec.action_space.random(None, seating.shape, None),
        )
        self.returns = np.zeros(seating.shape)  # [game, seat], so far
        for contestant in contestants:
            contestant.join(round_)

    def see(self, step: Step) -> None:
        self.returns[step.envs] += step.reward
        for contestant in self._contestants:
            contestant.see(step)
        for game in step.envs[~self._round.going[step.envs]].tolist():
            if self._sides.any() and self._seating[game].any():
                self._settle(game)

    def act(self, step: Step) -> Tree:
        seating = self._seating[step.envs]
        for index, contestant in enumerate(self._contestants):
            if (own := seating == index).any():
                contestant.act(step, own, self._actions)
        return at_rows(self._actions, step.envs)

    def _settle(self, game: int) -> None:
        episode, side = self._round.episodes[game], int(self._sides[self._seating[game].argmin()])
        others = (np.bincount(self._sides, self.returns[game]) / np.bincount(self._sides)).tolist()
        episode.score = others.pop(side)
        margin = episode.score - max(others)
        episode.estimates = {SIDE: side, MARGIN: margin, OTHERS: sum(others) / len(others)}
        episode.estimates[OPPONENT] = int(self._seating[game].max()) - 1
        episode.outcomes = {WON: margin > 0, DRAWN: margin == 0, LOST: margin < 0}


class Slipping(Contestant):
    """Lets `chance` move in place of a contestant: in a game's first `opening` steps, and then
    with probability `epsilon`."""

    def __init__(
        self,
        contestant: Contestant,
        chance: Contestant,
        rng: np.random.Generator,
        opening: int = 0,
        epsilon: float = 0.0,
    ) -> None:
        self._contestant, self._chance, self._rng = contestant, chance, rng
        self._opening, self._epsilon = opening, epsilon

    def join(self, round_: Round) -> None:
        self._times = round_.times
        self._contestant.join(round_)

    def see(self, step: Step) -> None:
        self._contestant.see(step)

    def act(self, step: Step, own: np.ndarray, actions: Tree) -> None:
        self._contestant.act(step, own, actions)
        slips = (self._times[step.envs] < self._opening)[:, None]
        slips = slips | (self._rng.random(own.shape) < self._epsilon)
        self._chance.act(step, own & slips, actions)


def rotation(turns: np.ndarray, sides: Sequence[int], others: int = 1) -> np.ndarray:
    """`[game, seat]` seating for games with these numbers: contestant 0 takes each side in turn,
    and after each round of those, the next of the `others` takes all the rest.

    In a game of one team it takes each seat in turn, but always the first of two.
    """
    if not others:
        return np.zeros((len(turns), len(sides)), int)
    places = np.array(sides) if any(sides) else np.arange(len(sides))
    other, place = np.divmod(turns, places.max() + 1 if any(sides) or len(sides) > 2 else 1)
    return np.where(places == place[:, None], 0, 1 + other[:, None] % others)


def line_up(
    round_: Round,
    spec: EnvSpec,
    sides: Sequence[int],
    entries: Sequence[Entry],
    first_seed: int = 0,
    opening: int = 0,
    epsilon: float = 0.0,
) -> Lineup:
    """Seats the players by `rotation`, which starts with the game that has the `first_seed`.

    All move at random in the `opening`, and the first one also with probability `epsilon`.
    """
    rng = seeds.generator(round_.seeds[0] or 0, "moves")
    players, chance = [entry(rng) for entry in entries], RandomContestant(spec, rng)
    for index, slips in enumerate([epsilon] + [0.0] * len(players[1:])):
        if opening or slips:
            players[index] = Slipping(players[index], chance, rng, opening, slips)
    seating = rotation(np.array(round_.seeds) - first_seed, sides, len(players) - 1)
    return Lineup(round_, spec, players, seating, sides)


def play_match(
    envs: Tables | TeamEnvs,
    sides: Sequence[int],
    entries: Sequence[Entry],
    games: range,
    limits: Limits,
    opening: int = 0,
    epsilon: float = 0.0,
    wanted: Sequence[str] = (),
) -> Stepwise[Evaluation]:
    """Scores the first player with the others in turn, in a game for each of these seeds.

    With no other player, it plays every seat.
    """

    def seat(round_: Round) -> Lineup:
        return line_up(round_, envs.spec, sides, entries, games.start, opening, epsilon)

    dealer = Dealer(envs, seat, *limits, repeatable=False, seeded=not isinstance(envs, Tables))
    return dealer.score(len(games), games.start, wanted)
