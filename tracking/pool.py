"""The pool of earlier weights, against which a game with sides is trained and rated."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..agents.policy.file import Measured, read_policy, write_policy
from ..agents.spec import AgentSpec
from ..core import seeds
from ..core.errors import ConfigError
from ..core.experience import Version, Weights
from ..protocol.messages import GetRivals, Rival, Rivals
from .policies import same_network

_REMEMBERED_GAMES = 1000  # against a member, since the newest weights keep changing
_EASIEST = 0.1  # its odds beside the hardest's 1.1, so that its result stays up to date
# Places from the newest member, of those against which weights are rated. The best rated would be
# the luckiest, and ratings would then climb without any gain in skill.
_RATING_PLACES = (0, 1, 3, 7)
_log = logging.getLogger(__name__)


@dataclass
class _Member:
    rival: Rival
    mean_return: float = 0.0  # of the newest weights against it
    games: float = 0


class Pool:
    """Up to `self_play.pool_size` scored weights, spread evenly over the run's updates.

    Each is also a policy file in `folder`. It stays empty unless the game has opposed sides.
    """

    def __init__(self, folder: Path, agent: AgentSpec) -> None:
        self._folder, self._agent = folder, agent
        self._rng = seeds.generator(agent.config.seed, "pool")
        rivals = filter(None, [_read(path, agent) for path in folder.glob("update-*.safetensors")])
        self._members = {one.weights.version.updates: _Member(one) for one in rivals}

    def add(self, weights: Weights, mean_return: float, rating: float) -> None:
        """Takes in weights that were just scored, even if their file raises OSError."""
        sides, updates = self._agent.env.sides, weights.version.updates
        if not (sides and sides.count > 1) or updates in self._members:
            return
        self._members[updates] = _Member(Rival(weights, rating))
        dropped = []
        while len(self._members) > self._agent.config.self_play.pool_size:
            ages = np.array([0, *sorted(self._members)])
            dropped.append(int(ages[1 + (ages[2:] - ages[:-2]).argmin()]))  # leaves the least gap
            del self._members[dropped[-1]]
        for one in dropped:  # first, so that a full disk leaves no file behind
            self._path(one).unlink(missing_ok=True)
        if updates in self._members:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_policy(self._path(updates), self._agent, weights, Measured(mean_return, rating))

    def answer(self, request: GetRivals) -> Rivals:
        for updates, mean_return, games in request.results:
            if games and (member := self._members.get(updates)):
                member.games = min(member.games, _REMEMBERED_GAMES) + games
                member.mean_return += (mean_return - member.mean_return) * games / member.games
        members = [self._members[updates] for updates in sorted(self._members, reverse=True)]
        if not members:
            return Rivals(members=[])
        if request.for_rating:
            places = sorted({min(place, len(members) - 1) for place in _RATING_PLACES})
            return Rivals(members=[members[place].rival for place in places])
        drawn = self._rng.choice(len(members), p=_odds(members))
        return Rivals(members=[members[drawn].rival])

    def _path(self, updates: int) -> Path:
        return self._folder / f"update-{updates:012}.safetensors"


def _odds(members: list[_Member]) -> np.ndarray:
    """Prioritized fictitious self-play (Vinyals et al. 2019), on returns of any size.

    A member that has not been met counts as the hardest.
    """
    met = [one.mean_return for one in members if one.games] or [0.0]
    returns = np.array([one.mean_return if one.games else min(met) for one in members])
    odds = ((max(met) - returns) / (np.ptp(met) or 1)) ** 2 + _EASIEST
    return odds / odds.sum()


def _read(path: Path, agent: AgentSpec) -> Rival | None:
    try:
        policy = read_policy(path)
        if not same_network(policy.agent.network, agent.network):
            raise ConfigError(f"{path} holds another network than the run's settings give")
    except ConfigError as error:
        _log.warning("%s. The pool goes on without it.", error)
        return None
    rating = policy.chosen_by and policy.chosen_by.metric
    return Rival(Weights(Version("", policy.updates), 0, policy.arrays), rating or 0.0)
