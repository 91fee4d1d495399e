"""Lets Optuna choose two settings, and prune poor trials as they run.

`python optuna_search.py [TRIALS [CONFIG [key=value…]]]`, which by default tunes CartPole.
"""

import itertools
import sys
import tempfile
from typing import Any

import optuna

from qtroupe.launch import train

TRIALS = int(sys.argv[1]) if sys.argv[1:] else 20
CONFIG, *OVERRIDES = sys.argv[2:] or ["cartpole", "stop.env_steps=30000", "stop.eval_return=null"]


def score(trial: optuna.Trial) -> float:
    settings = [
        f"learner.lr={trial.suggest_float('lr', 5e-4, 5e-3, log=True)}",
        f"agent.n_step={trial.suggest_int('n_step', 1, 10)}",
    ]
    # Counted, since the pruner compares trials at equal steps, and `env_steps` differ a little.
    evaluations = itertools.count()

    def should_stop(line: dict[str, Any]) -> bool:
        trial.report(line["eval_return"], next(evaluations))
        return trial.should_prune()

    with tempfile.TemporaryDirectory() as run_dir:
        options = {"run_dir": run_dir, "inline": True, "quiet": True}
        summary = train(CONFIG, OVERRIDES + settings, on_evaluation=should_stop, **options)
    if summary.stop_reason == "callback":
        raise optuna.TrialPruned
    return summary.eval_return


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=1),
)
study.optimize(score, n_trials=TRIALS)
pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(f"pruned {len(pruned)} of {TRIALS}.", study.best_params, "reached", study.best_value)
