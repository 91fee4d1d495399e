"""Players who leave a game before it ends: those who are away for a while, or are truncated."""

import dataclasses

import numpy as np

from ...core.experience import allocate, observation_columns
from ...core.spec import AWAY, MASK, EnvSpec
from ...core.trees import Tree
from ..batched import Step
from .game import LEFT, TERMINATED, TRUNCATED


class Absences:
    """Turns absences in a batch of games into rows from which any algorithm learns right values.

    With VDN it holds nobody, since the team's return goes on through the other players.
    """

    def __init__(self, spec: EnvSpec, games: int) -> None:
        self._spec = spec
        # Where players are known to come back, even one that was terminated may.
        self._waiting = [] if spec.vdn else [LEFT, TERMINATED] if spec.has(AWAY) else [LEFT]
        columns = observation_columns(spec)
        self._latest = allocate({one.name: columns[one.name] for one in spec.game_leaves}, games)
        self._actions = np.zeros((games, spec.players, len(spec.action_space.sizes)), np.int64)
        self._steps_away = np.zeros((games, spec.players), AWAY.dtype)

    def away(self, games: np.ndarray) -> np.ndarray:
        """`[batch, player]`: who was away in the last row."""
        return self._steps_away[games] > 0

    def note_actions(self, games: np.ndarray, actions: Tree) -> None:
        leaves = [leaf for leaf in self._spec.action_space.leaves if leaf.sizes]
        if leaves:
            shape = len(games), self._spec.players
            choices = [leaf.of(actions).reshape(*shape, leaf.dimensions) for leaf in leaves]
            self._actions[games] = np.concatenate(choices, -1)

    def hold(self, step: Step, status: np.ndarray) -> None:
        """Keeps each player who is away at its last observation and action, in place.

        Values then flow back through the absence, to the action with which the player left.
        """
        games, observation = step.envs, step.observation
        away = np.isin(status, self._waiting)
        self._steps_away[games] = observation[AWAY.name] = (self._steps_away[games] + 1) * away
        for name, latest in self._latest.items():
            if away.any():
                observation[name][away] = latest[games][away]
            latest[games] = observation[name]
        if away.any():
            space, (rows, seats) = self._spec.action_space, np.nonzero(away)
            flags = space.offsets + self._actions[games[rows], seats] if space.flags else 0
            observation[MASK][rows[:, None], seats[:, None], flags] = True

    def end_truncated(
        self, step: Step, status: np.ndarray, splits: bool
    ) -> tuple[Step, Step | None]:
        """Takes out the players who were truncated while their games go on.

        An item bootstraps from one row for all its players. So with `splits`, the episode that is
        learned from is truncated for all, and a new one starts from the same row without those
        players. Returns the step to give now, and any to give next.
        """
        cut = (status == TRUNCATED) & ~step.last[:, None]
        games = cut.any(1)
        if not games.any():
            return step, None
        final = dataclasses.replace(step, last=games, goes_on=True, repeats=True).select(games)
        step.observation[MASK][cut] = False
        for leaf in self._spec.game_leaves:
            step.observation[leaf.name][cut] = leaf.blank
        if not splits:
            return step, None
        team_reward = np.where(games, 0, step.learned_reward)  # the final rows have it
        changes = {"first": step.first | games, "resumed": games, "team_reward": team_reward}
        return final, dataclasses.replace(step, **changes)
