"""OpenSpiel's Hanabi: its parameters, and its canonical observation (Bard et al. 2020)."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..core.errors import ConfigError
from ..core.experience import Arrays
from ..core.spec import EnvSpec
from .rules import GameRules, Symmetry

PLAYABLE, USELESS, NEEDED_LATER, NO_CARD = range(4)  # what the auxiliary task tells apart

# Of `env.kwargs`, in the order of the fields: the default, and the range beyond which OpenSpiel's
# C++ aborts the process.
_KWARGS = {
    "players": (2, 2, 5),
    "colors": (5, 1, 5),
    "ranks": (5, 1, 5),
    "hand_size": (5, 1, 8),
    "max_information_tokens": (8, 0, 1000),
    "max_life_tokens": (3, 1, 1000),
}
# The parts that name a colour, and on which of their axes.
_COLOUR_AXES = {
    "hands": 2,
    "fireworks": 0,
    "discards": 0,
    "hinted_colour": 0,
    "moved_card": 0,
    "possible_cards": 2,
    "known_colours": 2,
}


@dataclass(frozen=True)
class Hanabi(GameRules):
    """The parameters of a Hanabi game, and the layout of the observation that follows from them.

    `hints` and `lives` are the numbers of information and life tokens at the start.
    """

    players: int
    colours: int
    ranks: int
    hand_size: int
    hints: int
    lives: int
    observation_dtype = "bool"

    @classmethod
    def from_kwargs(cls, kwargs: dict[str, Any]) -> Self:
        if kwargs.get("players") in (4, 5):
            kwargs = {"hand_size": 4} | kwargs
        values = []
        for name, (default, low, high) in _KWARGS.items():
            values.append(value := kwargs.get(name, default))
            if type(value) is not int or not low <= value <= high:
                raise ConfigError(
                    f"env.kwargs.{name}: should be from {low} to {high}, not {value!r}"
                )
        if kwargs.get("random_start_player"):
            raise ConfigError(
                "env.kwargs.random_start_player: its draw cannot be seeded. Seats are alike."
            )
        hanabi = cls(*values)
        if hanabi.players * hanabi.hand_size > hanabi.colours * sum(hanabi.copies):
            raise ConfigError("env.kwargs: the deck has too few cards for these hands")
        return hanabi

    @property
    def perfect_score(self) -> int:
        return self.colours * self.ranks

    @property
    def copies(self) -> list[int]:
        """How many cards of each rank one colour has."""
        return [3 if rank == 0 else 2 - (rank == self.ranks - 1) for rank in range(self.ranks)]

    @cached_property
    def parts(self) -> dict[str, np.ndarray]:
        """The indices of each named part's bits in an observation, in that part's shape.

        Players are counted from the observer.
        """
        players, colours, ranks, hand = self.players, self.colours, self.ranks, self.hand_size
        shapes = {
            "hands": (players - 1, hand, colours, ranks),
            "short_hands": (players,),
            "deck": (colours * sum(self.copies) - players * hand,),
            "fireworks": (colours, ranks),  # the highest card of each
            "hints": (self.hints,),
            "lives": (self.lives,),
            "discards": (colours, sum(self.copies)),
            "mover": (players,),
            "kind_of_move": (4,),
            "hinted_player": (players,),
            "hinted_colour": (colours,),
            "hinted_rank": (ranks,),
            "hinted_cards": (hand,),
            "moved_slot": (hand,),
            "moved_card": (colours, ranks),
            "outcome": (2,),
            "knowledge": (players, hand, colours * ranks + colours + ranks),
        }
        parts, start = {}, 0
        for name, shape in shapes.items():
            parts[name] = start + np.arange(math.prod(shape)).reshape(shape)
            start += parts[name].size
        cards, parts["known_colours"], parts["known_ranks"] = np.split(
            parts.pop("knowledge"), [colours * ranks, colours * ranks + colours], -1
        )
        return parts | {"possible_cards": cards.reshape(players, hand, colours, ranks)}

    @property
    def size(self) -> int:
        """The number of bits in one player's observation."""
        return sum(part.size for part in self.parts.values())

    def fits(self, spec: EnvSpec) -> bool:
        return spec.leaves[0].shape == (self.size,)

    def symmetries(self) -> list[Symmetry]:
        orders = itertools.permutations(range(self.colours))
        return [self.recolouring(np.array(order)) for order in orders]

    def recolouring(self, order: np.ndarray) -> Symmetry:
        """The symmetry in which a player sees the true colour `order[c]` as colour c."""
        bits = np.arange(self.size)
        for name, axis in _COLOUR_AXES.items():
            bits[self.parts[name]] = self.parts[name].take(order, axis)
        # Discards and plays come first, then hints of colour and of rank for each partner.
        partners, first_hint = self.players - 1, 2 * self.hand_size
        moves = np.arange(first_hint + partners * (self.colours + self.ranks))
        hints = first_hint + np.arange(partners * self.colours).reshape(partners, -1)
        moves[hints] = hints[:, order]
        return bits, moves

    def hidden(self) -> tuple[int, int]:
        return self.hand_size, NO_CARD

    def labels(self, observation: Arrays) -> np.ndarray:
        """Each player's own cards, which are read from a partner's observation."""
        bits = observation["observation"]
        seen_by_the_one_before = np.roll(bits[..., self.parts["hands"][0]], 1, 1)
        heights = bits[:, 0, self.parts["fireworks"]] @ np.arange(1, self.ranks + 1)
        gaps = (np.arange(self.ranks) - heights[..., None]).reshape(len(heights), -1)
        kinds = np.select([gaps == 0, gaps < 0], [PLAYABLE, USELESS], NEEDED_LATER)
        cards = seen_by_the_one_before.reshape(*seen_by_the_one_before.shape[:3], -1)
        held = kinds[np.arange(len(kinds))[:, None, None], cards.argmax(-1)]
        return np.where(cards.any(-1), held, NO_CARD)

    def outcomes(self, final_observation: Arrays, returns: np.ndarray) -> Arrays:
        lives = final_observation["observation"][:, 0, self.parts["lives"]]
        return {"perfect": returns == self.perfect_score, "lost": lives.sum(-1) == 0}
