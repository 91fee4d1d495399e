"""How a run ended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..agents.policy.file import Measured
from ..core.readable import with_error

_COUNTERS = ("env_steps", "updates", "frames")
_IF_SET = ("eval_metric", "final_eval_metric")


@dataclass(frozen=True)
class Summary:
    """The contents of `summary.json`, and where it is."""

    run_dir: Path
    env_steps: int
    updates: int
    seconds: float
    eval_return: float | None
    """The score of `best.safetensors`, on episodes that did not choose it. None if an interrupt or
    a failure left no time to play them."""
    final_eval_return: float | None
    """The score of `last.safetensors`."""
    stop_reason: str
    """A key of `stop`, or `callback`, `interrupted` or `failed`."""
    error: str | None
    frames: int | None = None
    """Of the emulator, where a step has several."""
    eval_metric: float | None = None
    """The figure that `evaluation.metric` names, for `best.safetensors`."""
    final_eval_metric: float | None = None
    eval_standard_error: float | None = None
    final_eval_standard_error: float | None = None
    held_out: bool = False
    """False where an older release wrote `eval_return`, as the highest of the run's scores."""

    @classmethod
    def at(
        cls,
        progress: dict[str, float],
        best: Measured | None,
        final: Measured | None,
        **others: Any,
    ) -> Self:
        """A summary with the counters of a progress line, and the two policies' scores."""
        for prefix, score in (("eval", best), ("final_eval", final)):
            names = f"{prefix}_return", f"{prefix}_metric", f"{prefix}_standard_error"
            others |= zip(names, score or (None,) * 3, strict=True)
        counters = {name: int(progress[name]) for name in _COUNTERS if name in progress}
        return cls(seconds=progress["seconds"], **counters, **others)

    def as_stored(self) -> dict[str, Any]:
        """The fields of the file. The folder is not among them, since it may move."""
        left_out = {"run_dir", *(name for name in _IF_SET if getattr(self, name) is None)}
        return {name: value for name, value in vars(self).items() if name not in left_out}


def describe_scores(summary: dict[str, Any]) -> str:
    """The best and the final policy's scores in words, from the fields of `summary.json`."""
    best, final = (
        "not scored"
        if (mean := summary[f"{prefix}eval_return"]) is None
        else with_error(mean, summary.get(f"{prefix}eval_standard_error"))
        for prefix in ("", "final_")
    )
    if summary["eval_return"] is None:
        best += " (`qtroupe eval` does that)"
    elif not summary.get("held_out"):
        best += " (the highest of many scores; `qtroupe eval` gives a fair one)"
    return f"best policy {best}, final policy {final}"
