"""Small runs of games with sides, and policies for them."""

from collections import Counter

import numpy as np
from secret_games import MOVES, read

from qtroupe.agents.policy.runner import PolicyRunner
from qtroupe.configs.loading import load_config
from support.played import spec_of
from support.policies import save
from support.rig import plan_of

SMALL = {
    "algorithm": "ppo",
    "env": {"library": "pettingzoo", "sides": "auto"},
    "agent.network": {"hidden": [8], "lstm": 8},
    "learner.device": "cpu",
}
# No update changes an output.
FROZEN = {
    "learner.lr": 1e-30,
    "learner.lr_decay_updates": None,
    "agent.network.normalize_inputs": False,
    "agent.network.output_scale": 1,
}
POOL, AGENT, FILE, FUNCTION = range(4)  # the action of each in `one_move`


def game_plan(name, settings=()):
    config = load_config(SMALL | {"env.id": f"secret_games:{name}"}, settings)
    return plan_of(config, spec_of(config))


def one_move(folder):
    """A run of games with one move at once, whose actions tell who has played."""
    return FROZEN | {
        "algorithm": {
            "id": "audited_seats:AlwaysOne",
            "kwargs": {"stochastic": False, "epochs": 1},
        },
        "env": {"library": "pettingzoo", "id": "secret_games:SecretsTogether", "sides": "auto"},
        "env.kwargs": {"folder": str(folder), "players": 2, "longest": 1, "masked": False},
        "agent": {"rollout_length": 8, "network.hidden": [8]},
        "actors.envs": 32,
        "evaluation": {"episodes": 4, "every": 500},
        "learner.device": "cpu",
    }


def save_rival(path, action=FILE):
    """A policy file for `one_move` that always takes this action."""
    plan = game_plan("SecretsTogether", one_move(path.parent) | {"algorithm": "ppo"})
    save(path, plan, with_logits(plan, 100 * np.eye(4)[action]))


def with_logits(plan, logits):
    arrays = PolicyRunner(plan.agent).export()
    arrays["head.policy.bias"][:] = logits
    return arrays


def lineups(folder):
    """The two actions of each game of `one_move` so far."""
    actions = read(folder, "moves", MOVES)["action"].astype(int)
    return list(zip(actions[::2].tolist(), actions[1::2].tolist(), strict=False))


def met(games):
    """How often the agent has met each player, itself too."""
    assert all(AGENT in game for game in games)
    return Counter(sum(game) - AGENT for game in games)
