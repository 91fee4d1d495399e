"""A policy's scores, as its file and the summary hold them.

The highest of many noisy scores flatters. So the best policy has two: the one that chose it, which
later policies must beat, and the one that is reported, from held-out episodes.
"""

from typing import Any, NamedTuple

from ..agents.policy.file import StoredPolicy


class Measured(NamedTuple):
    """The mean return of some episodes, and their mean of `evaluation.metric`."""

    mean_return: float
    metric: float | None = None
    standard_error: float | None = None


def stored_scores(policy: StoredPolicy) -> Measured | None:
    """The score that a policy file reports."""
    if policy.eval_return is None:
        return None
    error = (policy.evaluation or {}).get("standard_error")
    return Measured(policy.eval_return, policy.eval_metric, error)


def choosing_score(policy: StoredPolicy) -> Measured | None:
    """The score with which a policy competed. Files without `evaluation` report that very one."""
    chosen = (policy.evaluation or {}).get("chosen_by")
    return Measured(chosen["return"], chosen["metric"]) if chosen else stored_scores(policy)


def file_fields(chosen: Measured | None, reported: Measured | None) -> dict[str, Any]:
    """The arguments with which `write_policy` stores both."""
    return {
        "score": reported and reported.mean_return,
        "metric": reported and reported.metric,
        "evaluation": {
            "standard_error": reported and reported.standard_error,
            "chosen_by": chosen and {"return": chosen.mean_return, "metric": chosen.metric},
        },
    }


def summary_fields(best: Measured | None, final: Measured | None) -> dict[str, Any]:
    """The fields of a `Summary` that hold scores."""
    return {
        f"{prefix}eval_{name}": value
        for prefix, score in (("", best), ("final_", final))
        for name, value in zip(
            ("return", "metric", "standard_error"), score or (None,) * 3, strict=True
        )
    }
