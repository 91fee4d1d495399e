"""`qtroupe play`: a person against a policy, in the terminal."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..core import seeds
from ..core.errors import ConfigError, suggest
from ..core.leaves import MASK
from ..core.readable import aligned, readable
from ..core.seats import SeatActions
from ..core.trees import Tree, at_rows
from ..envs.batched import Step, blame_environment
from ..envs.multiagent.seats import place_actions
from ..envs.multiagent.spiel import SpielGame
from ..envs.multiagent.tables import MOVING, Tables
from ..envs.spaces import gymnasium_space
from ..evaluation.contestants import Contestant
from ..evaluation.lineups import Lineup
from ..evaluation.rounds import Round, episode_limit, finish
from .entrants import Entrants

_QUIT = ("q", "quit")
_MOST_VALUES = 10_000  # of an observation that is shown as numbers


class _SpielView:
    """What one player of an OpenSpiel game may see, in the game's own words."""

    def __init__(self, game: SpielGame, seat: int) -> None:
        self._game, self._seat, self._kind = game, seat, game.game.get_type()
        self.shows_moves = self._kind.information.name != "IMPERFECT_INFORMATION"

    def position(self) -> str:
        state, kind = self._game.own_state(), self._kind
        recalls = self._game.hides_information or not kind.provides_observation_string
        if recalls and kind.provides_information_state_string:
            return state.information_state_string(self._seat)
        if kind.provides_observation_string:
            return state.observation_string(self._seat)
        return "" if state.is_terminal() else _as_text(self._game.own_observation(self._seat))

    last_position = position

    def move_name(self, seat: int, move: int) -> str:
        return self._game.own_state().action_to_string(seat, move)


class _ZooView:
    """One player's observation in a PettingZoo game. Only where nothing is hidden, it is the text
    that the game renders, if that has been made with `render_mode="ansi"`."""

    def __init__(self, game: Any, seat: int, hides_nothing: bool, name: str) -> None:
        self._game, self._seat, self._name, self.shows_moves = game, seat, name, hides_nothing
        self.renders = hides_nothing and getattr(game.env, "render_mode", None) == "ansi"

    def position(self) -> str:
        return (
            self.last_position()
            if self.renders
            else _as_text(self._game.own_observation(self._seat))
        )

    def last_position(self) -> str:
        with blame_environment(self._name):
            return str(self._game.render() or "") if self.renders else ""

    def move_name(self, seat: int, move: int) -> str:
        return str(move)


class _Quit(Exception):
    pass


class _Person(Contestant):
    """Whoever types at standard input."""

    def __init__(self, view: _SpielView | _ZooView, actions: SeatActions, seat: int) -> None:
        self._view, self._actions, self._seat = view, actions, seat

    def see(self, step: Step) -> None:
        if (reward := step.reward[0, self._seat]) and not step.last[0]:
            print(f"You get {readable(reward)}.")

    def act(self, step: Step, own: np.ndarray, actions: Tree) -> None:
        seat, start = self._seat, self._actions.own.leaves[0].starts[0]
        if step.observation[MOVING][0, seat]:
            legal = start + np.flatnonzero(self._actions.narrow(step.observation[MASK][0, seat]))
            print(f"\n{self._view.position().rstrip()}")
            names = {move: self._view.move_name(seat, move).strip() for move in legal.tolist()}
            move = self._actions.own.from_env(_ask(names), ())
            place_actions(actions, np.array([seat]), self._actions.from_own(move))


class _Announced(Contestant):
    """Tells a contestant's moves."""

    def __init__(
        self, contestant: Contestant, view: _SpielView | _ZooView, entrants: Entrants
    ) -> None:
        self._contestant, self._view, self._names = contestant, view, entrants.seat_names
        self._seats = [SeatActions(entrants.spec, seat) for seat in range(len(self._names))]

    def act(self, step: Step, own: np.ndarray, actions: Tree) -> None:
        self._contestant.act(step, own, actions)
        for seat in np.flatnonzero(own & step.observation[MOVING]).tolist():
            move = self._view.move_name(seat, self._seats[seat].for_env(at_rows(actions, 0), seat))
            print(f"{self._names[seat]} plays {move}")


