"""What a config makes of a score: how it ranks among others, and whether it ends the run."""

import math

from .schema import Config

GOALS = "eval_return", "eval_metric"


def rank(config: Config, mean_return: float, metric: float | None) -> tuple[float, float]:
    """Higher is better. `metric` is the score's `evaluation.metric`, and returns break its ties."""
    if metric is None:
        return -math.inf, mean_return
    return (-metric if config.evaluation.lower_is_better else metric), mean_return


def goal_reached(config: Config, mean_return: float, metric: float | None) -> str | None:
    """The key of `stop` that this score meets, if any."""
    missed = shortfalls(config, mean_return, metric)
    return next((goal for goal, shortfall in missed.items() if shortfall <= 0), None)


def shortfalls(config: Config, mean_return: float, metric: float | None) -> dict[str, float]:
    """By how much this score misses each key of `stop` that it can be held against."""
    stop, found = config.stop, {}
    if stop.eval_return is not None:
        found["eval_return"] = stop.eval_return - mean_return
    if stop.eval_metric is not None and metric is not None:
        found["eval_metric"] = rank(config, 0, stop.eval_metric)[0] - rank(config, 0, metric)[0]
    return found
