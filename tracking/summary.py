"""How a run ended."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self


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
    """A key of `stop`, or `callback`, `interrupted` or `failed`."""
    error: str | None
    frames: int | None = None
    """Of the emulator, where a step has several."""
    eval_metric: float | None = None
    """The figure that `evaluation.metric` names, for `best.safetensors`."""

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
        if self.eval_metric is None:
            del fields["eval_metric"]
        return fields
