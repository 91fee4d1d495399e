"""Scores an agent in a game with sides, where its return against itself says nothing."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..configs.schema import Config
from ..core import seeds
from ..core.errors import ConfigError
from ..core.experience import Arrays
from ..core.figures import MAX_NAMES, NASH_CONV, RATING
from ..envs.multiagent.games import open_game
from ..envs.multiagent.spiel import SpielGame
from ..envs.multiagent.tables import Tables
from ..protocol.messages import GetRivals, Rival, Rivals
from ..protocol.sockets import Client
from .contestants import Entry, RandomContestant, enter, enter_agent
from .exact import NashConv
from .lineups import MARGIN, SIDE, Lineup, Slipping, rotation
from .ratings import fit_elo, points_of
from .rounds import Round, Stepwise
from .scoring import Dealer, Evaluation

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner

Limits = tuple[int, int | None]  # as in `episode_limit`
_OPENING = 2  # random moves in rated games, since two policies without chance would repeat one
_RATED_SEEDS = 2**19  # after an evaluation's first, among which its rated games begin
_ANSWER_SECONDS = 0.1


def self_play(tables: Tables, runner: "PolicyRunner", round_: Round) -> Lineup:
    """The agent in every seat."""
    sides = runner.agent.env.sides
    assert sides
    agent = enter_agent(runner, tables)(seeds.generator(round_.seeds[0] or 0, "moves"))
    seating = np.zeros((len(round_.seeds), tables.spec.players), int)
    return Lineup(round_, tables.spec, [agent], seating, sides.of_seat)


def enter_fixed(key: str, name: str, tables: Tables, config: Config, files: Arrays) -> Entry:
    """As `enter`, but from a run's own copy of a policy file, which may name its classes."""
    if name not in files:
        return enter(key, name, tables)
    from ..agents.policy.policy import load_runner

    trusted, data = [path for _, path in config.agent_import_paths], files[name].tobytes()
    try:
        return enter_agent(load_runner(Path(name), trusted=trusted, data=data), tables)
    except ConfigError as error:
        raise ConfigError(f"{key}: {name}: {error}") from None


def play_match(
    tables: Tables,
    sides: Sequence[int],
    entries: Sequence[Entry],
    games: range,
    limits: Limits,
    opening: int = 0,
    epsilon: float = 0.0,
    wanted: Sequence[str] = (),
) -> Stepwise[Evaluation]:
    """Scores the first player against the others in turn, with a game for each of these seeds.

    It takes each of the `sides` in turn. With no other player, it plays them all.
    """

    def seat(round_: Round) -> Lineup:
        turns = np.array(round_.seeds) - games.start
        rng = seeds.generator(round_.seeds[0] or 0, "moves")
        players, chance = [entry(rng) for entry in entries], RandomContestant(tables, rng)
        for index, slips in enumerate([epsilon] + [0.0] * len(players[1:])):
            if opening or slips:
                players[index] = Slipping(round_, players[index], chance, rng, opening, slips)
        seating = rotation(turns, sides, max(1, len(entries) - 1)) * (len(entries) > 1)
        return Lineup(round_, tables.spec, players, seating, sides)

    dealer = Dealer(tables, seat, *limits, repeatable=False)
    return dealer.score(len(games), games.start, wanted)


