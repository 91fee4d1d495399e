"""The interface for what we know about one particular game. By default, that is nothing."""

from typing import Any, ClassVar, Protocol

import numpy as np

from ...configs.schema import TeamConfig
from ...core.experience import Arrays
from ...core.spec import Team


class Symmetry(Protocol):
    """Shows each player of a batch of games its own relabelled, but equivalent, version."""

    def seed(self, seed: int) -> None: ...

    def draw(self, games: np.ndarray) -> None:
        """Draws a new relabelling for each player of these games, whose episodes are starting."""

    def to_game(self, games: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """Translates `[batch, player]` moves from the players' labels to the game's own."""
        ...

    def show(self, games: np.ndarray, observation: Arrays) -> None:
        """Translates `[batch, player, ...]` columns, in place, to the players' labels."""


class GameRules:
    """What we know about a game beyond its spaces. This base class stands for any unknown game.

    `rules.py` finds the right subclass. The static methods serve while a game is being loaded,
    when there is no spec yet.
    """

    observation_dtype: ClassVar[str] = "float32"
    """In which OpenSpiel's observation tensor is stored."""
    settings: ClassVar[dict[str, str]] = {}
    """The `team.*` keys that only this game supports, each with what it needs of a game."""
    parameters: Any = None
    """Equal for two games with the same rules, whether spelled out or left to their defaults."""

    @staticmethod
    def check_kwargs(kwargs: dict[str, Any]) -> None:
        """Raises ConfigError for `env.kwargs` with which the game must not be loaded."""

    @staticmethod
    def describe(team: Team, kwargs: dict[str, Any], observation_size: int) -> Team:
        """Records in `team` what `game_rules` needs to recognise the loaded game later."""
        return team

    def configure(self, team: Team, settings: TeamConfig) -> Team:
        """Records in `team` how the game's own `settings` are set."""
        return team

    def labels(self, observation: Arrays) -> Arrays:
        """Extra `[batch, player, ...]` columns for auxiliary losses, from all players' views."""
        return {}

    def symmetry(self, games: int) -> Symmetry | None:
        """The relabelling under which a batch of this many games is trained, if any."""
        return None

    def outcomes(self, final_observation: Arrays, returns: np.ndarray) -> dict[str, np.ndarray]:
        """Notable ways in which episodes ended, as `[episode]` booleans by name.

        `final_observation` has `[episode, player, ...]` columns, and `returns` is `[episode]`.
        """
        return {}
