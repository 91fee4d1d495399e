"""The judges of `scripts/bench sets`, which play a policy and a rule on the same unseen instances.

They use only the public `Policy` and Gymnasium. Each gives figures and `met`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from defaults_sides import Result
from defaults_tasks import find

from qtroupe.agents import Policy

Make = Callable[[], gym.Env]

_ERRORS = 2  # standard errors that make a difference
_TOUR_MARKS = {20: 4.05, 50: 6.4}


def rule_costs(make: Make, rule: Callable[[Any], int], episodes: int) -> np.ndarray:
    env, costs = make(), np.zeros(episodes)
    for seed in range(episodes):
        (observation, _), over = env.reset(seed=seed), False
        while not over:
            observation, reward, over, *_ = env.step(rule(observation))
            costs[seed] -= float(reward)
    return costs


def policy_costs(make: Make, policy: Policy, episodes: int) -> np.ndarray:
    """All episodes in one batch, which needs them to be equally long."""
    envs, costs = gym.vector.SyncVectorEnv([make] * episodes, copy=False), np.zeros(episodes)
    (observation, _), state, reward, over = envs.reset(seed=0), None, None, np.zeros(1, bool)
    masked = envs.envs[0].has_wrapper_attr("action_masks")
    while not over.all():
        assert not over.any(), "some episodes are shorter than others"
        mask = np.stack(envs.call("action_masks")) if masked else None
        decision = policy.step_batch(observation, state, reward, mask)
        observation, reward, over, *_ = envs.step(decision.action)
        state, costs = decision.state, costs - reward
    return costs


def compare(make: Make, policy: Policy, rule: str, episodes: int) -> Result:
    ours, theirs = policy_costs(make, policy, episodes), rule_costs(make, find(rule), episodes)
    error = (ours - theirs).std(ddof=1) / np.sqrt(episodes)
    difference = {"mean": float((ours - theirs).mean()), "standard_error": float(error)}
    return {"cost": float(ours.mean()), "rule": float(theirs.mean()), "difference": difference}


def dispatch(env: str, policy: Policy) -> Result:
    """It must beat the textbook rule with up to 20 jobs waiting, and be level with 50."""
    rule = "dispatch:apparent_tardiness_cost"
    found = [compare(partial(find(env), max_jobs=most), policy, rule, 300) for most in (20, 50)]
    trained, larger = (
        one["difference"]["mean"] / one["difference"]["standard_error"] for one in found
    )
    met = trained < -_ERRORS and larger <= _ERRORS
    return {"20_jobs": found[0], "50_jobs": found[1], "met": met}


def tours(env: str, policy: Policy) -> Result:
    found, met = {}, True
    for cities, mark in _TOUR_MARKS.items():
        one = compare(partial(find(env), cities), policy, "tours:nearest_neighbour", 1000)
        found[f"{cities}_cities"], met = one, met and one["cost"] <= mark
    return found | {"met": met}
