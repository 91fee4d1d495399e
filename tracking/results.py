"""What the coordinator writes: metrics, policies, its own state, the process list and the summary.

A write that fails while the run goes is reported and passed over, so a full disk stops no training.
"""

import contextlib
import logging
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..agents.spec import AgentSpec
from ..core.archive import Archive, ArchiveSeries
from ..core.errors import BadValueError, RunError, suggest
from ..core.experience import Version, Weights
from ..core.figures import FigureNames, is_name
from ..core.files import write_json
from ..core.spec import check_finite
from ..protocol.codec import ProtocolError
from ..protocol.messages import Score
from .metrics import INFO_PREFIX, MetricsLog, Row
from .policies import Kept, KeptPolicies
from .provenance import record_start
from .stored_run import STATE_FORMAT, StoredRun
from .summary import Summary

_KEPT_STATES = 3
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
        self.latest_return: float | None = None
        self.final_return: float | None = None
        self.final_weights: Weights | None = None
        self._folder, self._policies = stored.folder, KeptPolicies(stored, agent)
        self._states = ArchiveSeries(
            stored.folder.states, "state", STATE_FORMAT, self.run_id, _KEPT_STATES
        )
        self._metrics: MetricsLog | None = None
        self._processes: dict[tuple[str, int], int] = {}
        self._processes_changed = False
        self._scored: tuple[Version, bool] | None = None
        self._warned: set[str] = set()

    @property
    def best_return(self) -> float | None:
        return self._policies.best and self._policies.best.score

    @property
    def best_metric(self) -> float | None:
        return self._policies.best and self._policies.best.metric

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

    def write_metrics(self, kind: str, row: Row) -> None:
        with self._passing_over("metrics"):
            self._metrics = self._metrics or MetricsLog(self._folder)
            self._metrics.write(kind, row)

    def add_score(self, score: Score, seconds: float) -> None:
        weights = _checked(score.weights)
        if self._scored == (weights.version, score.final):  # sent again
            return
        self._scored, self.latest_return = (weights.version, score.final), score.mean_return
        kept = Kept(weights, score.mean_return, score.metric)
        if (wanted := self._config.evaluation.metric) and score.metric is None:
            advice = (
                suggest(wanted, score.info) or f" It had {', '.join(score.info) or 'no number'}."
            )
            if wanted in score.info:
                advice = " Give it in every episode, as False for a failure."
            self._warn_once(
                "metric",
                f"evaluation.metric: the last info of some episodes had no {wanted}, so such "
                f"scores rank last, and stop nothing.{advice}",
            )
        self._policies.offer_best(kept, score.confirmed)
        if score.final:
            self.final_return = self._policies.offer_last(kept).score
        elif self.final_weights is None:  # so a killed run leaves a recent policy
            self._policies.offer_last(kept)
        with self._passing_over("a policy"):
            self._policies.write()
        if score.cut:
            self._warn_once(
                "cuts",
                f"evaluation cut {score.cut} of {score.episodes} episodes that did not end "
                "(evaluation.max_steps or time_limit)",
            )
        row = {
            "seconds": round(seconds, 3),
            "env_steps": weights.env_steps,
            "updates": weights.version.updates,
            "eval_return": score.mean_return,
            "eval_episodes": score.episodes,
            "cut_episodes": score.cut,
            "first_q": score.first_q,
            "discounted_return": score.discounted_return,
        }
        row = {name: one for name, one in row.items() if one is not None}
        row |= {
            INFO_PREFIX + name: one
            for name, one in score.info.items()
            if is_name(name) and self._names.admits(name)
        }
        self.write_metrics("evaluation", row)
        self.new_evaluations.append({"kind": "evaluation"} | row)

    def add_final_weights(self, weights: Weights) -> None:
        """Newer ones stand, if the learner has come back from an older checkpoint."""
        last = self._policies.offer_last(Kept(_checked(weights), None))
        self.final_weights, self.final_return, _ = last
        with self._passing_over("a policy"):
            self._policies.write()

    def recall_final_weights(self) -> bool:
        """For a run that had stopped before this process started. False if their file is lost."""
        if self._policies.found_last and self._policies.last:
            self.final_weights, self.final_return, _ = self._policies.last
        return self._policies.found_last

    def conclude(self, progress: Row, stop_reason: str, error: str | None) -> Summary:
        self.write_metrics("progress", progress)
        if self.final_weights and self.best_return is None:  # it stopped before any evaluation
            self._policies.offer_best(Kept(self.final_weights, None))
        summary = Summary.at(
            progress,
            run_dir=self._folder.path,
            eval_return=self.best_return,
            eval_metric=self.best_metric,
            final_eval_return=self.final_return,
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
            self._warn_once(what, f"could not write {what}, and goes on without: {error}")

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