class Referee:
    """Plays `evaluation.opponents`, and adds the figures that judge the policy as a whole.

    Those are its NashConv where the game is small enough, or else its rating against the `pool`:
    the coordinator that has it, or its answer. `files` are as in `enter_fixed`.
    """

    def __init__(
        self,
        config: Config,
        tables: Tables,
        runner: "PolicyRunner",
        epsilon: float,
        limits: Limits,
        pool: Client | Rivals | None = None,
        files: Arrays | None = None,
    ) -> None:
        sides = runner.agent.env.sides
        assert sides
        self.envs, self._runner, self._sides = tables, runner, sides
        self._epsilon, self._limits, self._agent = epsilon, limits, enter_agent(runner, tables)
        self._names = config.evaluation.opponents if sides.count > 1 else ()
        self._opponents = [
            enter_fixed("evaluation.opponents", name, tables, config, files or {})
            for name in self._names
        ]
        self._nash_conv, self._rivals = None, []
        remembers = runner.state_shape or any(one.stack > 1 for one in runner.agent.env.leaves)
        if self._names and sides.solvable and not remembers:
            game = open_game(config.evaluation_env, for_sides=True)
            assert isinstance(game, SpielGame)
            self._nash_conv = NashConv(game, runner)
        rates = self._names and (not self._nash_conv or config.evaluation.metric == RATING)
        self._pool = pool if rates else None

    def score(self, count: int, seed: int, wanted: Sequence[str] = ()) -> Stepwise[Evaluation]:
        """As a `Dealer` does. A figure of the whole policy is the same in each episode."""
        games, entries = range(seed, seed + count), [self._agent, *self._opponents]
        played = yield from self._play(entries, games, epsilon=self._epsilon, wanted=wanted)
        figures = {}
        if self._names:
            margins = played.estimates[MARGIN]
            figures = {"won": 1.0 * (margins > 0), "lost": 1.0 * (margins < 0)}
        if self._names[1:]:
            met = self._opponent_of(count, len(self._names))
            for index, name in enumerate(self._names[: met.max() + 1]):
                figures[f"return_against/{name}"] = np.where(met == index, played.returns, np.nan)
        if self._nash_conv:
            figures[NASH_CONV] = np.full(count, (yield from self._nash_conv()))
        if self._pool:
            figures[RATING] = np.full(count, (yield from self._rate(self._pool, games)))
        kept = list(played.info.items())[: MAX_NAMES - len(figures)]
        return dataclasses.replace(played, info=dict(kept) | figures, estimates={})

    def _play(self, entries: list[Entry], games: range, **options: Any) -> Stepwise[Evaluation]:
        return play_match(self.envs, self._sides.of_seat, entries, games, self._limits, **options)

    def _opponent_of(self, games: int, opponents: int) -> np.ndarray:
        return np.arange(games) // self._sides.count % opponents

    def _rate(self, pool: Client | Rivals, games: range) -> Stepwise[float]:
        """The Elo that explains its results against some of the pool. The first weights have 0."""
        members, updates = (yield from _members(pool)), self._runner.updates
        if not (rivals := [one for one in members if one.weights.version.updates != updates]):
            return members[0].rating if members else 0.0
        # Each rating builds on earlier ones, so the luck of one set of seeds would add up.
        first = games.start + int(
            seeds.generator(games.start, "rating", updates).integers(_RATED_SEEDS)
        )
        games = range(first, first + len(games))
        entries = [self._agent, *(self._enter(*pair) for pair in enumerate(rivals))]
        opening = _OPENING * (not self._runner.algorithm.stochastic)
        played = yield from self._play(entries, games, opening=opening)
        met, size = self._opponent_of(len(games), len(rivals)), 1 + len(rivals)
        points, counts = np.zeros((2, size, size))
        for index in np.unique(met):
            own = points_of(*(played.estimates[name][met == index] for name in (MARGIN, SIDE)))
            points[0, 1 + index], counts[0, 1 + index] = own.sum(), len(own)
        return float(fit_elo(points, counts, np.array([np.nan, *(r.rating for r in rivals)]))[0])

    def _enter(self, index: int, rival: Rival) -> Entry:
        if index == len(self._rivals):
            self._rivals.append(type(self._runner)(self._runner.agent))
        self._rivals[index].load(rival.weights.arrays, rival.weights.version.updates)
        return enter_agent(self._rivals[index], self.envs)


def _members(pool: Client | Rivals) -> Stepwise[list[Rival]]:
    """Those to be rated against. While the coordinator is away, its owner can do other work."""
    if isinstance(pool, Rivals):
        return pool.members
    pool.send(GetRivals(for_rating=True))
    while (reply := pool.receive(Rivals, _ANSWER_SECONDS)) is None:
        yield 0
    return reply.members
