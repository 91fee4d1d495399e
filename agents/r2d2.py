"""R2D2 (Kapturowski et al. 2019): Ape-X on sequences, from a stored state and a burn-in.

Departures from the paper, besides those of `apex.py`:
- The burn-in comes before the trained steps and is padded at an episode's start, so the first
  steps of an episode are trained on too.
- A sequence carries n − 1 more steps, so that its last targets are as long as the others.
- Value rescaling is an option, `agent.value_rescaling`.
"""

import itertools

import numpy as np
import torch
from torch import Tensor

from ..configs.schema import AgentConfig
from ..core.experience import PREVIOUS_ACTION, REWARD, STATE, TERMINATED, Batch
from ..core.spec import MASK
from . import td
from .agent import Targets
from .network import QNetwork, Tensors, to_tensor, to_tensors


def r2d2_targets(
    online: QNetwork, target: QNetwork, batch: Batch, config: AgentConfig, device: torch.device
) -> Targets:
    """An item has `burn_in` rows, then `sequence_length` trained rows, then `n_step` more."""
    burn_in, length = config.burn_in, config.sequence_length
    rows, stored = to_tensors(batch.rows, device), to_tensor(batch.records[STATE], device)
    sequence = _between(rows, burn_in, None)

    online_q, _ = online.unroll(sequence, burn(online, rows, stored, batch.before, burn_in))
    with torch.no_grad():
        target_q, _ = target.unroll(sequence, burn(target, rows, stored, batch.before, burn_in))
        values = td.double_q_value(online_q.detach(), target_q, sequence.get(MASK))

    # A row holds the action and the reward that led to it, so those of row t are in row t + 1.
    rewards = batch.rows[REWARD][burn_in + 1 :]
    n_step = td.n_step_returns(
        rewards, batch.after, batch.records[TERMINATED], config.gamma, config.n_step
    )
    returns, discounts, bootstrap = (to_tensor(array, device) for array in n_step[:3])
    goal = td.td_target(returns, discounts, td.pick(values, bootstrap, 0), config.value_rescaling)
    q = td.q_of(online_q[:length], sequence[PREVIOUS_ACTION][1 : length + 1])
    return Targets(q, goal, n_step.real)


@torch.no_grad()
def burn(
    network: QNetwork, rows: Tensors, stored: Tensor, real: np.ndarray, burn_in: int
) -> Tensor:
    """The state after the burn-in, of which only each item's last `real` rows are not padding.

    Items start at just a few different times, because anchors are a stride apart. So the burn-in
    runs in pieces between those times, and an item that has not started keeps its stored state.
    """
    starts = burn_in - real
    state = stored
    for start, end in itertools.pairwise(np.union1d(starts, [burn_in]).tolist()):
        _, state = network.unroll(_between(rows, start, end), state)
        started = to_tensor(starts <= start, stored.device)[:, None, None, None]
        state = torch.where(started, state, stored)
    return state


def _between(rows: Tensors, start: int, end: int | None) -> Tensors:
    return {name: column[start:end] for name, column in rows.items()}
