"""How a run ended."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..core.readable import with_error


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
    def at(cls, progress: dict[str, float], **others: Any) -> Self:
        """A summary with the counters of a progress line."""
        return cls(
            env_steps=int(progress["env_steps"]),
            updates=int(progress["updates"]),
            seconds=progress["seconds"],
            frames=int(progress["frames"]) if "frames" in progress else None,
            **others,
        )

    def as_stored(self) -> dict[str, Any]:
        """The fields of the file. The folder is not among them, since it may move."""
        fields = dataclasses.asdict(self)
        del fields["run_dir"]
        for name in ("eval_metric", "final_eval_metric"):
            if fields[name] is None:
                del fields[name]
        return fields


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
