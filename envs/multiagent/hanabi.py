"""All that the environment side does specially for OpenSpiel's Hanabi.

The layout of its observation is in `core/hanabi.py`, since the networks need that too.
"""

import dataclasses
import itertools
from typing import Any

import numpy as np

from ...configs.schema import TeamConfig
from ...core import seeds
from ...core.errors import ConfigError
from ...core.experience import Arrays
from ...core.hanabi import Hanabi
from ...core.spec import GREEDY_MOVE, MASK, OWN_CARDS, EnvSpec, Team
from .base_rules import GameRules, Symmetry

# Beyond these, OpenSpiel's C++ aborts the process.
_RANGES = {
    "players": (2, 5),
    "colors": (1, 5),
    "ranks": (1, 5),
    "hand_size": (1, 8),
    "max_information_tokens": (0, 1000),
    "max_life_tokens": (1, 1000),
}


class HanabiRules(GameRules):
    """Hanabi's parameter checks, own-card labels, colour symmetry, and perfect and lost games."""

    observation_dtype = "bool"
    settings = dict.fromkeys(
        ("auxiliary_weight", "card_beliefs", "other_play"),
        "the cards and colours of OpenSpiel's hanabi, with its usual observation",
    )
    parameters: Hanabi

    def __init__(self, spec: EnvSpec) -> None:
        assert spec.team and spec.team.hanabi
        self.parameters, self._team = spec.team.hanabi, spec.team
        self._column = spec.leaves[0].name  # of the game's own bits

    @staticmethod
    def check_kwargs(kwargs: dict[str, Any]) -> None:
        for name, (low, high) in _RANGES.items():
            value = kwargs.get(name, low)
            if type(value) is not int or not low <= value <= high:
                raise ConfigError(
                    f"env.kwargs.{name}: should be from {low} to {high}, not {value!r}"
                )
        if kwargs.get("random_start_player"):
            raise ConfigError(
                "env.kwargs.random_start_player: its draw cannot be seeded. Seats are alike."
            )
        hanabi = _read_parameters(kwargs)
        if hanabi.players * hanabi.hand_size > hanabi.colours * sum(hanabi.copies):
            raise ConfigError("env.kwargs: the deck has too few cards for these hands")

    @staticmethod
    def describe(team: Team, kwargs: dict[str, Any], observation_size: int) -> Team:
        """An observation of another size than the canonical one leaves the game unknown."""
        hanabi = _read_parameters(kwargs)
        return dataclasses.replace(team, hanabi=hanabi) if hanabi.size == observation_size else team

    def configure(self, team: Team, settings: TeamConfig) -> Team:
        guessed = self.parameters.hand_size if settings.auxiliary_weight else 0
        return dataclasses.replace(team, other_play=settings.other_play, guessed_cards=guessed)

    def labels(self, observation: Arrays) -> Arrays:
        if not self._team.guessed_cards:
            return {}
        return {OWN_CARDS: self.parameters.own_cards(observation[self._column])}

    def symmetry(self, games: int) -> Symmetry | None:
        if not self._team.other_play:
            return None
        return ColourPermutations(self.parameters, games, self._column)

    def outcomes(self, final_observation: Arrays, returns: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "perfect": returns == self.parameters.perfect_score,
            "lost": self.parameters.is_lost(final_observation[self._column][:, 0]),
        }


class ColourPermutations:
    """Other-Play (Hu et al. 2020): each player of each game sees the colours in its own order.

    The tables have a row for every permutation, and `orders` is each `[game, player]`'s row.
    """

    def __init__(self, hanabi: Hanabi, games: int, column: str) -> None:
        orders = itertools.permutations(range(hanabi.colours))
        bits, moves = zip(*(hanabi.recolouring(np.array(one)) for one in orders), strict=True)
        self._column = column
        self._bits = np.stack(bits)
        self._true_moves = np.pad(moves, [(0, 0), (0, 1)], constant_values=len(moves[0]))  # a pass
        self._seen_moves = self._true_moves.argsort(1)
        self.orders = np.zeros((games, hanabi.players), np.int64)
        self._rng = np.random.default_rng()

    def seed(self, seed: int) -> None:
        self._rng = seeds.generator(seed, "colours")

    def draw(self, games: np.ndarray) -> None:
        self.orders[games] = self._rng.integers(len(self._bits), size=self.orders[games].shape)

    def to_game(self, games: np.ndarray, moves: np.ndarray) -> np.ndarray:
        return self._true_moves[self.orders[games], moves]

    def show(self, games: np.ndarray, observation: Arrays) -> None:
        orders, column = self.orders[games], self._column
        observation[column] = np.take_along_axis(observation[column], self._bits[orders], -1)
        observation[MASK] = np.take_along_axis(observation[MASK], self._true_moves[orders], -1)
        if GREEDY_MOVE.name in observation:
            observation[GREEDY_MOVE.name][:] = self._seen_moves[
                orders, observation[GREEDY_MOVE.name]
            ]


def _read_parameters(kwargs: dict[str, Any]) -> Hanabi:
    """The game that OpenSpiel makes of these arguments, with its defaults filled in."""
    players = kwargs.get("players", 2)
    return Hanabi(
        players,
        kwargs.get("colors", 5),
        kwargs.get("ranks", 5),
        kwargs.get("hand_size", 5 if players < 4 else 4),
        kwargs.get("max_information_tokens", 8),
        kwargs.get("max_life_tokens", 3),
    )
