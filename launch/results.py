"""What a run leaves behind: metrics, the best and last policies, and the summary."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from ..agents.blueprint import Blueprint
from ..agents.policy_file import write_policy
from ..core.experience import Version, Weights
from ..core.files import write_json
from ..core.spec import BadValueError, check_finite
from ..protocol.codec import ProtocolError
from ..protocol.messages import Score
from .metrics import MetricsLog, Row
from .run_folder import RunFolder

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


class Results:
    def __init__(self, folder: RunFolder, blueprint: Blueprint) -> None:
        self.best_return: float | None = None
        self.latest_return: float | None = None
        self.final_return: float | None = None
        self.final_weights: Weights | None = None
        self._folder, self._blueprint = folder, blueprint
        self._metrics: MetricsLog | None = None
        self._scored: tuple[Version, bool] | None = None
        self._warned_of_cuts = False

    def write_metrics(self, kind: str, row: Row) -> None:
        self._metrics = self._metrics or MetricsLog(self._folder)
        self._metrics.write(kind, row)

    def add_score(self, score: Score, seconds: float) -> None:
        weights = _checked(score.weights)
        if self._scored == (weights.version, score.final):  # sent again
            return
        self._scored, self.latest_return = (weights.version, score.final), score.mean_return
        if score.final:
            self.final_return = score.mean_return
        if self.final_weights is None:  # so that even a killed run leaves a recent policy
            write_policy(self._folder.last, self._blueprint, weights)
        if self.best_return is None or score.mean_return >= self.best_return:
            self.best_return = score.mean_return
            write_policy(self._folder.best, self._blueprint, weights)
        if score.cut and not self._warned_of_cuts:
            self._warned_of_cuts = True
            _log.warning(
                "evaluation cut %d of %d episodes that did not end (evaluation.max_steps)",
                score.cut,
                score.episodes,
            )
        row = {
            "seconds": round(seconds, 3),
            "env_steps": weights.env_steps,
            "updates": weights.version.updates,
            "eval_return": score.mean_return,
            "eval_episodes": score.episodes,
            "cut_episodes": score.cut,
        }
        self.write_metrics("evaluation", row)

    def add_final_weights(self, weights: Weights) -> None:
        self.final_weights = _checked(weights)
        write_policy(self._folder.last, self._blueprint, weights)

    def conclude(self, progress: Row, stop_reason: str, error: str | None) -> Summary:
        self.write_metrics("progress", progress)
        self.close()
        if self.best_return is None and self.final_weights:  # stopped before any evaluation
            write_policy(self._folder.best, self._blueprint, self.final_weights)
        summary = Summary(
            run_dir=self._folder.path,
            env_steps=int(progress["env_steps"]),
            updates=int(progress["updates"]),
            seconds=progress["seconds"],
            eval_return=self.best_return,
            final_eval_return=self.final_return,
            stop_reason=stop_reason,
            error=error,
        )
        fields = dataclasses.asdict(summary)
        del fields["run_dir"]  # the folder may move
        write_json(self._folder.summary, fields)
        return summary

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()
            self._metrics = None


def _checked(weights: Weights) -> Weights:
    try:
        for name, array in weights.arrays.items():
            check_finite(f"weight {name}", array)
    except BadValueError as error:
        raise ProtocolError(str(error)) from None
    return weights
