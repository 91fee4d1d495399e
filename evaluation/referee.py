"""Scores an agent in a game with sides, where its return against itself says nothing."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..agents.spec import has_nash_conv
from ..configs.schema import Config
from ..core import seeds
from ..core.errors import ConfigError
from ..core.experience import Arrays
from ..core.figures import MAX_NAMES, NASH_CONV, RATING
from ..envs.multiagent.game_tree import UnsolvableError
from ..envs.multiagent.games import open_game
from ..envs.multiagent.tables import Tables
from ..protocol.messages import GetRivals, Rival, Rivals
from ..protocol.sockets import Client
from .contestants import Entry, enter, enter_agent
from .exact import NashConv
from .lineups import LOST, MARGIN, OPPONENT, SIDE, WON, Limits, play_match
from .ratings import fit_elo, points_of
from .rounds import Stepwise
from .scoring import Evaluation

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner

_OPENING = 2  # random moves in rated games, since two policies without chance would repeat one
_RATED_SEEDS = 2**19  # after an evaluation's first, among which its rated games begin
_ANSWER_SECONDS = 0.1


def enter_fixed(key: str, name: str, tables: Tables, config: Config, files: Arrays) -> Entry:
    """As `enter`, but from a run's own copy of a policy file, which may name its classes."""
    if name not in files:
        return enter(key, name, tables)
    from ..agents.policy.policy import load_runner

    trusted, data = config.played_parts, files[name].tobytes()  # `eval` has checked no others
    try:
        return enter_agent(load_runner(Path(name), trusted=trusted, data=data), tables)
    except ConfigError as error:
        raise ConfigError(f"{key}: {name}: {error}") from None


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
        if self._names and has_nash_conv(runner.agent.env, bool(runner.state_shape)):
            game = open_game(config.evaluation_env, for_sides=True)
            with contextlib.suppress(UnsolvableError):  # it may be another game than training's
                self._nash_conv = NashConv(game, runner)
        rates = self._names and (not self._nash_conv or config.evaluation.metric == RATING)
        self._pool = pool if rates else None

    def score(self, count: int, seed: int, wanted: Sequence[str] = ()) -> Stepwise[Evaluation]:
        """As a `Dealer` does. A figure of the whole policy is the same in each episode."""
        games, entries = range(seed, seed + count), [self._agent, *self._opponents]
        played = yield from self._play(entries, games, epsilon=self._epsilon, wanted=wanted)
        figures = {name: 1.0 * played.outcomes[name] for name in (WON, LOST) if self._names}
        if self._names[1:]:
            met = played.estimates[OPPONENT]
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
        met, size = played.estimates[OPPONENT], 1 + len(rivals)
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
