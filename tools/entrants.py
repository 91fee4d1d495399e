"""From the players that a command names to their game, and to each one's entry in it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..agents.policy.file import read_policy
from ..configs.agent import TeamConfig
from ..configs.import_paths import find_user_modules
from ..configs.loading import Source
from ..configs.self_play import function_paths, kind_of
from ..core.errors import ConfigError, require_extra
from ..core.spec import EnvSpec
from ..core.teams import GREEDY_MOVE, SEAT
from ..envs.multiagent.games import with_extras
from ..envs.multiagent.tables import Tables
from ..envs.multiagent.teams import TeamEnvs
from ..envs.opening import probe_env
from ..evaluation.contestants import PLAYER_FORMS, Entry, enter, enter_agent
from ..games import game_rules
from ..launch.trust import Allow
from ..storage.files import user_path
from .evaluation import PlayRequest

_KEY = "PLAYER"
_ANY_GAME = {"library": "openspiel", "sides": "auto"}


@dataclasses.dataclass(frozen=True)
class Entrants:
    """Some players, and the game in which they meet. A `Path` is always a run or a policy file.

    The game is that of `source`, or else of the first run, or else the one that a copied policy
    file names. The `overrides` go on top. All other fields are as in a `PlayRequest`.
    """

    players: Sequence[str | Path]
    episodes: int
    seed: int = 0
    workers: int = 0
    overrides: Sequence[str] = ()
    source: str | None = None
    allow: Allow = ()

    @functools.cached_property
    def host(self) -> PlayRequest:
        """The request whose config has the game."""
        requests = list(self._policies.values())
        runs = [one for one in requests if one.run and not self.source]
        named = any(one.partition("=")[0].strip() == "env.id" for one in self.overrides)
        if self.source or (named and not runs):
            return self._request(Path(), self.source or {"env": _ANY_GAME | {"id": "any"}})
        if not requests:
            raise ConfigError(
                "no player is a run, so nothing says which game to play. Give env.id=GAME, with "
                "env.library=pettingzoo if it is not OpenSpiel's, or a config as --config."
            )
        host = (runs or requests)[0]
        if not runs and ":" in host.config.env.id:  # which the file's author has chosen
            raise ConfigError(
                f"{host.path} was trained on {host.config.env.id!r}, and a policy file alone may "
                "not run code. Name the game as env.id and env.library, or as --config."
            )
        for other in requests:
            ours, theirs = (_game(one) if other.run else one.config.env.id for one in (host, other))
            if ours != theirs:
                raise ConfigError(f"{other.path} played {theirs}, and {host.path} played {ours}")
        return host

    @functools.cached_property
    def spec(self) -> EnvSpec:
        """The game's, with every extra input that some team's policy was trained with."""
        env = self.host.config.env
        agents = [one.policy.agent.env for one in self._policies.values()]
        for request, agent in zip(self._policies.values(), agents, strict=True):
            if not agent.team:
                raise ConfigError(f"{request.path} plays alone, and not in a game for several")
        if env.library == "gymnasium":
            raise ConfigError(f"env.library: {env.id} should be OpenSpiel's or PettingZoo's")
        functions = function_paths(str(one) for one in self.players if one not in self._policies)
        if functions or self.host.config.import_paths:  # else no stranger's folder is searched
            find_user_modules()
        spec = probe_env(env, self.seed, TeamConfig(), next(iter(agents), None))
        if spec.seats < 2:
            raise ConfigError(f"{env.id} has one player, and not several")
        if spec.sides:
            return spec
        return with_extras(spec, *(any(a.has(one) for a in agents) for one in (SEAT, GREEDY_MOVE)))

    @property
    def sides(self) -> Sequence[int]:
        """Each seat's. A team is one side."""
        return self.spec.sides.of_seat if self.spec.sides else (0,) * self.spec.seats

    @property
    def seat_names(self) -> Sequence[str]:
        known = self.spec.sides and self.spec.sides.names
        return known or [f"player {seat}" for seat in range(self.spec.seats)]

    @property
    def side_names(self) -> list[list[str]]:
        """The names of each side's seats."""
        seats = list(zip(self.seat_names, self.sides, strict=True))
        return [[name for name, own in seats if own == side] for side in sorted({*self.sides})]

    @contextlib.contextmanager
    def seated(self, width: int) -> Iterator[tuple[Tables | TeamEnvs, list[Entry]]]:
        """Up to `width` copies of the game, and each player's entry."""
        with self.host.open(self.spec, width) as envs:
            assert isinstance(envs, Tables | TeamEnvs)
            yield envs, [self._enter(player, envs) for player in self.players]

    def _enter(self, player: str | Path, envs: Tables | TeamEnvs) -> Entry:
        if not (request := self._policies.get(player)):
            return enter(_KEY, str(player), envs)
        try:
            return enter_agent(request.policy, envs)
        except ConfigError as error:
            advice = " If it was trained with env.kwargs, give those." * (not request.run)
            raise ConfigError(
                f"{request.file} in {self.host.config.env.id}: {error}.{advice}"
            ) from None

    @functools.cached_property
    def _policies(self) -> dict[str | Path, PlayRequest]:
        """A request for each player that is a run or a policy file. It checks their trust."""
        requests = {}
        for player in self.players:
            try:
                if isinstance(player, str) and kind_of(player) != "policy":
                    continue
            except ValueError as error:
                raise ConfigError(f"{_KEY}: {player} {error}") from None
            if not (path := user_path(player)).exists() and isinstance(player, str):
                raise ConfigError(f"{_KEY}: there is no {player}. {PLAYER_FORMS}")
            request = self._request(path, self.source)
            if request.is_copy and not self.source:
                request = self._request(path, _game_of_copy(path))
            requests[player] = request
        for request in requests.values():  # all of them, before any code is loaded
            _ = request.config
        return requests

    def _request(self, path: Path, source: Source | None) -> PlayRequest:
        given = self.workers, self.overrides, source, self.allow
        return PlayRequest(path, self.episodes, self.seed, 0, *given)


def _game_of_copy(file: Path) -> Source:
    """The config of the game that a policy file names. The file does not have its arguments."""
    name = read_policy(file).agent.config.env.id
    require_extra("a game", "multiplayer", "pyspiel")
    import pyspiel

    spiel: Any = pyspiel
    library = "openspiel" if name.rpartition(":")[2] in spiel.registered_names() else "pettingzoo"
    return {"env": _ANY_GAME | {"id": name, "library": library}}


def _game(run: PlayRequest) -> dict[str, Any]:
    """What tells games apart. Known rules count the same, spelled out or left to defaults."""
    agent = run.policy.agent.env
    free = {"on_error", "native", "metrics", "sides", *["frame_stack"] * bool(agent.sides)}
    game = run.config.env.model_dump(exclude=free, exclude_defaults=True)
    parameters = game_rules(agent).parameters
    return game | {"kwargs": parameters} if parameters else game
