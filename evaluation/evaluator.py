"""The evaluator role: plays the newest weights and reports each score with their version."""

import functools
import math
import time
from typing import TYPE_CHECKING

import numpy as np

from ..configs.goals import goal_reached, shortfalls
from ..configs.schema import Config
from ..core import seeds
from ..core.experience import Arrays
from ..envs.batched import BatchedEnvs
from ..envs.multiagent.tables import Tables
from ..processes.machine import usable_cpus
from ..processes.stopwatch import WAITING, Stopwatch
from ..protocol.messages import Assignment, Done, GetAssignment, Rivals, Score
from ..protocol.sockets import Client
from ..roles.place import Place
from .players import AgentPlayer
from .referee import Referee
from .rounds import Stepwise
from .scoring import Dealer, Evaluation

if TYPE_CHECKING:
    from ..agents.policy.runner import PolicyRunner

# After the usual seeds come ranges for each lease's confirmations, and then two more.
_SEED_RANGE, _LEASES = 2**20, 128
_HELD_OUT, _FRESH = _LEASES + 16, _LEASES + 17
_ANSWER_SECONDS = 1.0
_MAX_MOVES = 16  # in one step
_LEAST_OWN_CPU = 0.25  # of an evaluation's time. With less, the simulator runs elsewhere.
_SAVED_SECONDS = 10.0  # of allowance that it starts with, and can save up
_NEAR = 0.7  # of the way from the worst score to the goal
_NEAR_FACTOR = 4


class Scorer:
    """Scores weights on the run's evaluation episodes. `pool` and `files` are a `Referee`'s."""

    def __init__(
        self,
        config: Config,
        envs: BatchedEnvs,
        runner: "PolicyRunner",
        lease: int,
        pool: Client | Rivals | None = None,
        files: Arrays | None = None,
    ) -> None:
        self._config, self._runner, options = config, runner, config.evaluation
        limits = options.max_steps, options.time_limit
        if isinstance(envs, Tables):
            self._dealer = Referee(config, envs, runner, options.epsilon, limits, pool, files)
        else:
            seat = functools.partial(AgentPlayer, runner=runner, epsilon=options.epsilon)
            self._dealer = Dealer(envs, seat, *limits, not options.epsilon)
        self._seed = seeds.evaluation_seed(config.seed)
        # Past the usual seeds, and past those of an evaluator that went before.
        self._confirming_seed = self._seed + _SEED_RANGE * (1 + lease % _LEASES)
        self._has_confirmed = False

    def carry_out(self, assignment: Assignment, incarnation: str) -> Stepwise[Score]:
        """Plays its weights. A score for the curve that meets a goal gives way to a fresh one."""
        weights, options = assignment.weights, self._config.evaluation
        self._runner.load(weights.arrays, weights.version.updates)
        apart = _HELD_OUT if assignment.held_out else _FRESH if assignment.fresh else 0
        play = functools.partial(self._dealer.score, wanted=self._config.figure_names)
        episodes = yield from play(options.episodes, self._seed + _SEED_RANGE * apart)
        can_stop = not (assignment.final or assignment.held_out or self._has_confirmed)
        confirmed = False
        if can_stop and self._meets_goal(episodes):
            seed, count = self._confirming_seed, options.confirmation_episodes
            self._confirming_seed += count + self._dealer.envs.count
            episodes = yield from play(count, seed)
            confirmed = self._has_confirmed = self._meets_goal(episodes)
        return Score(
            incarnation=incarnation,
            weights=weights,
            mean_return=episodes.mean_return,
            standard_error=episodes.standard_error(),
            episodes=len(episodes.returns),
            distinct=episodes.distinct,
            in_order=episodes.in_order,
            cut=int(episodes.cut.sum()),
            confirmed=confirmed,
            final=assignment.final,
            held_out=assignment.held_out,
            info=episodes.mean_info,
            metric=episodes.mean_over_all(options.metric),
            **{name: float(np.nanmean(one)) for name, one in episodes.estimates.items()},
        )

    def _meets_goal(self, episodes: Evaluation) -> bool:
        metric = episodes.mean_over_all(self._config.evaluation.metric)
        return goal_reached(self._config, episodes.mean_return, metric) is not None


