"""Run folders that were never trained, with the scores that a test chooses."""

import json

from qtroupe.tracking.run_folder import RunFolder


def make_up(path, config, scores, stop_reason="env_steps", best=None, progress=()):
    """A score every 1,000 steps and 2 seconds. `progress` are further lines, ahead of those."""
    path.mkdir(parents=True, exist_ok=True)
    (folder := RunFolder(path)).create(config, None)
    counters = {"env_steps": 0, "seconds": 0, "updates": 0}
    with folder.metrics.open("w") as file:
        file.writelines(json.dumps({"kind": "progress"} | row) + "\n" for row in progress)
        for place, score in enumerate(scores, 1):
            counters = {"env_steps": 1000 * place, "seconds": 2 * place, "updates": place}
            row = {"kind": "evaluation", "eval_return": score, "info/cost": -2 * score}
            file.write(json.dumps(row | counters) + "\n")
    if stop_reason:
        summary = {"eval_return": best, "final_eval_return": scores[-1], "held_out": True}
        ending = {"stop_reason": stop_reason, "error": "no" if stop_reason == "failed" else None}
        folder.summary.write_text(json.dumps(counters | summary | ending))
