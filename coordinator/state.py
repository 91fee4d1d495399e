"""The state with which a coordinator goes on from an earlier one."""

from typing import Any

from ..tracking.stored_run import StoredRun


def stored_state(run: StoredRun) -> dict[str, Any] | None:
    """The newest whole state. If all are lost, the metrics or the summary give the totals."""
    if run.state or not run.progress:
        return run.state
    progress, summary = run.progress, run.summary
    totals = {
        "actor": {"env_steps": progress["env_steps"], "episodes": progress.get("episodes", 0)},
        "learner": {"updates": progress["updates"]},
    }
    return {
        "config": None,
        "seconds": progress["seconds"],
        "stop_reason": summary and summary.stop_reason,
        "handed_over": summary is not None and not summary.error,
        "grid_covered": None,
        "roster": {"members": {}, "retired": totals, "starts": {}, "next_lease": {}},
    }
