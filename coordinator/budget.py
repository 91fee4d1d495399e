"""How far actors may go: to their shares of `stop.env_steps`, and to the grid's next multiple."""

import dataclasses
import functools
import logging
import sys

from ..configs.schema import Config
from ..core.experience import Weights
from ..tracking.results import Results
from .roster import Member, Roster

_MAX_GRANT_PER_ENV = 256
_log = logging.getLogger(__name__)


class Budget:
    """Grants environment steps. On a grid, actors pause at each multiple until it has its weights.

    With `launched`, a role that scores is sure to come. With `rollouts`, actors may have to wait
    for one another at the end of each round.
    """

    def __init__(
        self, config: Config, roster: Roster, results: Results, launched: bool, rollouts: bool
    ) -> None:
        self._config, self._roster, self._results = config, roster, results
        self._grid, self._launched = results.grid, launched
        agent, actors = config.agent, config.actors
        waits = rollouts and agent.rollout_mode != "free" and actors.count > 1
        self._round_steps = waits * actors.count * actors.envs * agent.rollout_length
        self._warn_once = functools.cache(_log.warning)

    @property
    def waits_for_scores(self) -> bool:
        """Whether the grid's queue is full. Nobody waits for an evaluator that never came."""
        scorer = f"{self._config.scoring_role}-0"
        return self._grid.is_full and (self._launched or self._roster.starts[scorer] > 0)

    def take_weights(self, weights: Weights) -> None:
        """Queues the weights for the multiple that is due."""
        env_steps = self._roster.env_steps
        if self.waits_for_scores or not self._grid.is_full:
            self._results.add_grid_weights(dataclasses.replace(weights, env_steps=env_steps))
            return
        self._grid.cover(env_steps)
        self._warn_once("no evaluator has joined, so the grid goes without scores until one does")

    def grant(self, actor: Member, env_steps: int) -> int:
        """Gives an actor that has taken `env_steps` more, and returns the total that it may reach.

        Shares shrink toward the budget's end, so that all actors reach it together.
        """
        actor.counters["env_steps"] = max(env_steps, actor.env_steps)
        if env_steps < actor.allowed_steps:  # the last grant did not reach it
            return actor.allowed_steps
        roster, actors, grid = self._roster, self._config.actors, self._grid
        actor.moved_at, taken = roster.clock(), roster.env_steps
        # One that is stuck in its environment still beats, but must not hold the run's end.
        since = actor.moved_at - self._config.cluster.timeout / 2
        working = [m for m in roster.members_of("actor") if m.present and m.moved_at >= since]
        promised = sum(max(0, m.allowed_steps - m.env_steps) for m in working)
        untaken = (self._config.stop.env_steps or sys.maxsize) - taken
        left = untaken - promised
        # An actor that waits for the round's end cannot use what it was promised. So the last
        # round's steps go out one at a time, and nobody waits for those of another.
        if self._round_steps and left <= 0 < untaken:
            left = 1
        share = (left - self._round_steps) // (2 * actors.count)
        share = min(max(share, actors.envs), _MAX_GRANT_PER_ENV * actors.envs)
        if grid.every and grid.next_multiple:
            # Small shares bound how far the others get past it, with no wait for a slow one.
            ahead = grid.next_multiple - taken
            most = max(actors.envs, min(ahead // 2, grid.every // 8) // actors.count)
            share = 0 if ahead <= 0 or self.waits_for_scores else min(share, most)
        actor.allowed_steps = env_steps + max(0, min(left, share))
        return actor.allowed_steps
