"""What the coordinator writes: metrics, policies, its own state, the process list and the summary.

A write that fails while the run goes is reported and passed over, so a full disk stops no training.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..agents.policy_file import StoredPolicy, read_policy, write_policy
from ..agents.spec import AgentSpec
from ..core.archive import Archive, ArchiveSeries, DamagedError
from ..core.errors import ConfigError, RunError
from ..core.experience import Version, Weights
from ..core.files import write_json
from ..core.spec import BadValueError, check_finite
from ..protocol.codec import ProtocolError
from ..protocol.messages import Score
from .metrics import MetricsLog, Row
from .provenance import record_start
from .run_folder import RunFolder

STATE_FORMAT = 1
_KEPT_STATES = 3
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """The contents of `summary.json`, and where it is."""

    run_dir: Path
    env_steps: int
    updates: int
    seconds: float
    eval_return: float | None
    """The score of `best.safetensors`."""
    final_eval_return: float | None
    """The score of `last.safetensors`."""
    stop_reason: str
    """`env_steps`, `seconds`, `eval_return`, `interrupted` or `failed`."""
    error: str | None
    frames: int | None = None
    """Of the emulator, where a step has several."""


class Results:
    """The coordinator's writer of a run folder. It knows the best and the final weights."""

    def __init__(self, folder: RunFolder, agent: AgentSpec) -> None:
        self.run_id: str = folder.read_marker()["id"]
        # The score is in the file with its weights, so no crash can part them.
        best = _read_if_whole(folder.best)
        self.best_return = best.eval_return if best else None
        self.latest_return: float | None = None
        self.final_return: float | None = None
        self.final_weights: Weights | None = None
        self._folder, self._agent = folder, agent
        self._states = ArchiveSeries(
            folder.checkpoints / "coordinator", "state", STATE_FORMAT, self.run_id, _KEPT_STATES
        )
        self._metrics: MetricsLog | None = None
        self._processes: dict[tuple[str, int], int] = {}
        self._processes_changed = False
        self._unsaved_best: Weights | None = None
        self._newest_scored: Weights | None = None
        self._scored: tuple[Version, bool] | None = None
        self._warned: set[str] = set()

    def load_state(self) -> dict[str, Any] | None:
        try:
            return self._states.newest(lambda archive: archive.facts)
        except DamagedError as error:
            raise ConfigError(
                f"{error}. Remove {self._states.folder} to go on with the counters at 0."
            ) from None

    def save_state(self, state: dict[str, Any]) -> None:
        with self._passing_over("the run's state"):
            self._states.add(Archive(state, {}))

    def note_start(self) -> None:
        with self._passing_over("the versions and the command"):
            record_start(self._folder.provenance)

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
        self._newest_scored = weights
        if score.final:
            self.final_return = score.mean_return
        if self.best_return is None or score.mean_return >= self.best_return:
            self.best_return, self._unsaved_best = score.mean_return, weights
        with self._passing_over("a policy"):
            self._write_best()
            if score.final or self.final_weights is None:  # so a killed run leaves a recent policy
                write_policy(self._folder.last, self._agent, weights, score.mean_return)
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
        self.write_metrics(
            "evaluation", {name: one for name, one in row.items() if one is not None}
        )

    def add_final_weights(self, weights: Weights) -> None:
        scored = self._newest_scored
        if scored and scored.version.updates > weights.version.updates:
            weights = scored  # the learner has come back from an older checkpoint
        self.final_weights, self.final_return = _checked(weights), None
        with self._passing_over("a policy"):
            write_policy(self._folder.last, self._agent, weights)

    def recall_final_weights(self) -> None:
        """Reads them back, for a run that had already stopped when this process started."""
        if last := _read_if_whole(self._folder.last):
            self.final_weights = Weights(Version("", last.updates), 0, last.arrays)
            self.final_return = last.eval_return

    def conclude(self, progress: Row, stop_reason: str, error: str | None) -> Summary:
        self.write_metrics("progress", progress)
        summary = Summary(
            run_dir=self._folder.path,
            env_steps=int(progress["env_steps"]),
            updates=int(progress["updates"]),
            seconds=progress["seconds"],
            eval_return=self.best_return,
            final_eval_return=self.final_return,
            stop_reason=stop_reason,
            error=error,
            frames=int(progress["frames"]) if "frames" in progress else None,
        )
        fields = dataclasses.asdict(summary)
        del fields["run_dir"]  # the folder may move
        if self.best_return is None:  # it stopped before any evaluation
            self._unsaved_best = self.final_weights
        try:
            self._write_best()
            if self.final_weights:
                write_policy(self._folder.last, self._agent, self.final_weights, self.final_return)
            write_json(self._folder.summary, fields)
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

    def _write_best(self) -> None:
        if self._unsaved_best:
            write_policy(self._folder.best, self._agent, self._unsaved_best, self.best_return)
            self._unsaved_best = None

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


def _read_if_whole(path: Path) -> StoredPolicy | None:
    if not path.exists():
        return None
    try:
        return read_policy(path)
    except ConfigError as error:
        _log.warning("%s. A later evaluation will replace it.", error)
        return None


def _checked(weights: Weights) -> Weights:
    try:
        for name, array in weights.arrays.items():
            check_finite(f"weight {name}", array)
    except BadValueError as error:
        raise ProtocolError(str(error)) from None
    return weights
