"""The opponents of an actor's games: which of them plays each game, and their moves."""

import math
import time
from typing import Protocol

import numpy as np

from ..agents.spec import AgentSpec
from ..core import seeds
from ..core.teams import Sides
from ..core.trees import Tree
from ..envs.batched import Step
from ..envs.multiagent.seats import Opponents
from ..envs.multiagent.tables import Tables
from ..evaluation.contestants import AgentContestant, Contestant
from ..evaluation.referee import enter_fixed
from ..protocol.messages import GetRivals, Rivals
from ..protocol.sockets import Client
from ..roles.place import Place

_PAUSE_SECONDS = 1.0  # at least, between an actor's requests for a member of the pool
_GAMES_FOR_A_MEMBER = 64  # at least


class Source(Protocol):
    """Where one share of the games gets its opponent."""

    def draw(self, games: int) -> Contestant | None:
        """The opponent for so many new games. With None, the newest weights play every side."""
        ...

    def note(self, opponent: Contestant, returns: np.ndarray) -> None:
        """Takes the agent's returns in games against it that have ended."""


class Fixed(Source):
    def __init__(self, opponent: Contestant) -> None:
        self._opponent = opponent

    def draw(self, games: int) -> Contestant:
        return self._opponent


class _Member(AgentContestant):
    updates = playing = ended = 0  # the last two count its games
    return_sum = 0.0


class FromPool(Source):
    """Members of the coordinator's pool, one after the other, since each costs a forward pass.

    New games go to the newest member, while the one before it finishes its own. It never waits for
    the coordinator.
    """

    def __init__(
        self,
        agent: AgentSpec,
        tables: Tables,
        client: Client,
        pause: float,
        rng: np.random.Generator,
    ) -> None:
        from ..agents.policy.runner import PolicyRunner

        self._client, self._pause, self._asked_at = client, pause, -math.inf
        self._members = [_Member(tables, PolicyRunner(agent), rng) for _ in range(2)]
        self._has_one, self._dealt = False, 0

    def draw(self, games: int) -> Contestant | None:
        current, spare = self._members
        self._dealt += games
        if self._client.busy:
            reply = self._client.receive(Rivals, 0)
            for rival in reply.members if reply else ():
                spare.updates = rival.weights.version.updates
                spare.runner.load(rival.weights.arrays, spare.updates)
                self._members, self._has_one, self._dealt = [spare, current], True, 0
        elif not spare.playing and self._is_due():
            self._ask()
        self._members[0].playing += games * self._has_one
        return self._members[0] if self._has_one else None

    def note(self, opponent: Contestant, returns: np.ndarray) -> None:
        assert isinstance(opponent, _Member)
        opponent.playing -= len(returns)
        opponent.ended += len(returns)
        opponent.return_sum += float(returns.sum())

    def _is_due(self) -> bool:
        used = self._dealt >= _GAMES_FOR_A_MEMBER or not self._has_one
        return used and time.monotonic() - self._asked_at >= self._pause

    def _ask(self) -> None:
        met = [one for one in self._members if one.ended]
        results = [(one.updates, one.return_sum / one.ended, one.ended) for one in met]
        for one in met:
            one.ended, one.return_sum = 0, 0.0
        self._client.send(GetRivals(results=results))
        self._asked_at, self._dealt = time.monotonic(), 0


class DrawnOpponents(Opponents):
    """At each game's start, draws a source by its share, and the one side that the agent plays."""

    def __init__(
        self, sides: Sides, games: int, sources: dict[Source, float], rng: np.random.Generator
    ) -> None:
        self._sides, self._rng = np.array(sides.of_seat), rng
        self._sources, self._bounds = list(sources), np.cumsum(list(sources.values()))
        self._own = np.ones((games, len(self._sides)), bool)
        self._returns = np.zeros(self._own.shape)
        self._playing: dict[tuple[Source, Contestant], np.ndarray] = {}  # flags of its games

    def seat(self, step: Step) -> np.ndarray:
        self._returns[step.envs] = self._returns[step.envs] * ~step.first[:, None] + step.reward
        if step.last.any():
            self._end(step.envs[step.last])
        if step.first.any():
            self._begin(step.envs[step.first])
        return self._own[step.envs]

    def act(self, step: Step, actions: Tree) -> None:
        for (_, opponent), games in self._playing.items():
            if (own := games[step.envs, None] & ~self._own[step.envs]).any():
                opponent.act(step, own, actions)

    def _begin(self, games: np.ndarray) -> None:
        self._own[games] = True
        drawn = self._bounds.searchsorted(self._rng.random(len(games)), "right")
        for index, source in enumerate(self._sources):
            own = games[drawn == index]
            if len(own) and (opponent := source.draw(len(own))):
                side = self._rng.integers(self._sides.max() + 1, size=(len(own), 1))
                self._own[own] = self._sides == side
                flags = self._playing.setdefault((source, opponent), np.zeros(len(self._own), bool))
                flags[own] = True

    def _end(self, ended: np.ndarray) -> None:
        for (source, opponent), games in self._playing.items():
            if len(own := ended[games[ended]]):
                source.note(opponent, np.average(self._returns[own], 1, self._own[own]))
                games[own] = False


def make_opponents(place: Place, tables: Tables) -> Opponents | None:
    """Those of `self_play`, or None if the newest weights play all games."""
    settings, sides = place.config.self_play, place.plan.spec.sides
    rng = seeds.generator(place.config.seed, "opponents", place.welcome.lease)
    sources: dict[Source, float] = {}
    files = place.plan.facts.opponents
    for one in settings.opponents:
        entry = enter_fixed("self_play.opponents", one.player, tables, place.config, files)
        sources[Fixed(entry(rng))] = one.share
    if settings.pool_share:
        client, pause = place.ask_coordinator(), _PAUSE_SECONDS * place.timed
        sources[FromPool(place.plan.agent, tables, client, pause, rng)] = settings.pool_share
    return DrawnOpponents(sides, tables.count, sources, rng) if sides and sources else None