def play(entrants: Entrants, seat_name: str) -> None:
    """One game, in which a person has the seat of this number or name, and the policy the rest."""
    request, names, game_id = entrants.host, entrants.seat_names, entrants.host.config.env.id
    if not (sides := entrants.spec.sides):
        raise ConfigError(f"play needs a policy that plays a side, and in {game_id} it is one team")
    seat = _find_seat(seat_name, list(names))
    with entrants.seated(1) as (tables, (entry,)):
        assert isinstance(tables, Tables)
        actions, (game,) = SeatActions(tables.spec, seat), tables.games("play")
        if not actions.own.is_discrete:
            raise ConfigError(
                f"play: a move of {names[seat]} is a {gymnasium_space(actions.own)}, which cannot "
                "be typed. It needs a Discrete action space."
            )
        if isinstance(game, SpielGame):
            view = _SpielView(game, seat)
        else:
            view = _ZooView(game, seat, sides.perfect_information, game_id)
            values = sum(np.prod(leaf.shape) for leaf in tables.spec.leaves)
            if values > _MOST_VALUES and not view.renders:
                raise ConfigError(
                    f"play: an observation of {game_id} has {values:,} values, which a terminal "
                    "cannot show. `qtroupe video` films the policy."
                )
        policy = entry(seeds.generator(request.seed, "moves"))
        # The person moves first, so that no simultaneous move is told too early.
        players = [
            _Person(view, actions, seat),
            _Announced(policy, view, entrants) if view.shows_moves else policy,
        ]
        round_, seating = Round(tables, [request.seed]), 1 * (np.arange(len(names)) != seat)
        lineup = Lineup(round_, tables.spec, players, seating[None], sides.of_seat)
        print(f"You are {names[seat]} in {game_id}. Type a move's number or name, or q to quit.")
        try:
            limit = episode_limit(tables, request.config.evaluation.max_steps)
            (episode,) = finish(round_.play(lineup, limit))
        except _Quit:
            print("You left the game.")
            return
        if position := view.last_position().rstrip():
            print(f"\n{position}")
    (returns,) = lineup.returns
    if episode.cut:
        verdict = "The game was cut (evaluation.max_steps)"
    elif episode.outcomes and (game.is_constant_sum or np.isclose(returns.sum(), 0)):
        outcome = next(name for name, came in episode.outcomes.items() if came)
        verdict = {"won": "You won", "drawn": "It is a draw", "lost": "You lost"}[outcome]
    else:  # where one side may always earn more
        verdict = "The game is over"
    others = [f"{names[one]} {readable(returns[one])}" for one in np.flatnonzero(seating).tolist()]
    print(f"\n{verdict}. Returns: you {readable(returns[seat])}, {', '.join(others)}.")
    print(f"--seed {request.seed} deals this game again.")


def _find_seat(given: str, names: list[str]) -> int:
    numbers = [str(seat) for seat in range(len(names))]
    if given not in numbers + names:
        raise ConfigError(
            f"--seat: the game has no player {given!r}.{suggest(given, names)} Its seats, from 0, "
            f"are {', '.join(names)}."
        )
    return (numbers + names).index(given) % len(names)


def _ask(names: dict[int, str]) -> int:
    """Reads lines until one has the number or the name of one of these moves."""
    listed = (str(move) if name == str(move) else f"{move}: {name}" for move, name in names.items())
    print(f"Legal moves: {', '.join(listed)}")
    while True:
        try:
            typed = input("Your move: ").strip()
        except EOFError:
            print()
            raise _Quit from None
        if not sys.stdin.isatty():  # which would have shown it
            print(typed)
        found = (
            [move for move in names if str(move) == typed]
            or [move for move, name in names.items() if name == typed]
            or [move for move, name in names.items() if name.casefold() == typed.casefold()]
        )
        if typed and len(found) == 1:
            return found[0]
        if typed.casefold() in _QUIT:
            raise _Quit
        problem = "names several moves" if found[1:] else "is no legal move"
        print(f"{typed!r} {problem}. Type a number from the list, or q to quit.")


def _as_text(observation: Any) -> str:
    return "\n".join(_lines(observation))


def _lines(observation: Any) -> Iterator[str]:
    if isinstance(observation, Mapping | tuple):
        pairs = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
        parts = {name: part for name, part in pairs if name != MASK}
        for name, part in parts.items():
            yield from [f"{name}:"] * (len(parts) > 1)
            yield from _lines(part)
    elif board := _board(values := np.asarray(observation)):
        yield from board
    else:
        yield np.array2string(values, 100, 3, suppress_small=True, threshold=_MOST_VALUES)


def _board(values: np.ndarray) -> list[str] | None:
    """A grid of `[row, column, plane]` flags, where it has two planes that never overlap."""
    if values.shape[2:] != (2,) or not np.isin(values, (0, 1)).all() or values.all(-1).any():
        return None
    cells = np.where(values[..., 0], "X", np.where(values[..., 1], "O", ".")).tolist()
    heads = [str(column) for column in range(values.shape[1])]
    return [
        *aligned([heads, *cells], " "),
        "X is your observation's first plane, and O its second.",
    ]
