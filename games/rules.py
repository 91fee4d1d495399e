"""The hooks through which a team's methods learn about one game, and Other-Play on top of them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from ..core import seeds
from ..core.errors import ConfigError
from ..core.experience import Arrays
from ..core.leaves import MASK
from ..core.spec import EnvSpec
from ..core.teams import GREEDY_MOVE

Symmetry = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class GameRules:
    """What is known about a game beyond its spaces. This base class knows nothing.

    A subclass is a dataclass of the numbers or names that tell the game's versions apart. They are
    stored with a run. Observations are `[batch, player, ...]` columns, named as a network's `rows`.
    """

    observation_dtype: ClassVar[str] = "float32"
    """In which OpenSpiel's observation tensor is stored."""

    @classmethod
    def from_kwargs(cls, kwargs: dict[str, Any]) -> Self:
        """The rules for these `env.kwargs`. It may raise ConfigError, before the game is loaded."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in kwargs.items() if name in names})

    @property
    def parameters(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def fits(self, spec: EnvSpec) -> bool:
        """Whether the loaded game's spaces are those that the other hooks expect."""
        return True

    def hidden(self) -> tuple[int, int]:
        """For `team.auxiliary_weight`: how many cards a player guesses, and of how many kinds."""
        return 0, 0

    def labels(self, observation: Arrays) -> np.ndarray:
        """The `[batch, player, card]` true kinds, from 0. The number of kinds marks no card."""
        raise NotImplementedError

    def symmetries(self) -> list[Symmetry]:
        """For `team.other_play`: the relabellings that leave the game as it is. Each has the true
        place of each value that a player then sees, and the true move for each of its own."""
        return []

    def outcomes(self, final_observation: Arrays, returns: np.ndarray) -> Arrays:
        """Notable ways in which these episodes ended, as `[episode]` booleans by name."""
        return {}


class OtherPlay:
    """Shows each player of each game its own relabelling of it (Hu et al. 2020).

    The tables have a row for every symmetry, and `orders` is each `[game, player]`'s row.
    """

    def __init__(self, symmetries: list[Symmetry], spec: EnvSpec, games: int) -> None:
        leaf, *others = spec.game_leaves
        passes = int(bool(spec.team and spec.team.takes_turns))
        wanted = [list(range(size)) for size in (*leaf.shape, spec.actions - passes)]
        if others or spec.action_tree or any([*map(sorted, one)] != wanted for one in symmetries):
            raise ConfigError(
                "team.other_play: each of a game's symmetries should be two permutations: of an "
                "observation that is one vector, and of Discrete actions"
            )
        places, moves = map(np.stack, zip(*symmetries, strict=True))
        self._column, self._places = leaf.name, places
        self._true_moves = np.pad(moves, [(0, 0), (0, passes)], constant_values=moves.shape[1])
        self._seen_moves = self._true_moves.argsort(1)
        self.orders = np.zeros((games, spec.players), np.int64)
        self._rng = np.random.default_rng()

    def seed(self, seed: int) -> None:
        self._rng = seeds.generator(seed, "colours")

    def draw(self, games: np.ndarray) -> None:
        """Draws a new relabelling for each player of these games, whose episodes are starting."""
        self.orders[games] = self._rng.integers(len(self._places), size=self.orders[games].shape)

    def to_game(self, games: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """Translates `[batch, player]` moves from the players' labels to the game's own."""
        return self._true_moves[self.orders[games], moves]

    def show(self, games: np.ndarray, observation: Arrays) -> None:
        """Translates `[batch, player, ...]` columns, in place, to the players' labels."""
        orders, column = self.orders[games], self._column
        observation[column] = np.take_along_axis(observation[column], self._places[orders], -1)
        observation[MASK] = np.take_along_axis(observation[MASK], self._true_moves[orders], -1)
        if (greedy := observation.get(GREEDY_MOVE.name)) is not None:
            greedy[:] = self._seen_moves[orders, greedy]
