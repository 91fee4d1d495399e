"""Finds a game's sides: who plays with whom, and which seats share a network."""

import dataclasses
import re
from collections.abc import Iterable

import numpy as np

from ...configs.schema import EnvConfig
from ...core.errors import ConfigError, suggest
from ...core.spec import Sides
from .game_tree import is_solvable
from .random_play import RandomPlay, has_chance, why_moves_are_hidden
from .spiel import SpielGame
from .teams import Game


def find_sides(
    config: EnvConfig, game: Game, sample: RandomPlay, seed: int, stored: Sides | None
) -> Sides:
    """The sides that `env.sides` gives, or that the players' names and rewards show.

    Random play may differ from seed to seed, so an agent that exists keeps its `stored` sides.
    """
    solvable = isinstance(game, SpielGame) and not config.max_episode_steps and is_solvable(game)
    if stored and len(stored.of_seat) == len(game.names):
        return dataclasses.replace(stored, solvable=solvable)
    kinds = [re.sub(r"[\W_]*\d+$", "", name) for name in game.names]  # `prey` of `prey_2`
    if isinstance(config.sides, tuple):
        of_seat = _as_listed(config.sides, game.names)
    else:
        of_seat = _numbered(kinds) if len(set(kinds)) > 1 else _by_rewards(sample)
    # Those who take turns with the same spaces, such as `black` and `white`, have one role.
    roles = zip(game.seat_spaces(), [""] * len(kinds) if game.takes_turns else kinds, strict=True)
    if isinstance(game, SpielGame):
        perfect = game.takes_turns and not game.hides_information
    else:
        perfect = not (why_moves_are_hidden(game, seed) or has_chance(game, seed))
    return Sides(of_seat, _numbered(roles), game.takes_turns, perfect, tuple(game.names), solvable)


def _numbered(values: Iterable[object]) -> tuple[int, ...]:
    """For each value, the number of distinct ones before its first appearance."""
    numbers: dict[object, int] = {}
    return tuple(numbers.setdefault(one, len(numbers)) for one in values)


def _by_rewards(sample: RandomPlay) -> tuple[int, ...]:
    """Seats are on one side if they were always paid alike, and not only a constant."""
    varies = np.ptp(sample.rewards, axis=0) > 0
    columns = enumerate(sample.rewards.T + 0.0)  # which makes −0 a plain 0
    return _numbered(one.tobytes() if varies[seat] else seat for seat, one in columns)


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
