"""What the coordinator writes: metrics, policies, its own state, the process list and the summary.

A write that fails while the run goes is reported and passed over, so a full disk stops no training.
"""

import contextlib
import dataclasses
import logging
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..agents.policy.file import Measured
from ..agents.spec import AgentSpec
from ..configs.goals import GOALS
from ..core.errors import BadValueError, RunError, suggest
from ..core.experience import Weights
from ..core.figures import RATING, FigureNames, is_name
from ..core.leaves import check_finite
from ..core.readable import caveats
from ..protocol.codec import ProtocolError
from ..protocol.messages import Assignment, Score
from ..storage.archive import Archive, ArchiveSeries
from ..storage.files import write_json
from ..storage.upgrade import STATE
from .metrics import INFO_PREFIX, MetricsLog, Row
from .policies import Grid, Kept, KeptPolicies
from .pool import Pool
from .provenance import record_start
from .stored_run import StoredRun
from .summary import Summary

_KEPT_STATES = 3
# Scores that the best policy must outlast before a live run plays it on held-out episodes. While
# the scores still rise, that would only take time from the curve.
_STANDING = 3
_CURVE = 5  # scores, below which a run says why it has so few
_log = logging.getLogger(__name__)


class Results:
    """The coordinator's writer of a run folder. It knows the best and the final weights.

    `stored` is what the folder held at this start, and `origin` what the run starts from, by kind.
    """

    def __init__(
        self, stored: StoredRun, agent: AgentSpec, origin: dict[str, Archive] | None = None
    ) -> None:
        self.stored, self.run_id = stored, stored.id
        self.had_checkpoint = stored.had_checkpoint
        self.origin = origin or {}
        self.new_evaluations: deque[dict[str, Any]] = deque()  # lines, until they are taken out
        self._config, self._names = agent.config, FigureNames(agent.config.figure_names)
        sides = agent.env.sides
        self._seatings = sides.count * len(agent.config.evaluation.opponents) if sides else 0
        self.latest: Row | None = stored.latest("evaluation")
        self.grid = Grid(stored.folder.checkpoints / "unscored", agent)
        self.pool = Pool(stored.folder.checkpoints / "pool", agent)
        self.final_weights: Weights | None = None
        self._folder, self._policies = stored.folder, KeptPolicies(stored, agent)
        self._states = ArchiveSeries(stored.folder.states, STATE, self.run_id, _KEPT_STATES)
        self._metrics: MetricsLog | None = None
        self._processes: dict[tuple[str, int], int] = {}
        self._processes_changed = False
        self._scored: tuple[object, ...] | None = None
        self._lines = self._best_stood = 0  # scores of this start, and those since the best's
        self._warned: set[str] = set()

    @property
    def best(self) -> Kept | None:
        return self._policies.best

    @property
    def final_score(self) -> Measured | None:
        return self.final_weights and self._policies.last and self._policies.last.reported

    @property
    def newest_weights(self) -> Weights | None:
        """Those of the last policy, from which a learner without a checkpoint can go on."""
        return self._policies.last and self._policies.last.weights

    def save_state(self, state: dict[str, Any]) -> None:
        with self._passing_over("the run's state"):
            self._states.add(Archive(state, {}))

    def note_start(self, packages: dict[str, str]) -> None:
        with self._passing_over("the versions and the command"):
            origin = {kind: archive.facts for kind, archive in self.origin.items()}
            record_start(self._folder.provenance, origin, packages)

    def note_process(self, role: str, index: int, pid: int) -> None:
        """Notes a role's pid for `write_processes`, which writes a burst of them at once."""
        if self._processes.get((role, index)) != pid:
            self._processes[role, index], self._processes_changed = pid, True
            _log.debug("%s %d has pid %d", role, index, pid)

    def write_processes(self) -> None:
        if self._processes_changed:
            self._processes_changed = False
            rows = [{"role": r, "index": i, "pid": p} for (r, i), p in self._processes.items()]
            with self._passing_over("the process list"):
                write_json(self._folder.processes, rows)

    def write_metrics(self, kind: str, row: Row, histograms: Row | None = None) -> None:
        with self._passing_over("metrics"):
            self._metrics = self._metrics or MetricsLog(self._folder)
            self._metrics.write(kind, row, histograms)

    def add_grid_weights(self, weights: Weights) -> None:
        with self._passing_over("the weights that wait for their score"):
            self.grid.add(_checked(weights))

    def assignment(self, stop_reason: str | None) -> Assignment | None:
        """The next weights to score: the grid's, then the final ones, and then the best."""
        if self.grid.queue:
            return Assignment(weights=self.grid.queue[0].weights)
        final, stop = self.final_weights, self._config.stop
        if final and (self.final_score is None or self.grid.due(final.env_steps)):
            goals = any(getattr(stop, goal) is not None for goal in GOALS)
            return Assignment(weights=final, final=True, fresh=goals or stop_reason == "callback")
        chosen = final is not None or self._policies.is_confirmed
        standing = self._best_stood >= _STANDING and not stop_reason
        if (chosen or standing) and self.best and self.best.reported is None:
            return Assignment(weights=self.best.weights, held_out=True)
        return None

    def add_score(self, score: Score, seconds: float) -> None:
        weights = _checked(score.weights)
        identity = weights.version, weights.env_steps, score.final, score.held_out
        measured = Measured(score.mean_return, score.metric, score.standard_error)
        if score.held_out:
            self._policies.report_best(weights.version, measured)
        elif identity != self._scored:  # or it was sent again
            self._scored = identity
            self._policies.offer_best(candidate := Kept(weights, measured), score.confirmed)
            self._best_stood = 0 if self.best is candidate else self._best_stood + 1
            if score.final or self.final_weights is None:  # so a killed run leaves a recent policy
                self._policies.offer_last(Kept(weights, measured, measured))
            with self._passing_over("the pool of opponents"):
                self.pool.add(weights, score.mean_return, score.info.get(RATING, 0.0))
            self._warn_about(score)
            self._add_lines(score, seconds)
        with self._passing_over("a policy"):
            self._policies.write()

    def _warn_about(self, score: Score) -> None:
        if (wanted := self._config.evaluation.metric) and score.metric is None:
            advice = " Give it in every episode, as False for a failure."
            if wanted not in (had := score.info):
                advice = suggest(wanted, had) or f" It had {', '.join(had) or 'no number'}."
            self._warn_once(
                "metric",
                f"evaluation.metric: the last info of some episodes had no {wanted}, so such "
                f"scores rank last, and stop nothing.{advice}",
            )
        if score.cut:
            self._warn_once(
                "cuts",
                f"evaluation cut {score.cut} of {score.episodes} episodes that did not end "
                "(evaluation.max_steps or time_limit)",
            )
        for topic, text in caveats(score.episodes, score.distinct, score.in_order, self._seatings):
            self._warn_once(topic, f"evaluation: {text}")

    def _add_lines(self, score: Score, seconds: float) -> None:
        """One line, or on a grid one for each multiple that the score stands for."""
        weights, grid, lines = score.weights, self.grid, 1
        row = {
            "seconds": round(seconds, 3),
            "env_steps": weights.env_steps,
            "updates": weights.version.updates,
            "eval_return": score.mean_return,
            "eval_standard_error": score.standard_error,
            "eval_episodes": score.episodes,
            "distinct_episodes": score.distinct,
            "cut_episodes": score.cut,
            "first_q": score.first_q,
            "discounted_return": score.discounted_return,
        }
        row = {name: one for name, one in row.items() if one is not None}
        for name in filter(self._names.admits, filter(is_name, score.info)):
            row[INFO_PREFIX + name] = score.info[name]
        if score.final:
            lines = max(1, grid.due(weights.env_steps))
            grid.cover(weights.env_steps)
        elif grid.first_is(weights):
            lines = grid.queue[0].multiples
            with self._passing_over("the weights that wait for their score"):
                grid.drop_first()
        for _ in range(lines):
            self.write_metrics("evaluation", row)
            self.new_evaluations.append({"kind": "evaluation"} | row)
        self.latest, self._lines = row, self._lines + lines

    def add_final_weights(self, weights: Weights) -> None:
        """Newer ones stand, if the learner has come back from an older checkpoint."""
        last = self._policies.offer_last(Kept(_checked(weights)))
        self.final_weights = dataclasses.replace(last.weights, env_steps=weights.env_steps)
        with self._passing_over("a policy"):
            self._policies.write()

    def recall_final_weights(self) -> bool:
        """For a run that had stopped before this process started. False if their file is lost."""
        if self._policies.found_last:
            self.final_weights = self.newest_weights
        return self._policies.found_last

    def _explain_short_curve(self, env_steps: int) -> None:
        """Says why a run's first start has made only a few scores."""
        every = self._config.evaluation.every
        possible = env_steps // every
        if possible < 2 and self._lines < 3:
            cause = f"it was too short for more with evaluation.every={every}"
        elif self._lines < min(_CURVE, possible) and not self.grid.every:
            cause = (
                "its evaluations take long, and the evaluator rests after each. For more, set "
                "evaluation.schedule=grid, or lower evaluation.episodes or evaluation.time_limit"
            )
        else:
            return
        scores = "1 score" if self._lines == 1 else f"{self._lines} scores"
        _log.info("the run's curve has only %s: %s", scores, cause)

    def conclude(
        self, progress: Row, stop_reason: str, error: str | None, histograms: Row | None = None
    ) -> Summary:
        self.write_metrics("progress", progress, histograms)
        if self.final_weights and not (self.best and self.best.score):  # it had no evaluation
            self._policies.offer_best(Kept(self.final_weights))
        if stop_reason not in (*GOALS, "callback", "failed") and not self.stored.progress:
            self._explain_short_curve(int(progress["env_steps"]))
        summary = Summary.at(
            progress,
            self.best and self.best.reported,
            self.final_score,
            run_dir=self._folder.path,
            held_out=True,
            stop_reason=stop_reason,
            error=error,
        )
        try:
            self._policies.write()
            write_json(self._folder.summary, summary.as_stored())
        except OSError as problem:
            cause = f"{error}\n" if error else ""
            raise RunError(
                f"{cause}could not write the results; earlier ones stand: {problem}"
            ) from None
        return summary

    def close(self) -> None:
        self._states.close()
        if self._metrics:
            with self._passing_over("metrics"):
                self._metrics.close()

    @contextlib.contextmanager
    def _passing_over(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warning = f"could not write {what}, and goes on without what it cannot write: {error}"
            self._warn_once("writing", warning)

    def _warn_once(self, topic: str, warning: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("%s", warning)


def _checked(weights: Weights) -> Weights:
    try:
        for name, array in weights.arrays.items():
            check_finite(f"weight {name}", array)
    except BadValueError as error:
        raise ProtocolError(str(error)) from None
    return weights
