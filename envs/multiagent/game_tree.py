"""Unfolds a small OpenSpiel game into all that can happen in it, for a policy's exact NashConv."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .spiel import SpielGame
from .teams import Game

NOT_MOVING = -1
_CHANCE = -1  # OpenSpiel's `PlayerId`
_MOST_BRANCHES = 100_000  # with two players. It takes about a second to go through them.
_PYTHON_SLOWDOWN = 10  # of a game that is not written in C++
_MOST_HISTORIES = 1e11  # beyond which a game is not expected to have few enough positions
_MOST_MOVES = 200
_MOST_BYTES = 2**25  # of distinct observations
_PLAYOUTS = 200

Options = dict[int, list[int]]  # the legal actions of each who moves, which may be chance
Branches = Iterator[tuple[tuple[int, ...], Any]]  # an action for each of those, and the next state


class UnsolvableError(Exception):
    """The game is too large for an exact NashConv, or would give a wrong one."""


class Situations(NamedTuple):
    """Each distinct input that a policy can get in a game. Arrays are `[situation, ...]`."""

    seats: np.ndarray
    observations: np.ndarray
    masks: np.ndarray


class Level(NamedTuple):
    """The positions after some number of moves, and the branches from them to the next level."""

    returns: np.ndarray  # [position, player], and 0 where the game goes on
    parents: np.ndarray  # [branch]
    children: np.ndarray  # [branch], among the next level's positions
    chances: np.ndarray  # [branch], and 1 where players move
    moves: np.ndarray  # [branch, player] places in the flattened masks, or `NOT_MOVING`


@dataclass(frozen=True)
class Positions:
    """A game of perfect information, in which the histories that reach one position are merged."""

    situations: Situations
    levels: list[Level]


@dataclass(frozen=True)
class InformationStates:
    """A game of hidden information and perfect recall, as OpenSpiel's best response needs it."""

    situations: Situations
    game: Any  # OpenSpiel's, with turns
    situation_of: dict[str, int]  # each of that game's information states


def is_solvable(game: Game) -> bool:
    """Whether a policy's exact NashConv can be had, in about a second at most."""
    try:
        unfold(game)
    except UnsolvableError:
        return False
    return True


def unfold(game: Game) -> Positions | InformationStates:
    """Goes through the whole game. Raises UnsolvableError, and does so quickly for a huge one."""
    if not isinstance(game, SpielGame):
        raise UnsolvableError("it is not OpenSpiel's")
    if game.config.max_episode_steps or game.draws_chance:
        raise UnsolvableError("its tree does not show all that decides a game")
    import pyspiel

    spiel: Any = pyspiel
    walk = _Walk(game)
    try:
        if not game.hides_information:
            _estimate_size(game.game, _MOST_HISTORIES)
            levels = list(_levels(walk))
            return Positions(walk.situations(), levels)
        if not game.game.get_type().provides_information_state_string:
            raise UnsolvableError("it does not name its information states")
        _estimate_size(game.game, 2 * walk.branches_left)
        found = _information_states(walk, game.takes_turns)
    except spiel.SpielError as error:
        raise UnsolvableError(str(error)) from None
    in_turns = game.game if game.takes_turns else spiel.convert_to_turn_based(game.game)
    return InformationStates(walk.situations(), in_turns, found)


class _Walk:
    """Steps through a game's states within the limits, and numbers the situations that it meets."""

    def __init__(self, game: SpielGame) -> None:
        self.root, self.players = game.game.new_initial_state(), game.game.num_players()
        self.actions = game.game.num_distinct_actions()
        slowdown = _PYTHON_SLOWDOWN if hasattr(game.game, "make_py_observer") else 1
        self.branches_left = 2 * _MOST_BRANCHES // (max(2, self.players) * slowdown)
        self._observer, self._leaf = game.observer, game.player_spec.leaves[0]
        self._numbers: dict[tuple[int, bytes, tuple[int, ...]], int] = {}

    def branches(self, state: Any, options: Options) -> Branches:
        """Counts a state's branches at once, and follows them when they are asked for."""
        if not (legal := options.values()):
            return iter(())
        self.branches_left -= math.prod(map(len, legal))
        if self.branches_left < 0:
            raise UnsolvableError("it is too large")
        return ((actions, _after(state, actions)) for actions in itertools.product(*legal))

    def situation(self, state: Any, seat: int, legal: Sequence[int]) -> int:
        self._observer.set_from(state, seat)
        seen = np.asarray(self._observer.tensor, self._leaf.numpy_dtype).tobytes()
        if len(self._numbers) * (len(seen) + self.actions) > _MOST_BYTES:
            raise UnsolvableError("its observations are too large")
        return self._numbers.setdefault((seat, seen, tuple(legal)), len(self._numbers))

    def situations(self) -> Situations:
        seats, seen, legal = zip(*self._numbers, strict=True)
        masks = np.zeros((len(seats), self.actions), bool)
        for mask, actions in zip(masks, legal, strict=True):
            mask[list(actions)] = True
        observations = np.frombuffer(bytearray().join(seen), self._leaf.numpy_dtype)
        return Situations(np.array(seats), observations.reshape(-1, *self._leaf.shape), masks)


