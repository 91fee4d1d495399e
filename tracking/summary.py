"""How a run ended, and its scores in words."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..agents.policy.file import Measured
from ..configs.schema import Config
from ..core.readable import readable, with_error
from ..core.spec import EnvSpec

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


def yardstick(config: Config, spec: EnvSpec | None) -> dict[str, Any]:
    """For a game with opposed sides, the `metric` that leads its scores, and the `opponents`
    against which its returns are earned. It is empty for any other run."""
    if not (spec and spec.sides and spec.sides.count > 1):
        return {}
    return {"metric": config.evaluation.metric, "opponents": list(config.evaluation.opponents)}


def describe_score(measured: Measured, scored_by: dict[str, Any]) -> str:
    """One score in words. `scored_by` has the fields of a `yardstick`, if there is one."""
    text = with_error(measured.mean_return, measured.standard_error)
    if "opponents" not in scored_by:
        return text
    text = f"return {text} against {', '.join(scored_by['opponents'])}"
    if measured.metric is None:
        return text
    return f"{scored_by['metric']} {readable(measured.metric)} ({text})"


def measured_in(fields: dict[str, Any], prefix: str = "") -> Measured | None:
    """The best policy's score from a summary's fields, or with `final_`, the final one's."""
    names = "return", "metric", "standard_error"
    mean, *others = (fields.get(f"{prefix}eval_{name}") for name in names)
    return None if mean is None else Measured(mean, *others)


def describe_scores(summary: dict[str, Any]) -> str:
    """The best and the final policy's scores in words, from the fields of `summary.json` and of
    any `yardstick`."""
    best, final = (
        describe_score(measured, summary)
        if (measured := measured_in(summary, prefix))
        else "not scored"
        for prefix in ("", "final_")
    )
    if summary["eval_return"] is None:
        best += " (`qtroupe eval` does that)"
    elif not summary.get("held_out"):
        best += " (the highest of many scores; `qtroupe eval` gives a fair one)"
    elif (last := summary.get("final_eval_return")) is not None and last > summary["eval_return"]:
        final += " (on other episodes)"  # or it would seem that the wrong policy was kept
    return f"best policy {best}, final policy {final}"
