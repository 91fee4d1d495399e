"""Finds a game's sides: who plays with whom, and which seats share a network."""

import itertools
import re
import time
from collections.abc import Iterable

import numpy as np

from ...configs.env import EnvConfig
from ...core.errors import ConfigError, suggest
from ...core.teams import Sides
from .game_tree import is_solvable
from .random_play import RandomPlay, has_chance, swapped_planes, why_moves_are_hidden
from .spiel import SpielGame
from .teams import Game, rewards_are_equal

Pair = tuple[int, int]
_SAMPLES, _SECONDS = 8, 3.0  # at most, of random play to tell partners from fellow losers
_RESULTS = 100  # steps with unequal rewards, of which no two rivals would share all


def find_sides(
    config: EnvConfig, game: Game, sample: RandomPlay, seed: int, stored: Sides | None
) -> Sides:
    """The sides that `env.sides` gives, or that the players' names and rewards show.

    Random play may differ from seed to seed, so an agent that exists keeps its `stored` sides.
    """
    if stored and len(stored.of_seat) == len(game.names):
        return stored
    kinds = [re.sub(r"[\W_]*\d+$", "", name) for name in game.names]  # `prey` of `prey_2`
    if isinstance(config.sides, tuple):
        of_seat = _as_listed(config.sides, game.names)
    else:
        of_seat = _by_names_and_rewards(kinds, game, sample, seed)
    # Those who take turns with the same spaces, such as `black` and `white`, have one role.
    roles = zip(game.seat_spaces(), [""] * len(kinds) if game.takes_turns else kinds, strict=True)
    if isinstance(game, SpielGame):
        perfect = game.takes_turns and not game.hides_information
    else:
        perfect = not (why_moves_are_hidden(game, seed) or has_chance(game, seed))
    networks = _numbered(roles)
    planes = swapped_planes(game) if perfect and networks == (0, 0) else None
    names, solvable = tuple(game.names), is_solvable(game)
    return Sides(of_seat, networks, game.takes_turns, perfect, names, solvable, planes)


def _numbered(values: Iterable[object]) -> tuple[int, ...]:
    """For each value, the number of distinct ones before its first appearance."""
    numbers: dict[object, int] = {}
    return tuple(numbers.setdefault(one, len(numbers)) for one in values)


def _by_names_and_rewards(
    kinds: list[str], game: Game, sample: RandomPlay, seed: int
) -> tuple[int, ...]:
    """Seats are on one side if they are of one kind among several, or are paid as partners."""
    if game.is_cooperative:
        return (0,) * len(kinds)
    sides = list(_numbered(kinds) if len(set(kinds)) > 1 else range(len(kinds)))
    pairs = itertools.combinations(range(len(sides)), 2)
    for one, other in _partners(
        [(a, b) for a, b in pairs if sides[a] != sides[b]], game, sample, seed
    ):
        sides = [sides[one] if side == sides[other] else side for side in sides]
    return _numbered(sides)


def _partners(pairs: list[Pair], game: Game, sample: RandomPlay, seed: int) -> list[Pair]:
    """Those pairs of seats that are always paid alike. It plays on while that may be chance."""
    rewards, playing, deadline = sample.rewards, sample.playing, time.monotonic() + _SECONDS
    if rewards_are_equal(rewards, playing):
        return pairs if np.ptp(rewards[playing]) > 0 else []
    samples = 1
    while True:
        pairs = [pair for pair in pairs if rewards_are_equal(rewards[:, pair], playing[:, pair])]
        proven = [pair for pair in pairs if _is_no_chance(pair, rewards, playing)]
        if proven == pairs or samples == _SAMPLES or time.monotonic() > deadline:
            return proven
        more, samples = RandomPlay(game, seed + samples), samples + 1
        rewards, playing = np.vstack([rewards, more.rewards]), np.vstack([playing, more.playing])


def _is_no_chance(pair: Pair, rewards: np.ndarray, playing: np.ndarray) -> bool:
    """Whether two seats with equal rewards have both won and lost together, or shared many results.

    A few games show less, since all the losers of one are paid alike.
    """
    behind = playing & (rewards < rewards.max(1, where=playing, initial=-np.inf, keepdims=True))
    together = playing[:, pair].all(1)
    lost = behind[together & behind.any(1), pair[0]]
    many = len(lost) >= _RESULTS and np.ptp(rewards[together, pair[0]]) > 0
    return bool(many or (lost.any() and not lost.all()))


def _as_listed(listed: tuple[tuple[int | str, ...], ...], names: list[str]) -> tuple[int, ...]:
    found: dict[int, int] = {}
    for side, members in enumerate(listed):
        for member in members:
            seat = names.index(member) if member in names else member
            if not (isinstance(seat, int) and seat < len(names)):
                raise ConfigError(
                    f"env.sides: the game has no player {member!r}.{suggest(str(member), names)} "
                    f"Its seats, from 0, are {', '.join(names)}."
                )
            if seat in found:
                raise ConfigError(f"env.sides: lists {names[seat]} twice")
            found[seat] = side
    if missing := [name for seat, name in enumerate(names) if seat not in found]:
        raise ConfigError(f"env.sides: should list every player, and lacks {', '.join(missing)}")
    return _numbered(found[seat] for seat in range(len(names)))
