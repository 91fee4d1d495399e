"""Ape-X DQN (Horgan et al. 2018): n-step double Q-learning with a dueling network.

Departures from the paper:
- The replay ratio is enforced, and the optimiser is Adam.
- The value and the advantages share every layer but the last.
- An episode that is truncated bootstraps from its final observation.
- The loss is Huber's unless `agent.loss` says otherwise.
- Rewards are clipped only if `agent.reward_clip` says so.
"""

import torch

from ...configs.schema import AgentConfig
from ...core.experience import ACTION, DISCOUNT, RETURN, Batch, at
from ...core.spec import MASK
from .. import td
from ..agent import Prepared, Targets
from ..custom import bootstrap_value
from ..networks.network import QNetwork, Tensors


class ApeX:
    """An item has two rows: where its action was taken, and where its target bootstraps.

    With `one_pass`, the online network takes both at once. That saves calls, and costs a backward
    pass over rows that need none.
    """

    def __init__(self, config: AgentConfig, vdn: bool, one_pass: bool) -> None:
        self._config, self._vdn, self._one_pass = config, vdn, one_pass

    def prepare(self, batch: Batch) -> Prepared:
        mask = at(batch.rows, slice(1)).get(MASK)
        real = td.trained_steps((batch.after > 0)[None, :, None], mask, self._vdn)
        return Prepared(batch.rows, batch.records, real)

    def targets(
        self, online: QNetwork, target: QNetwork, rows: Tensors, extras: Tensors
    ) -> Targets:
        config, start, end = self._config, at(rows, 0), at(rows, 1)
        if self._one_pass and not config.munchausen:
            features = online.encode(rows)
            features, (start_q, end_q) = features[0], online.duel(features)
        else:
            features = online.encode(start)
            start_q, end_q = online.duel(features), None

        with torch.no_grad():
            if config.munchausen:
                value = td.soft_value(target(end), end.get(MASK), config.munchausen_temperature)
            else:
                end_q = online(end) if end_q is None else end_q
                value = bootstrap_value(online.agent, end_q, target(end), end.get(MASK))
        q, goal = td.value_and_target(
            td.q_of(start_q, extras[ACTION]),
            start.get(MASK),
            extras[RETURN],
            extras[DISCOUNT],
            value,
            config.value_rescaling,
            self._vdn,
        )
        goal = td.add_munchausen(
            goal, start_q.detach(), extras[ACTION], start.get(MASK), config, self._vdn
        )
        return Targets(
            q[None], goal[None], online.guessing_loss(features[None], at(rows, slice(1)))
        )
