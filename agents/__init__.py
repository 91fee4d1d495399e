"""The algorithm interface, the built-in algorithms, their parts, and trained policies."""

import importlib
from typing import TYPE_CHECKING, Any

from ..core.errors import ConfigError

if TYPE_CHECKING:
    from .actions import at_action, greedy, join_action, mask_logits, split_action
    from .algorithm import Algorithm, Loss
    from .algorithms.dpg import DPG, RDPG
    from .algorithms.novelty.novelty import Novelty
    from .algorithms.q_learning import R2D2, ApeX
    from .batch import Steps, TrainingBatch
    from .exploration import Acted, ExplorationContext, EzGreedy
    from .networks.heads import DuelingHead
    from .networks.network import Network
    from .networks.target import TargetNetwork
    from .policy.policy import BatchDecision, Decision, Policy, load_policy
    from .td import double_q_value, rescale, soft_value, unrescale
    from .traces import lambda_returns

__all__ = [
    "DPG",
    "R2D2",
    "RDPG",
    "Acted",
    "Algorithm",
    "ApeX",
    "BatchDecision",
    "Decision",
    "DuelingHead",
    "ExplorationContext",
    "EzGreedy",
    "Loss",
    "Network",
    "Novelty",
    "Policy",
    "Steps",
    "TargetNetwork",
    "TrainingBatch",
    "at_action",
    "double_q_value",
    "greedy",
    "join_action",
    "lambda_returns",
    "load_policy",
    "mask_logits",
    "rescale",
    "soft_value",
    "split_action",
    "unrescale",
]
_HOMES = (
    "actions",
    "td",
    "exploration",
    "batch",
    "traces",
    "algorithm",
    "policy.policy",
    "networks.network",
    "networks.heads",
    "networks.target",
    "algorithms.q_learning",
    "algorithms.dpg",
    "algorithms.novelty.novelty",
)


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that roles without a network never import torch."""
    if name == "Agent":
        raise ConfigError(
            "qtroupe.agents.Agent is gone. Subclass ApeX or R2D2, and rename the methods head, "
            "value and loss to make_head, bootstrap_value and td_loss: see CHANGELOG.md."
        )
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f".{home}", __name__), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