class Allowance:
    """CPU seconds that accrue at `cpus` a second, and faster while the goal is near.

    An evaluation may begin when there is no debt, and is never cut short. `first` has the
    shortfalls of a score of 0, which stands in for a bad one where even the first was good.
    """

    def __init__(self, cpus: float, first: dict[str, float]) -> None:
        self._cpus = self._rate = cpus
        self._at = time.monotonic()
        self._seconds = _SAVED_SECONDS * cpus
        self._worst = {goal: abs(shortfall) for goal, shortfall in first.items()}

    @property
    def allows(self) -> bool:
        self.spend(0)
        return self._seconds >= 0

    def spend(self, seconds: float) -> None:
        now = time.monotonic()
        earned, self._at = (now - self._at) * self._rate, now
        self._seconds = min(self._seconds + earned - seconds, _SAVED_SECONDS * self._cpus)

    def note(self, shortfalls: dict[str, float]) -> None:
        """Takes by how much the newest score falls short of each of the run's goals."""
        self.spend(0)
        near = False
        for goal, shortfall in shortfalls.items():
            worst = self._worst[goal] = max(shortfall, self._worst.get(goal, -math.inf))
            near |= shortfall <= (1 - _NEAR) * worst
        self._rate = self._cpus * (_NEAR_FACTOR if near else 1)


class Evaluator:
    """Scores what the coordinator assigns: the grid's weights, the final ones and the best.

    Under the `budget` schedule it also fetches the learner's newest, as often as it can afford.
    """

    def __init__(self, place: Place, scorer: Scorer) -> None:
        self._config = config = place.config
        self._scorer, self._membership, self._learner = scorer, place.member, place.read_weights()
        self._coordinator = place.ask_coordinator()
        self._every, self._on_grid = config.evaluation.every, config.evaluation.schedule == "grid"
        share = config.evaluation.cpu_share if place.timed and not self._on_grid else None
        # A job may give it one CPU, which it then takes from nobody.
        cpus = share and share * max(2, usable_cpus())
        self._allowance = Allowance(cpus, shortfalls(config, 0, 0)) if cpus else None
        self._work: Stepwise[Score] | None = None
        self._assigned = False
        self._due = self._every
        self._played = self._charged = 0  # steps, and those that it has rested for
        self._cpu_seconds = 0.0  # of all its playing
        self._watch = Stopwatch("playing")

    @property
    def final(self) -> bool:
        """Whether the run is stopping, so that only assignments are left to score."""
        return self._membership.orders.phase == "stopping"

    def fetch(self) -> bool:
        """Asks for weights if a score is due, without waiting. Returns whether it has some."""
        orders = self._membership.orders
        if self._work is None and (orders.assigning or orders.env_steps >= self._due):
            self._start(0)
        return self._work is not None

    def step(self, timeout: float) -> None:
        """Plays some moves, or waits up to `timeout` for weights to be due."""
        if self.final and not self._assigned:
            self._work = None
        if self._work is None:
            self._start(timeout)
            self._watch.lap(WAITING)
            return
        used, began, score = time.process_time(), time.monotonic(), None
        try:
            for _ in range(_MAX_MOVES):
                self._played += next(self._work)
                # An inline run gives no timeout, and must not depend on the clock.
                if timeout and time.monotonic() > began + timeout:
                    break
        except StopIteration as done:
            score = done.value
        used = time.process_time() - used
        self._cpu_seconds += used
        self._watch.lap("playing")
        if self._allowance:
            self._allowance.spend(used)
        if score:
            self._plan_rest(score)
            self._work = None
            self._membership.report(score)

    def counters(self) -> dict[str, float]:
        return self._watch.counters() | {"played_steps": self._played}

    def _plan_rest(self, score: Score) -> None:
        rest, self._charged = self._played - self._charged, self._played
        if self._allowance and not score.held_out:
            self._allowance.note(shortfalls(self._config, score.mean_return, score.metric))
        least = _LEAST_OWN_CPU * self._watch.seconds["playing"]
        # Where its own CPU time is not the cost, resting for as many steps as it has played keeps
        # it from starving the actors.
        if self._allowance and self._cpu_seconds >= least and not self._config.env.single_copy:
            rest = 0
        if self._assigned:
            self._due += rest
        else:
            self._due = score.weights.env_steps + max(self._every, rest)

    def _start(self, timeout: float) -> None:
        affords = self.final or not self._allowance or self._allowance.allows
        assignment = None
        if affords and (self.final or self._membership.orders.assigning):
            assignment = self._ask_coordinator()
        self._assigned = assignment is not None
        if not (assignment or self.final or self._on_grid):
            if affords:
                self._learner.ask(self._due)
            if weights := self._learner.collect(timeout):
                assignment = Assignment(weights=weights)
        if assignment:
            self._work = self._scorer.carry_out(assignment, self._membership.incarnation)
        else:
            time.sleep(timeout)

    def _ask_coordinator(self) -> Assignment | None:
        """It waits for the answer: an actor that also evaluates would go on for a whole episode."""
        if not self._coordinator.busy:
            self._coordinator.send(GetAssignment())
        reply = self._coordinator.receive((Assignment, Done), _ANSWER_SECONDS)
        return reply if isinstance(reply, Assignment) else None
