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

from ...configs.schema import AgentConfig
from ...core.experience import (
    DISCOUNT,
    PREVIOUS_ACTION,
    RETURN,
    REWARD,
    STATE,
    TERMINATED,
    Batch,
    at,
)
from ...core.spec import MASK
from .. import td
from ..agent import Prepared, Targets
from ..custom import bootstrap_value
from ..networks.network import QNetwork, Tensors

_BOOTSTRAP = "bootstrap"
_START = "start"  # the time of an item's first real row


class R2D2:
    """An item has `burn_in` rows, then `sequence_length` trained rows, then `n_step` more.

    With `trims`, rows that are padding in every item of a batch are left out.
    """

    def __init__(self, config: AgentConfig, vdn: bool, trims: bool) -> None:
        self._config, self._vdn, self._trims = config, vdn, trims
        # Anchors are a stride apart, so items can start at only these times.
        self._starts = sorted({0, *range(config.burn_in, 0, -config.sequence_stride)})

    def prepare(self, batch: Batch) -> Prepared:
        config, first = self._config, self._config.burn_in
        reach = int(batch.after.max()) if self._trims else len(batch.rows[REWARD])
        length = min(config.sequence_length, reach)
        # A row holds the action and the reward that led to it, so those of row t are in row t + 1.
        rewards = batch.rows[REWARD][first + 1 : first + length + config.n_step]
        n_step = td.n_step_returns(
            rewards, batch.after, batch.records[TERMINATED], config.gamma, config.n_step
        )
        extras = {
            STATE: batch.records[STATE],
            RETURN: n_step.returns,
            DISCOUNT: n_step.discounts,
            _BOOTSTRAP: np.minimum(n_step.bootstrap, reach),
            _START: np.maximum(first - batch.before, 0),
        }
        mask = at(batch.rows, slice(first, first + length)).get(MASK)
        real = td.trained_steps(n_step.real, mask, self._vdn)
        return Prepared(at(batch.rows, slice(first + reach + 1)), extras, real)

    def targets(
        self, online: QNetwork, target: QNetwork, rows: Tensors, extras: Tensors
    ) -> Targets:
        config, length = self._config, len(extras[RETURN])
        sequence = at(rows, slice(config.burn_in, None))
        trained = at(sequence, slice(length))

        features, _ = online.remember(sequence, self._burn(online, rows, extras))
        online_q = online.duel(features)
        with torch.no_grad():
            target_q, _ = target.unroll(sequence, self._burn(target, rows, extras))
            if config.munchausen:
                values = td.soft_value(target_q, sequence.get(MASK), config.munchausen_temperature)
            else:
                values = bootstrap_value(online.agent, online_q, target_q, sequence.get(MASK))
        actions, mask = sequence[PREVIOUS_ACTION][1 : length + 1], trained.get(MASK)
        q, goal = td.value_and_target(
            td.q_of(online_q[:length], actions),
            mask,
            extras[RETURN],
            extras[DISCOUNT],
            td.pick(values, extras[_BOOTSTRAP], 0),
            config.value_rescaling,
            self._vdn,
        )
        goal = td.add_munchausen(goal, online_q[:length].detach(), actions, mask, config, self._vdn)
        return Targets(q, goal, online.guessing_loss(features[:length], trained))

    @torch.no_grad()
    def _burn(self, network: QNetwork, rows: Tensors, extras: Tensors) -> Tensor:
        """The state after the burn-in. An item that has not started keeps its stored state."""
        state = stored = extras[STATE]
        for start, end in itertools.pairwise(self._starts):
            _, state = network.remember(at(rows, slice(start, end)), state)
            state = torch.where(extras[_START][:, None, None, None] <= start, state, stored)
        return state