def _options(state: Any) -> Options:
    if state.is_terminal():
        return {}
    seats = range(state.num_players()) if state.is_simultaneous_node() else [state.current_player()]
    options = {
        seat: [one for one, _ in state.chance_outcomes()]
        if seat == _CHANCE
        else state.legal_actions(seat)
        for seat in seats
    }
    if not all(options.values()):
        raise UnsolvableError("a player has no legal action")
    if state.move_number() > _MOST_MOVES:
        raise UnsolvableError("it is too long")
    return options


def _after(state: Any, actions: Sequence[int]) -> Any:
    if not state.is_simultaneous_node():
        return state.child(actions[0])
    (child := state.clone()).apply_actions(actions)
    return child


def _draw(options: Options, rng: random.Random) -> tuple[int, ...]:
    return tuple(map(rng.choice, options.values()))


def _estimate_size(game: Any, limit: float) -> None:
    """Refuses a game with more histories than the limit, by Knuth's estimate from random play."""
    rng, total = random.Random(0), 0
    for _ in range(_PLAYOUTS):
        state, width = game.new_initial_state(), 1
        while options := _options(state):
            width *= math.prod(map(len, options.values()))
            if (total := total + width) > limit * _PLAYOUTS:
                raise UnsolvableError("it is too large")
            state = _after(state, _draw(options, rng))


class _Position(NamedTuple):
    """What two histories of one length must share to be merged."""

    text: str
    turns: int  # a game's time limit may count these, and not chance events
    returns: tuple[float, ...]
    movers: tuple[int, ...]
    situations: tuple[int, ...]  # of the players among those


def _position(walk: _Walk, state: Any) -> _Position:
    options = _options(state)
    seen = [walk.situation(state, *pair) for pair in options.items() if pair[0] != _CHANCE]
    turns = sum(one.player != _CHANCE for one in state.full_history())
    return _Position(str(state), turns, tuple(state.returns()), tuple(options), tuple(seen))


def _levels(walk: _Walk) -> Iterator[Level]:
    """The game's levels, from its start. Each position is followed from one of its histories.

    A rule against repetition makes that wrong, so random games check that they get where it says.
    """
    root = walk.root
    states = {_position(walk, root): (root, walk.branches(root, _options(root)))}
    rng, playouts = random.Random(0), [(0, root)] * _PLAYOUTS
    while states:
        numbers: dict[_Position, int] = {}
        following, child_of, chances, moves = {}, {}, [], []
        for parent, (position, (state, branches)) in enumerate(states.items()):
            odds = dict(state.chance_outcomes()) if state.is_chance_node() else {}
            for actions, child in branches:
                if (reached := _position(walk, child)) not in following:
                    following[reached] = child, walk.branches(child, _options(child))
                child_of[parent, actions] = numbers.setdefault(reached, len(numbers))
                chances.append(odds.get(actions[0], 1.0))
                moves.append(places := [NOT_MOVING] * walk.players)
                for index, situation in enumerate(position.situations):
                    places[position.movers[index]] = situation * walk.actions + actions[index]
        before, playouts = playouts, []
        for parent, state in before:
            if options := _options(state):
                state = _after(state, actions := _draw(options, rng))
                if numbers.get(_position(walk, state)) != (child := child_of[parent, actions]):
                    raise UnsolvableError("what follows a position depends on the way to it")
                playouts.append((child, state))
        yield Level(
            np.array([[0.0] * walk.players if one.movers else one.returns for one in states]),
            np.array([parent for parent, _ in child_of], int),
            np.array(list(child_of.values()), int),
            np.array(chances),
            np.array(moves, int).reshape(-1, walk.players),
        )
        states = following


def _information_states(walk: _Walk, takes_turns: bool) -> dict[str, int]:
    """The situation in each information state. It checks what OpenSpiel's `nash_conv` assumes."""
    found: dict[str, tuple[int, object]] = {}

    def visit(state: Any, last_moves: dict[int, object], earned: list[float]) -> None:
        options, names = _options(state), {}
        if _CHANCE not in options:
            earned = [sum(pair) for pair in zip(earned, state.rewards(), strict=True)]
            for seat, legal in options.items():
                turn = "" if takes_turns else f"Current player: {seat}\n"  # once it has turns
                name = names[seat] = turn + state.information_state_string(seat)
                known = walk.situation(state, seat, legal), last_moves.get(seat)
                if found.setdefault(name, known) != known:
                    raise UnsolvableError("an information state lacks what its player has seen")
        if not options and math.dist(earned, state.returns()) > 1e-9:
            raise UnsolvableError("its rewards do not add up to its returns")
        for actions, child in walk.branches(state, options):
            made = {seat: (names[seat], one) for seat, one in zip(names, actions, strict=False)}
            visit(child, last_moves | made, earned)

    visit(walk.root, {}, [0.0] * walk.players)
    return {name: situation for name, (situation, _) in found.items()}
