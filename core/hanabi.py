"""Hanabi's canonical observation and moves (Bard et al. 2020), as OpenSpiel gives them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

PLAYABLE, USELESS, NEEDED_LATER, NO_CARD = range(4)  # what the auxiliary task tells apart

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
class Hanabi:
    """The parameters of a Hanabi game, and the layout of the observation that follows from them.

    `hints` and `lives` are the numbers of information and life tokens at the start.
    """

    players: int
    colours: int
    ranks: int
    hand_size: int
    hints: int
    lives: int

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

    @property
    def belief_size(self) -> int:
        """The number of features that card counting (`team.card_beliefs`) adds to the bits."""
        cards = (2 * self.players - 1) * self.hand_size + 1
        return self.hand_size * self.colours * self.ranks + 3 * cards

    def recolouring(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Index tables for a player who sees the true colour `order[c]` as colour c.

        Returns `[bit]`, the true place of each bit that it sees, and `[move]`, the true move for
        each of its own.
        """
        bits = np.arange(self.size)
        for name, axis in _COLOUR_AXES.items():
            bits[self.parts[name]] = self.parts[name].take(order, axis)
        # Discards and plays come first, then hints of colour and of rank for each partner.
        partners, first_hint = self.players - 1, 2 * self.hand_size
        moves = np.arange(first_hint + partners * (self.colours + self.ranks))
        hints = first_hint + np.arange(partners * self.colours).reshape(partners, -1)
        moves[hints] = hints[:, order]
        return bits, moves

    def own_cards(self, observations: np.ndarray) -> np.ndarray:
        """Labels each player's own cards as PLAYABLE, USELESS, NEEDED_LATER or NO_CARD.

        Maps all players' `[batch, player, bit]` observations to `[batch, player, slot]`. A player
        cannot see its own hand, so that is read from a partner's observation.
        """
        seen_by_the_one_before = np.roll(observations[..., self.parts["hands"][0]], 1, 1)
        heights = observations[:, 0, self.parts["fireworks"]] @ np.arange(1, self.ranks + 1)
        gaps = (np.arange(self.ranks) - heights[..., None]).reshape(len(heights), -1)
        kinds = np.select([gaps == 0, gaps < 0], [PLAYABLE, USELESS], NEEDED_LATER)
        cards = seen_by_the_one_before.reshape(*seen_by_the_one_before.shape[:3], -1)
        held = kinds[np.arange(len(kinds))[:, None, None], cards.argmax(-1)]
        return np.where(cards.any(-1), held, NO_CARD).astype(np.int8)

    def is_lost(self, observations: np.ndarray) -> np.ndarray:
        """Whether no life is left, for `[..., bit]` observations."""
        return observations[..., self.parts["lives"]].sum(-1) == 0
