"""Ape-X DQN (Horgan et al. 2018): n-step double Q-learning with a dueling network.

Departures from the paper:
- The replay ratio is enforced, and the optimiser is Adam.
- The value and the advantages share every layer but the last.
- An episode that is truncated bootstraps from its final observation.
- The loss is Huber's unless `agent.loss` says otherwise, and rewards are not clipped.
"""

import torch

from ..configs.schema import AgentConfig
from ..core.experience import ACTION, DISCOUNT, RETURN, Batch
from ..core.spec import MASK
from . import td
from .agent import Targets
from .network import QNetwork, to_tensors


def apex_targets(
    online: QNetwork, target: QNetwork, batch: Batch, config: AgentConfig, device: torch.device
) -> Targets:
    """An item has two rows: where its action was taken, and where its target bootstraps."""
    rows, records = to_tensors(batch.rows, device), to_tensors(batch.records, device)
    start = {name: column[0] for name, column in rows.items()}
    end = {name: column[1] for name, column in rows.items()}

    with torch.no_grad():
        value = td.double_q_value(online(end), target(end), end.get(MASK))
        goal = td.td_target(records[RETURN], records[DISCOUNT], value, config.value_rescaling)
    q = td.q_of(online(start), records[ACTION])
    return Targets(q[None], goal[None], (batch.after > 0)[None, :, None])
