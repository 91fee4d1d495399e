"""Policies with fresh weights or with a forced action, and the actions that actors then play."""

import known_envs

from qtroupe.agents.policy import file as policy_file
from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.core.experience import Version, Weights


def save(path, plan, arrays=None):
    arrays = arrays or PolicyRunner(plan.agent).export()
    policy_file.write_policy(path, plan.agent, Weights(Version("a", 0), 0, arrays))
    return arrays


def forcing(plan, action):
    arrays = PolicyRunner(plan.agent).export()
    arrays["head.weight"][:] = arrays["head.bias"][:] = 0
    arrays["head.bias"][1 + action] = 1e6
    return arrays


def actions_played():
    played = [action for actions in known_envs.PLAYED.values() for action in actions]
    for actions in known_envs.PLAYED.values():
        actions.clear()
    return played
