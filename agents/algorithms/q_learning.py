"""Ape-X (Horgan et al. 2018) and R2D2 (Kapturowski et al. 2019): n-step double Q-learning with a
dueling network, on transitions and on sequences. Teams learn independently, or by VDN.

Departures from the papers:
- The replay ratio is enforced, and the optimiser is Adam.
- The value and the advantages share every layer but the last.
- An episode that is truncated bootstraps from its final observation.
- Huber's loss is the default. Reward clipping and value rescaling are options.
- R2D2's burn-in comes before the trained steps and is padded at an episode's start, so the first
  steps of an episode are trained on too.
- A sequence carries n − 1 more steps, so that its last targets are as long as the others.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...core.experience import Arrays
from ...core.spec import OWN_CARDS
from ...core.trees import Tree
from ..actions import Array, at_action, greedy
from ..algorithm import Algorithm, Loss
from ..batch import Steps, TrainingBatch
from ..exploration import Acted, ExplorationContext
from ..networks.heads import DuelingHead, GuessHead, SharingHead, build_custom_head
from ..networks.network import Network, TargetNetwork
from ..shapes import blaming, check_shape
from . import td
from .choices import Choices, make_choices
from .epsilon_greedy import EzGreedy
from .td import lambda_returns

_MARGIN = 0.05  # in the output's unit


class ApeX(Algorithm):
    """Q-learning on transitions. The network's output `q` has a Q-value for each of `choices`.

    A variant overrides `make_head`, `explore`, `bootstrap_value` or `td_loss`.
    """

    config_keys: ClassVar[tuple[str, ...]] = (
        *("agent.loss", "agent.value_rescaling", "agent.action_gap"),
        *("agent.munchausen", "agent.munchausen_temperature"),
        *("agent.bins", "agent.joint_limit", "agent.network.head"),
        *("agent.network.output_scale", "agent.network.scale_factor"),
        *("team.method", "team.auxiliary_weight"),
        *("actors.exploration", "actors.hold", "actors.redraw_epsilon"),
        *("actors.epsilon", "actors.epsilon_spread", "actors.epsilon_decay_updates"),
        *("learner.target_every", "learner.soft_target"),
    )
    cuda_graphs = True
    network: Any

    @cached_property
    def choices(self) -> Choices:
        """The actions as a finite list. For a `Discrete` space, they are just its own."""
        return make_choices(self.spec.action_space, self.config.agent)

    def make_network(self) -> nn.Module:
        guesses = bool(self.spec.labels)
        network = Network(self.network_spec, self.make_head, values="q", show_features=guesses)
        if guesses and self.spec.team:
            network.guess = GuessHead(network.features, self.spec.team)
        return network

    def make_head(self, features: int) -> nn.Module:
        """A module from `[..., features]` to `[..., choices.count]` Q-values."""
        count = self.choices.count
        if path := self.config.agent.network.head:
            return build_custom_head(path, features, count)
        if (basis := self.choices.basis()) is None:
            return DuelingHead(features, count)
        return SharingHead(features, basis, own_terms=self.choices.interacts)

    def explore(self, outputs: Arrays, context: ExplorationContext) -> Acted:
        return self._exploration(outputs, context)

    def decide(self, outputs: dict[str, Tensor], mask: Tensor | None) -> dict[str, Tree]:
        leading = next(iter(outputs.values())).shape[:2]
        q = check_shape(
            f"{type(self).__name__}: the head, as the output q,",
            outputs.get("q"),
            (*leading, self.choices.count),
            axes="batch, player, action",
        )
        action = self.choices.action(greedy(*self.choices.split(q, mask)))
        return {"action": action, "q_values": self.with_origin(self._as_return(q))}

    def setup_learner(self) -> None:
        self.target = TargetNetwork(self.network, self.config.learner)

    def loss(self, batch: TrainingBatch) -> Loss:
        if self.config.agent.munchausen:  # which needs no choice of the online network
            outputs = batch.current(self.network)
            next_q = next_target_q = batch.next(self.target)["q"]
        else:
            outputs, next_outputs = batch.current_and_next(self.network)
            next_q, next_target_q = next_outputs["q"], batch.next(self.target)["q"]
        return self.loss_from(batch, outputs, next_q, next_target_q)

    def loss_from(
        self,
        batch: TrainingBatch,
        outputs: dict[str, Tensor],
        next_q: Tensor,
        next_target_q: Tensor,
    ) -> Loss:
        """The loss, for a variant that makes the networks' passes itself to use further outputs."""
        next_q, mask = self.choices.split(next_q, batch.next_mask)
        next_value = self._next_value(next_q, self.choices.split(next_target_q, None)[0], mask)
        q, target = self._q_and_target(batch, outputs["q"], self.choices.combine(next_value))

        losses, errors = self._td_losses(q, target), target - q.detach()
        if self._bends_at_unit:
            losses = losses * batch.tail_weights(errors, self.network.output_scale)
        if self.spec.labels and hasattr(self.network, "guess"):
            auxiliary = self.network.guess.loss(outputs["features"], batch.rows[OWN_CARDS])
            auxiliary = (
                auxiliary if auxiliary.shape == q.shape else auxiliary.mean(-1, keepdim=True)
            )
            losses = losses + self.config.team.auxiliary_weight * auxiliary
        if batch.imitation is not None:
            losses = losses + batch.imitation * self._margin_losses(batch, outputs["q"])
        return Loss(batch.mean(losses), errors)

    def bootstrap_value(self, next_q: Tensor, next_target_q: Tensor, mask: Tensor) -> Tensor:
        """The `[...]` values of the next states, from both networks' `[..., action]` Q-values."""
        return self._standard_value(next_q, next_target_q, mask)

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """A loss for each element, before importance weights."""
        if self.config.agent.loss == "huber":
            return functional.huber_loss(q, target, reduction="none")
        return functional.mse_loss(q, target, reduction="none") / 2

    def after_update(self) -> None:
        self.target.follow(self.updates)

    def first_errors(
        self, steps: Steps, outputs: Arrays, next_outputs: Arrays
    ) -> np.ndarray | None:
        """TD errors, with the Q-values that chose the actions standing in for both networks."""
        next_q, mask = self.choices.split(next_outputs["q"], steps.next_mask)
        next_value = self.choices.combine(self._standard_value(next_q, next_q, mask))
        q, target = self._q_and_target(steps, outputs["q"], next_value)
        return target - q

    def value_estimate(self, outputs: Arrays, action: Any, mask: np.ndarray | None) -> np.ndarray:
        choices = self.choices
        q = choices.combine(
            at_action(choices.split(outputs["q"], None)[0], choices.indices(action))
        )
        playing = np.ones(q.shape, bool) if mask is None else mask.any(-1)
        q = q * playing
        if self.spec.vdn:
            return self._as_return(q.sum(1))
        return self.with_origin(self._as_return(q).sum(1) / playing.sum(1))

    def _next_value(self, next_q: Tensor, next_target_q: Tensor, mask: Tensor | None) -> Tensor:
        if type(self).bootstrap_value is ApeX.bootstrap_value:
            return self._standard_value(next_q, next_target_q, mask)
        # A variant always gets a mask, and need not know of states without a legal action.
        mask = torch.ones_like(next_q, dtype=torch.bool) if mask is None else mask
        over = ~mask.any(-1)
        value = self.bootstrap_value(next_q, next_target_q, mask | over[..., None])
        check_shape(f"{type(self).__name__}.bootstrap_value", value, over.shape)
        return value.masked_fill(over, 0)

    def _td_losses(self, q: Tensor, target: Tensor) -> Tensor:
        """In the output's unit."""
        in_units = self.network.in_units if self._has_unit else lambda values: values
        losses = self.td_loss(in_units(q), in_units(target))
        return check_shape(f"{type(self).__name__}.td_loss", losses, q.shape)

    def _margin_losses(self, batch: TrainingBatch, q: Tensor) -> Tensor:
        """By how much the action taken falls short of leading all others by a margin (DQfD)."""
        q, mask = self.choices.split(self.network.in_units(q) if self._has_unit else q, batch.mask)
        taken = self.choices.indices(batch.action)
        rivals = q + _MARGIN * torch.ones_like(q).scatter_(-1, taken[..., None], 0)
        return self.choices.combine(at_action(rivals, greedy(rivals, mask)) - at_action(q, taken))

    def _q_and_target(self, steps: Steps, q: Array, next_value: Array) -> tuple[Array, Array]:
        """The two sides of the TD error, for each player or for a VDN team as one."""
        agent, vdn = self.config.agent, self.config.team.method == "vdn"
        choices, returns = self.choices, steps.returns
        q, mask = choices.split(q, steps.mask if agent.munchausen or agent.action_gap else None)
        taken = choices.combine(at_action(q, chosen := choices.indices(steps.action)))
        if vdn and steps.mask is not None:  # then each player holds the team's returns
            taken, next_value = td.team_sum(taken * steps.mask.any(-1)), td.team_sum(next_value)
            returns = returns[..., :1]
        target = td.td_target(returns, steps.discounts, next_value, agent.value_rescaling)
        if agent.munchausen:
            term = choices.combine(
                td.munchausen_term(q, chosen, mask, agent.munchausen_temperature)
            )
            target = target + agent.munchausen * (td.team_sum(term) if vdn else term)
        if isinstance(steps, TrainingBatch) and agent.trace:  # first priorities do without
            target = self._traced(steps, target, next_value)
        if agent.action_gap:
            gap = choices.combine(td.advantage(q, chosen, mask))
            target = target + agent.action_gap * (td.team_sum(gap) if vdn else gap)
        return taken, target

    def _traced(self, batch: TrainingBatch, target: Tensor, next_value: Tensor) -> Tensor:
        agent, valid = self.config.agent, batch.valid
        valid = valid if valid.shape == target.shape else valid.any(-1, keepdim=True)
        target, next_value = self._as_return(target), self._as_return(next_value)
        target = lambda_returns(
            target, next_value, batch.discounts, valid, agent.trace, agent.n_step
        )
        return td.rescale(target) if agent.value_rescaling else target

    def _standard_value(self, next_q: Array, next_target_q: Array, mask: Array | None) -> Array:
        if self.config.agent.munchausen:
            return td.soft_value(next_target_q, mask, self.config.agent.munchausen_temperature)
        return td.double_q_value(next_q, next_target_q, mask)

    def _as_return(self, q: Array) -> Array:
        return td.unrescale(q) if self.config.agent.value_rescaling else q

    @cached_property
    def _has_unit(self) -> bool:
        return isinstance(self.network, Network) and bool(self.network.values)

    @cached_property
    def _bends_at_unit(self) -> bool:
        """Whether the loss is the built-in Huber's, on the automatic output scale."""
        own = type(self).td_loss is ApeX.td_loss
        return (
            own and self.config.agent.loss == "huber" and self._has_unit and bool(self.network.unit)
        )

    @cached_property
    def _exploration(self) -> Callable[[Arrays, ExplorationContext], Acted]:
        if path := self.config.actors.exploration:
            with blaming("actors.exploration", path):
                return path.bind("actors.exploration")()
        return EzGreedy(self.config.actors, choices=self.choices)


class R2D2(ApeX):
    """The same learning rule on sequences, with a memory core in the network."""

    items = "sequences"
    config_keys = (*ApeX.config_keys, "agent.trace")
    defaults: ClassVar[dict[str, Any]] = {
        "agent.n_step": 2,
        "learner.batch_size": 32,
        "learner.lr": 1e-3,
    }
    cuda_graphs = True
