"""Ape-X (Horgan et al. 2018) and R2D2 (Kapturowski et al. 2019): n-step double Q-learning with a
dueling network, on transitions and on sequences. `q_parts.py` has what plugs into it.

Departures from the papers:
- The replay ratio is enforced, and the optimiser is Adam.
- By default the target network also chooses the next action, and the errors that the time explains
  are left out.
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

from ...configs.schema import Config
from ...core.experience import Arrays
from ...core.spec import EnvSpec
from ...core.trees import Tree
from ..actions import Array, at_action, greedy
from ..algorithm import Algorithm, Loss
from ..batch import Steps, TrainingBatch
from ..exploration import Acted, ExplorationContext
from ..networks.heads import DuelingHead, GuessHead, SharingHead, build_custom_head
from ..networks.network import Network, TargetNetwork, standard_network
from ..networks.sets import PickingHead
from ..shapes import blaming, check_shape
from ..tensors import Tensors
from . import td
from .choices import Choices, make_choices
from .epsilon_greedy import EzGreedy
from .q_defaults import PICKS, sequence_defaults, transition_defaults
from .q_parts import FURTHER_LOSSES, MIXERS
from .time_baseline import TimeBaseline


class ApeX(Algorithm):
    """Q-learning on transitions. The network's output `q` has a Q-value for each of `choices`.

    A variant overrides `make_head`, `explore`, `bootstrap_value` or `td_loss`.
    """

    config_keys: ClassVar[tuple[str, ...]] = (
        *("agent.loss", "agent.value_rescaling", "agent.action_gap"),
        *("agent.action_gap_limit", "agent.double_q", "agent.time_baseline"),
        *("agent.munchausen", "agent.munchausen_temperature"),
        *("agent.bins", "agent.joint_limit", "agent.network.head"),
        *("agent.network.output_scale", "agent.network.scale_factor"),
        *("team.method", "team.auxiliary_weight"),
        *("actors.exploration", "actors.hold", "actors.patience", "actors.redraw_epsilon"),
        *("actors.epsilon", "actors.epsilon_spread", "actors.epsilon_decay_updates"),
        *("learner.target_every", "learner.soft_target"),
    )
    defaults: ClassVar[dict[str, Any]] = {
        "agent.time_baseline": 0.9,
        "learner.lr_decay_updates": "auto",
    }
    cuda_graphs = True
    network: Any

    @classmethod
    def defaults_for(cls, spec: EnvSpec, config: Config) -> dict[str, Any]:
        rule = "defaults", "explore", "decide", "loss", "bootstrap_value"
        plain = all(getattr(cls, name) is getattr(ApeX, name) for name in rule)
        found = transition_defaults(spec, config, plain) if cls.items == "transitions" else {}
        return found | (PICKS if spec.picked else {})

    @cached_property
    def choices(self) -> Choices:
        """The actions as a finite list. For a `Discrete` space, they are just its own."""
        return make_choices(self.spec.action_space, self.config.agent)

    def make_network(self) -> nn.Module:
        team = self.spec.team if self.spec.labels else None
        network = Network(self.network_spec, self.make_head, values="q", show_features=bool(team))
        if team:
            network.guess = GuessHead(network.features, team)
        return network

    def make_head(self, features: int) -> nn.Module:
        """A module from `[..., features]` to `[..., choices.count]` Q-values."""
        if path := self.config.agent.network.head:
            return build_custom_head(path, features, self.choices.count)
        if self.spec.picked:
            return PickingHead(features, self.network_spec)
        if (basis := self.choices.basis()) is None:
            return DuelingHead(features, self.choices.count)
        return SharingHead(features, basis, own_terms=self.choices.interacts)

    def explore(self, outputs: Arrays, context: ExplorationContext) -> Acted:
        return self._exploration(outputs, context)

    def decide(self, outputs: Tensors, mask: Tensor | None) -> dict[str, Tree]:
        shape = (*next(iter(outputs.values())).shape[:2], self.choices.count)
        shape = mask.shape if self.spec.picked and mask is not None else shape
        source = f"{type(self).__name__}: the head, as the output q,"
        q = check_shape(source, outputs.get("q"), shape, axes="batch, player, action")
        scores, legal = self.choices.split(q, mask)
        best = greedy(scores, legal)
        if (gap := self.config.agent.action_gap) and self.network_spec.true_gaps:
            # As if never widened, in a form that keeps a head's −inf.
            top = self.choices.spread(at_action(scores, best))
            narrowed, limit = (1 - gap) * q + gap * top, self._gap_limit
            q = narrowed if limit is None else narrowed.minimum(q + gap * limit)
        return {
            "action": self.choices.action(best),
            "q_values": self.with_origin(self._as_return(q)),
        }

    def setup_learner(self) -> None:
        self.target = TargetNetwork(self.network, self.config.learner)
        self.time_baseline = TimeBaseline(self.spec, self.config.agent.time_baseline)

    def loss(self, batch: TrainingBatch) -> Loss:
        if self.config.agent.munchausen or not self.config.agent.double_q:
            outputs = batch.current(self.network)
            next_q = next_target_q = batch.next(self.target)["q"]
        else:
            outputs, next_outputs = batch.current_and_next(self.network)
            next_q, next_target_q = next_outputs["q"], batch.next(self.target)["q"]
        return self.loss_from(batch, outputs, next_q, next_target_q)

    def loss_from(
        self, batch: TrainingBatch, outputs: Tensors, next_q: Tensor, next_target_q: Tensor
    ) -> Loss:
        """The loss, for a variant that makes the networks' passes itself to use further outputs."""
        next_value = self.choices.state_value(
            self._bootstrap, next_q, next_target_q, batch.next_mask
        )
        q, target = self._q_and_target(batch, outputs["q"], next_value)
        losses = self.td_loss(scaled := self._in_units(q), self._in_units(target))
        check_shape(f"{type(self).__name__}.td_loss", losses, q.shape)
        errors = target - q.detach()
        built_in = type(self).td_loss is ApeX.td_loss
        if built_in and self.config.agent.loss == "huber" and self._has_unit:
            losses = losses * batch.tail_weights(errors, self.network.output_scale)
        if baseline := getattr(self, "time_baseline", None):  # a variant may set up its own modules
            losses, rest = baseline(batch, losses, errors, scaled, self._unit)
            errors = rest if built_in else errors  # another loss's slope is no error
        for further_loss in FURTHER_LOSSES:
            if (further := further_loss(self, batch, outputs)) is not None:
                losses = losses + further
        return Loss(batch.mean(losses), errors)

    def bootstrap_value(self, next_q: Array, next_target_q: Array, mask: Array) -> Array:
        """The `[...]` values of the next states, from both networks' `[..., action]` Q-values."""
        if self.config.agent.munchausen:
            return td.soft_value(next_target_q, mask, self.config.agent.munchausen_temperature)
        return td.double_q_value(next_q, next_target_q, mask)

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """A loss for each element, in the output's unit and before importance weights."""
        return td.error_loss(self.config.agent.loss, q, target)

    def after_update(self) -> None:
        self.target.follow(self.updates)

    def first_errors(
        self, steps: Steps, outputs: Arrays, next_outputs: Arrays
    ) -> np.ndarray | None:
        """TD errors, with the Q-values that chose the actions standing in for both networks."""
        next_q, mask = self.choices.split(next_outputs["q"], steps.next_mask)
        next_value = self.choices.combine(ApeX.bootstrap_value(self, next_q, next_q, mask))
        q, target = self._q_and_target(steps, outputs["q"], next_value)
        return target - q

    def value_estimate(self, outputs: Arrays, action: Any, mask: np.ndarray | None) -> np.ndarray:
        mixer = MIXERS[self.config.team.method]
        returns = self._as_return(mixer.value(self.choices.value_of(outputs["q"], action), mask))
        playing = None if mask is None else mixer.valid(mask.any(-1))
        return self.with_origin(np.average(returns, 1, playing))

    def _q_and_target(self, steps: Steps, q: Array, next_value: Array) -> tuple[Array, Array]:
        """The two sides of the TD error: the value of the action taken, and its n-step target."""
        agent, choices, mixer = self.config.agent, self.choices, MIXERS[self.config.team.method]
        taken = mixer.value(choices.value_of(q, steps.action), steps.mask)
        returns, next_value = mixer.returns(steps.returns), mixer.value(next_value)
        target = td.td_target(returns, steps.discounts, next_value, agent.value_rescaling)

        def term(equation: Callable[..., Array], *settings: Any) -> Array:
            scores, mask = choices.split(q, steps.mask)
            values = equation(scores, choices.indices(steps.action), mask, *settings)
            return mixer.value(choices.combine(values))

        if agent.munchausen:
            log_policy = term(td.munchausen_term, agent.munchausen_temperature)
            target = target + agent.munchausen * log_policy
        if agent.trace and isinstance(steps, TrainingBatch):  # first priorities do without
            plain = self._as_return(target), self._as_return(next_value), steps.discounts
            target = td.lambda_returns(*plain, mixer.valid(steps.valid), agent.trace, agent.n_step)
            target = td.rescale(target) if agent.value_rescaling else target
        if agent.action_gap:
            target = target + agent.action_gap * term(td.advantage, self._gap_limit)
        return taken, target

    def _bootstrap(self, next_q: Tensor, next_target_q: Tensor, mask: Tensor | None) -> Tensor:
        """Calls `bootstrap_value`. A variant's always gets a mask, with a legal action in each row,
        so it need not know of the states that have none, and are worth 0."""
        if type(self).bootstrap_value is ApeX.bootstrap_value:
            return self.bootstrap_value(next_q, next_target_q, mask)
        mask = torch.ones_like(next_q, dtype=torch.bool) if mask is None else mask
        over = ~mask.any(-1)
        value = self.bootstrap_value(next_q, next_target_q, mask | over[..., None])
        check_shape(f"{type(self).__name__}.bootstrap_value", value, over.shape)
        return value.masked_fill(over, 0)

    def _as_return(self, q: Array) -> Array:
        return td.unrescale(q) if self.config.agent.value_rescaling else q

    def _in_units(self, values: Tensor) -> Tensor:
        return self.network.in_units(values) if self._has_unit else values

    @property
    def _unit(self) -> Tensor | float:
        return self.network.output_scale if self._has_unit else 1.0

    @property
    def _gap_limit(self) -> Tensor | float | None:
        limit = self.config.agent.action_gap_limit
        return limit and limit * getattr(self.network, "output_scale", 1.0)

    @cached_property
    def _has_unit(self) -> bool:
        """Whether the output scale is automatic. A variant's network may have no scale at all."""
        return bool((standard := standard_network(self.network)) and standard.unit)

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
        "learner.lr": 1.5e-3,
    }
    cuda_graphs = True

    @classmethod
    def defaults_for(cls, spec: EnvSpec, config: Config) -> dict[str, Any]:
        found = sequence_defaults(spec, config) if cls.defaults is R2D2.defaults else {}
        return found | (PICKS if spec.picked else {})
