"""A game with sides as its players live it: each seat is an environment of its own.

A seat's rows are its own moves and nothing else. What the others do between two of them is part of
its environment, and what it is paid meanwhile is the reward of the first. So a move costs one row,
no row shows what another player sees, and any algorithm for one player can learn from them.
"""

from typing import Protocol

import numpy as np

from ...core.experience import allocate, observation_columns
from ...core.figures import Figures
from ...core.leaves import MASK
from ...core.spec import EnvSpec
from ...core.teams import SEAT
from ...core.trees import Tree, at_rows, map_tree
from ..batched import BatchedEnvs, Options, Seeds, Step
from .tables import MOVING, Tables
from .teams import PLAYING, STATUS, TRUNCATED, on_turn


class SeatRows:
    """Turns the rows of `Tables` into those of seats. Seat s of game g is `g * seats + s`.

    `spec` is the agent's.
    """

    def __init__(self, spec: EnvSpec, games: int) -> None:
        self._spec, self._seats, self._shows_seat = spec, spec.seats, spec.has(SEAT)
        columns = observation_columns(spec)
        columns.pop(SEAT.name, None)
        self._latest = allocate(columns, games * spec.seats)  # at each seat's last move
        self._waiting = np.zeros((games, spec.seats), bool)  # for that move's outcome
        self._earned = np.zeros((games, spec.seats))  # since then

    def __call__(self, step: Step, own: np.ndarray, finals: bool = True) -> Step:
        """The rows of the `[batch, seat]` own seats that move now, or with `finals` are done."""
        games, seen = step.envs, step.observation
        waiting = self._waiting[games] & ~step.first[:, None]
        earned = (self._earned[games] + step.reward) * waiting
        moving, cut = seen[MOVING] & own, seen[STATUS] == TRUNCATED
        # One that is out stays open while the game goes on, as it may yet be paid or come back.
        done = waiting & (step.last[:, None] | cut)
        self._waiting[games], self._earned[games] = (waiting | moving) & ~done, earned * ~moving

        rows, seats = where = np.nonzero(moving | done if finals else moving)
        envs, last = games[rows] * self._seats + seats, done[where]
        goes_on = cut[where] | ((seen[STATUS][where] == PLAYING) & ~step.terminated[rows])
        observation = {name: seen[name][where][:, None] for name in self._latest}
        masks = observation[MASK]
        due = on_turn(masks[:, 0], masks.shape[-1] > self._spec.actions)
        observation[MASK] = np.ascontiguousarray(masks[..., : self._spec.actions])
        # Values are known only where a seat moves. So off turn, it bootstraps from its last move.
        stale = np.flatnonzero(last & ~(goes_on & due))
        for name, latest in self._latest.items():
            observation[name][stale] = latest[envs[stale]]
            latest[envs] = observation[name]
        if self._shows_seat:
            observation[SEAT.name] = seats[:, None].astype(SEAT.dtype)
        reward = earned[where][:, None]
        return Step(envs, observation, reward, ~waiting[where], last, last & ~goes_on)


class Opponents(Protocol):
    """Plays the seats that the agent does not."""

    def seat(self, step: Step) -> np.ndarray:
        """Gets every row of the tables. Returns the `[batch, seat]` seats that are the agent's."""
        ...

    def act(self, step: Step, actions: Tree) -> None:
        """Writes its moves into the `[game, seat, ...]` actions of all games."""


class SeatEnvs(BatchedEnvs):
    """The seats that an agent plays at some `tables`, as `count` environments.

    A `Step` covers those that move or end. It plays them all, unless it is given `opponents`.
    """

    def __init__(self, tables: Tables, spec: EnvSpec, count: int) -> None:
        self.count, self.time_limit, self.tables = count, tables.time_limit, tables
        self.set_progress, self.close = tables.set_progress, tables.close
        self.opponents: Opponents | None = None
        self._seats, self._rows = spec.seats, SeatRows(spec, tables.count)
        self._actions = spec.action_space.random(None, (tables.count, spec.seats), None)

    @property
    def cpu_seconds(self) -> float:
        return self.tables.cpu_seconds

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        return self._until_own_rows(self.tables.reset(seed, options))

    def step(self, envs: np.ndarray, actions: Tree) -> Step:
        place_actions(self._actions, envs, actions)
        return self._until_own_rows(self._advance())

    def figures(self, envs: list[int]) -> list[Figures]:
        games = [env // self._seats for env in envs]
        distinct = list(dict.fromkeys(games))
        found = dict(zip(distinct, self.tables.figures(distinct), strict=True))
        return [found[game] for game in games]

    def _advance(self) -> Step:
        if self.opponents:
            self.opponents.act(self._step, self._actions)
        return self.tables.step(self._step.envs, at_rows(self._actions, self._step.envs))

    def _until_own_rows(self, step: Step) -> Step:
        while True:
            self._step = step
            rows = self._rows(step, self.opponents.seat(step) if self.opponents else np.array(True))
            if len(rows.envs):
                return rows
            step = self._advance()


def place_actions(actions: Tree, envs: np.ndarray, own: Tree) -> None:
    """Writes the `[batch, 1, ...]` actions of some seats into those of `[game, seat, ...]`."""

    def place(whole: np.ndarray, part: np.ndarray) -> None:
        whole[np.divmod(envs, whole.shape[1])] = part[:, 0]

    map_tree(place, actions, own)
