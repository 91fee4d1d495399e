"""The evaluator role: plays the newest weights and reports each score with their version."""

import time
from typing import TYPE_CHECKING

from ...configs.goals import goal_reached, shortfalls
from ...configs.schema import Config
from ...core import seeds
from ...core.experience import Weights
from ...core.machine import usable_cpus
from ...core.stopwatch import WAITING, Stopwatch
from ...envs.batched import BatchedEnvs
from ...protocol.membership import Membership
from ...protocol.messages import Score
from ...protocol.weights import WeightsReader
from .allowance import Allowance
from .episodes import Scores
from .rounds import Stepwise
from .scoring import play_episodes
from .value_estimates import ValueEstimates

if TYPE_CHECKING:
    from ...agents.runner import PolicyRunner

_MAX_MOVES = 16  # in one step
_LEAST_OWN_CPU = 0.25  # of an evaluation's time. With less, the simulator runs elsewhere.


class Scorer:
    """Scores weights on the run's evaluation episodes."""

    def __init__(
        self, config: Config, envs: BatchedEnvs, runner: "PolicyRunner", lease: int
    ) -> None:
        self._config, self._envs, self._runner = config, envs, runner
        self._seed = seeds.evaluation_seed(config.seed)
        # Past the usual seeds, and past those of an evaluator that went before.
        self._fresh_seed = self._seed + 2**20 * (1 + lease % 128)
        self._has_confirmed = False

    def score(self, weights: Weights, incarnation: str, final: bool) -> Stepwise[Score]:
        """Plays them. A score that meets a stop rule gives way to a fresh one, unless it is
        the final one of a run that has met its goal."""
        self._runner.load(weights.arrays, weights.version.updates)
        estimates = ValueEstimates(self._config.agent)
        episodes = yield from self._play(self._config.evaluation.episodes, self._seed, estimates)
        confirmed = False
        if self._meets_goal(episodes) and not (final and self._has_confirmed):
            seed, count = self._fresh_seed, self._config.evaluation.confirmation_episodes
            self._fresh_seed += count + self._envs.count
            episodes = yield from self._play(count, seed, estimates)
            confirmed = self._meets_goal(episodes)
            self._has_confirmed |= confirmed
        return Score(
            incarnation=incarnation,
            weights=weights,
            mean_return=episodes.mean_return,
            episodes=len(episodes.returns),
            cut=int(episodes.cut.sum()),
            confirmed=confirmed,
            final=final,
            info=episodes.mean_info,
            metric=episodes.mean_over_all(self._config.evaluation.metric),
            **estimates.means(),
        )

    def _meets_goal(self, episodes: Scores) -> bool:
        metric = episodes.mean_over_all(self._config.evaluation.metric)
        return goal_reached(self._config, episodes.mean_return, metric) is not None

    def _play(self, count: int, seed: int, estimates: ValueEstimates) -> Stepwise[Scores]:
        options = self._config.evaluation
        return play_episodes(
            self._envs,
            self._runner,
            count,
            seed,
            options.epsilon,
            options.max_steps,
            options.time_limit,
            estimates=estimates,
            wanted=self._config.figure_names,
        )


class Evaluator:
    """Scores the learner's weights while the run goes, and then the last ones, which the
    coordinator holds."""

    def __init__(
        self,
        config: Config,
        scorer: Scorer,
        membership: Membership,
        learner: WeightsReader,
        coordinator: WeightsReader,
    ) -> None:
        self._config, self._every = config, config.evaluation.every
        share, inline = config.evaluation.cpu_share, membership.transport.run_servers
        # A job may give it one CPU, which it then takes from nobody.
        cpus = (share or 0) * max(2, usable_cpus())
        self._allowance = Allowance(cpus, shortfalls(config, 0, 0)) if cpus and not inline else None
        self._scorer, self._membership = scorer, membership
        self._source, self._coordinator = learner, coordinator
        self._work: Stepwise[Score] | None = None
        self._due = self._every
        self._played = self._played_before = 0
        self._cpu_seconds = 0.0  # of all its playing
        self._watch = Stopwatch("playing")

    @property
    def final(self) -> bool:
        """Whether the run is stopping, so that only its last weights are left to score."""
        return self._membership.orders.phase == "stopping"

    def fetch(self) -> bool:
        """Asks for weights if a score is due, without waiting. Returns whether it has some."""
        if self._work is None and self._membership.orders.env_steps >= self._due:
            self._start(0)
        return self._work is not None

    def step(self, timeout: float) -> None:
        """Plays some moves, or waits up to `timeout` for weights to be due."""
        if self.final and self._source is not self._coordinator:
            self._source, self._work = self._coordinator, None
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
            self._report(score)

    def counters(self) -> dict[str, float]:
        return self._watch.counters() | {"played_steps": self._played}

    def _report(self, score: Score) -> None:
        rest = self._every
        if self._allowance:
            self._allowance.note(shortfalls(self._config, score.mean_return, score.metric))
        least = _LEAST_OWN_CPU * self._watch.seconds["playing"]
        paid = self._allowance and self._cpu_seconds >= least
        if not paid or self._config.env.single_copy:
            # Resting for as many steps as it played keeps it from starving the actors.
            rest = max(rest, self._played - self._played_before)
        self._due, self._work = score.weights.env_steps + rest, None
        self._membership.report(score)

    def _start(self, timeout: float) -> None:
        final = self._source is self._coordinator
        if final or not self._allowance or self._allowance.allows:
            self._source.ask(0 if final else self._due)
        weights = self._source.collect(timeout)
        if weights is None:
            time.sleep(timeout)
            return
        self._played_before = self._played
        self._work = self._scorer.score(weights, self._membership.incarnation, final)
