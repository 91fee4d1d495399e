"""The algorithm interface, the built-in algorithms, their parts, and trained policies."""
# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING, Any

from ..core.errors import ConfigError

if TYPE_CHECKING:
    from .actions import at_action, greedy, join_action, mask_logits, split_action
    from .algorithm import Algorithm, Histogram, Loss
    from .algorithms.dpg import DPG, RDPG
    from .algorithms.epsilon_greedy import EzGreedy
    from .algorithms.impala import IMPALA
    from .algorithms.mmd import MMD
    from .algorithms.novelty import Novelty
    from .algorithms.policy_gradient import PolicyGradient
    from .algorithms.ppo import PPO, RecurrentPPO
    from .algorithms.q_learning import R2D2, ApeX
    from .algorithms.td import (
        double_q_value,
        gae,
        lambda_returns,
        rescale,
        soft_value,
        unrescale,
        vtrace,
    )
    from .batch import Steps, TrainingBatch
    from .exploration import Acted, ExplorationContext
    from .networks.heads import DuelingHead
    from .networks.network import Network, TargetNetwork
    from .networks.sets import ItemScores
    from .networks.sides import for_each_side
    from .policy.policy import BatchDecision, Decision, Policy, load_policy
    from .rollouts import Minibatch, Rollouts

_NAMES = {  # by module
    "actions": ("at_action", "greedy", "join_action", "mask_logits", "split_action"),
    "algorithm": ("Algorithm", "Histogram", "Loss"),
    "algorithms.dpg": ("DPG", "RDPG"),
    "algorithms.epsilon_greedy": ("EzGreedy",),
    "algorithms.impala": ("IMPALA",),
    "algorithms.novelty": ("Novelty",),
    "algorithms.policy_gradient": ("PolicyGradient",),
    "algorithms.mmd": ("MMD",),
    "algorithms.ppo": ("PPO", "RecurrentPPO"),
    "algorithms.q_learning": ("R2D2", "ApeX"),
    "algorithms.td": (
        *("double_q_value", "gae", "lambda_returns", "rescale"),
        *("soft_value", "unrescale", "vtrace"),
    ),
    "batch": ("Steps", "TrainingBatch"),
    "exploration": ("Acted", "ExplorationContext"),
    "networks.heads": ("DuelingHead",),
    "networks.network": ("Network", "TargetNetwork"),
    "networks.sets": ("ItemScores",),
    "networks.sides": ("for_each_side",),
    "policy.policy": ("BatchDecision", "Decision", "Policy", "load_policy"),
    "rollouts": ("Minibatch", "Rollouts"),
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that roles without a network never import torch."""
    if name == "Agent":
        raise ConfigError(
            "qtroupe.agents.Agent is gone. Subclass ApeX or R2D2, and rename the methods head, "
            "value and loss to make_head, bootstrap_value and td_loss: see CHANGELOG.md."
        )
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
