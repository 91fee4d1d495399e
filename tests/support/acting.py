"""Weights that force an action, and the actions that actors then play."""

import known_envs

from qtroupe.agents.policy.runner import PolicyRunner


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
