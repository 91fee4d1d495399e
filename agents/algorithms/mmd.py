"""Magnetic mirror descent (Sokota et al. 2023): PPO with a pull towards a slowly moving policy.

Departures from the paper:
- The magnet is a running average of the weights.
- A log barrier keeps every legal move in play. Otherwise a line that nobody takes is forgotten, and
  an opponent could win there.
- Where the policy is stochastic and has no memory, the one that is deployed is the run's average.
"""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from ...configs.import_paths import ImportPath
from ...configs.schema import Config
from ...core.leaves import MASK
from ...core.spec import EnvSpec
from ...core.trees import Tree
from ..batch import TrainingBatch
from ..defaults import Defaults, observation_kind
from ..networks.network import TargetNetwork
from ..networks.sides import for_each_side
from ..optimizers import Optimizer, configured_optimizer
from ..rollouts import Minibatch, Rollouts
from ..tensors import Tensors
from .average_policy import AVERAGE, TARGET, AveragedNetwork, Reservoir
from .ppo import PPO

# Short rounds, as players circle an equilibrium the more, the later each learns of the other.
ALL_GAMES: Defaults = {
    "agent.gamma": 1.0,
    "agent.rollout_length": 8,
    "actors.envs": 512,
    "learner.batch_size": 1024,
    "learner.lr": 2e-3,
    "learner.soft_target": True,
    "learner.target_every": 35,
    "algorithm.kwargs.epochs": 2,
}
# Players who move at once circle the most, which a slower magnet damps.
SIMULTANEOUS: Defaults = {"learner.target_every": 100}
# Nothing circles here. But a policy meets few positions unless its play stays varied, and then its
# values say more than the games' results. The discount makes it win early, and lose late.
PERFECT_INFORMATION: Defaults = {
    "agent.gamma": 0.97,
    "agent.rollout_length": 16,
    "learner.batch_size": 256,
    "algorithm.kwargs.epochs": 1,
    "algorithm.kwargs.trace": 0.5,
    "algorithm.kwargs.value_weight": 4.0,
    "algorithm.kwargs.magnet_weight": 0.0,
    "algorithm.kwargs.entropy_weight": 0.2,
    "algorithm.kwargs.barrier_weight": 0.02,
    "algorithm.kwargs.fade": 0.3,
}
# A board has more to learn than a run has time for, so a dearer update pays.
OPEN_BOARDS: Defaults = {
    "learner.optimizer": "soap",
    "learner.batch_size": 512,
    "learner.lr": 3e-3,
    "algorithm.kwargs.trace": 0.6,
}
_LEAST_DEPTH = 0.1
_DEEP = 0.25  # moves of a player after its first, on average, from which the bonuses count in full
_HALF_FADED = 50_000  # updates, in a run that has no stop rule to go by


class MMD(PPO):
    """PPO for games with sides, with its regularisers and an average policy."""

    class Options(PPO.Options):
        magnet_weight: Annotated[float, Field(ge=0)] = 0.6
        """Of the policy's KL divergence from the magnet, which follows it over
        `learner.target_every` updates."""
        entropy_weight: Annotated[float, Field(ge=0)] = 0.04
        """Of the policy's entropy at the start, beside advantages with a deviation of 1."""
        barrier_weight: Annotated[float, Field(ge=0)] = 0.006
        """Of the log-probability of each legal move at the start."""
        fade: Annotated[float, Field(gt=0, le=1)] = 0.5
        """The share of these two weights that is left when the stop rule is used up."""

    config_keys: ClassVar[tuple[str, ...]] = (
        *PPO.config_keys,
        *("learner.target_every", "learner.soft_target"),
    )
    cuda_graphs = True
    strength: Tensor  # what is left of the weights that fade
    depth: Tensor  # the share of them that a game needs: with one move each, no line is forgotten

    @classmethod
    def defaults_for(cls, spec: EnvSpec, config: Config) -> dict[str, Any]:
        perfect = spec.sides and spec.sides.perfect_information
        found = ALL_GAMES | (PERFECT_INFORMATION if perfect else {})
        if spec.sides and not spec.sides.takes_turns:
            found |= SIMULTANEOUS
        if perfect and observation_kind(spec) != "vectors":
            found |= OPEN_BOARDS
        if config.env.library != "openspiel":  # whose games are sure to end, and quick to play
            found["algorithm.kwargs.epochs"] *= 2
            found["agent.gamma"] = min(found["agent.gamma"], 0.99)
        return found

    @functools.cached_property
    def averages(self) -> bool:
        return self.stochastic and not self.network_spec.core_size

    def make_network(self) -> nn.Module:
        if not self.averages:
            return super().make_network()
        return self.actor_critic(functools.partial(AveragedNetwork, whole=self.network_spec))

    def decide(self, outputs: Tensors, mask: Tensor | None) -> dict[str, Tree]:
        return super().decide(
            outputs | {"logits": outputs[AVERAGE]} if self.averages else outputs, mask
        )

    def setup_learner(self) -> None:
        super().setup_learner()
        for network in self.modules():
            if isinstance(network, AveragedNetwork):
                network.shows_average = False
        self.magnet = TargetNetwork(self.network, self.config.learner)
        self.reservoir = Reservoir(self.spec) if self.averages else None
        for name in ("strength", "depth"):
            self.register_buffer(name, torch.ones(()), persistent=False)

    def make_optimizers(self) -> dict[str, Optimizer]:
        """An average needs the policy to keep moving, so only its own rate falls by itself."""
        learner, networks = self.config.learner, list(self.network.modules())
        averages = [one.average for one in networks if isinstance(one, AveragedNetwork)]
        if not (own := [one for average in averages for one in average.parameters()]):
            return super().make_optimizers()
        # Rare situations count as much as others to an opponent, and plain Adam neglects them.
        fitting = learner.replacing({"optimizer": ImportPath("soap")})
        if learner.lr_decay_updates == "auto":
            learner = learner.replacing({"lr_decay_updates": None})
        others = [one for one in self.parameters() if one not in {*own}]
        return {
            "main": configured_optimizer(others, learner),
            "average": configured_optimizer(own, fitting),
        }

    def before_update(self) -> None:
        progress = self.progress or self.updates / (self.updates + _HALF_FADED)
        torch.mul(self.depth, self.options.fade**progress, out=self.strength)

    def after_update(self) -> None:
        self.magnet.follow(self.updates)

    def epochs(self, rollouts: Rollouts, outputs: Tensors, **extras: Any) -> Iterator[Minibatch]:
        policy, valid = self.distribution, rollouts.valid
        moves = valid.sum() / (valid & (rollouts.discounts == 0)).sum()
        self.depth.copy_(((moves - 1) / _DEEP).clamp(_LEAST_DEPTH, 1))
        if self.options.magnet_weight:
            magnet, _ = rollouts.current_and_next(self.magnet)
            extras["magnet"] = {name: magnet[name] for name in ("mean", "log_std") if policy.means}
            if policy.logits:
                extras["magnet"]["log_probs"] = policy.log_probs(magnet["logits"], rollouts.mask)
        if self.reservoir:
            self._remember(self.reservoir, rollouts, outputs["logits"])
        for _ in range(self.options.epochs):
            past = {"past": self.reservoir.sample(rollouts.valid.shape)} if self.reservoir else {}
            yield from rollouts.in_steps(**extras, **past)

    def regularizer(self, batch: TrainingBatch, outputs: Tensors, entropy: Tensor) -> Tensor:
        options, policy, mask = self.options, self.distribution, batch.mask
        bonus = options.entropy_weight * entropy
        if policy.logits:
            log_probs = policy.log_probs(outputs["logits"], mask)
            legal = log_probs if mask is None else log_probs * mask[..., : log_probs.shape[-1]]
            bonus = bonus + options.barrier_weight * legal.sum(-1)
        terms = -self.strength * bonus
        if weight := options.magnet_weight:
            terms = terms + weight * policy.divergence(outputs, batch.extras["magnet"], mask)
        return terms + self._average_loss(batch.extras["past"]) if self.averages else terms

    def _remember(self, reservoir: Reservoir, rollouts: Rollouts, logits: Tensor) -> None:
        rows, valid = rollouts.rows, rollouts.valid_on_host
        # A policy file has no reservoir, and one batch alone would soon overwrite its average.
        if not reservoir.seen and (self.updates or self.config.start.weights):
            reservoir.inherit(rows | {TARGET: self._average_log_probs(rows).exp()}, valid)
        odds = self.distribution.log_probs(logits, rollouts.mask).exp()
        reservoir.add(rows | {TARGET: odds}, valid)

    def _average_loss(self, past: Tensors) -> Tensor:
        return -(past[TARGET] * self._average_log_probs(past)).sum(-1)

    def _average_log_probs(self, rows: Tensors) -> Tensor:
        logits = for_each_side(self.network, rows, lambda one: one.average_logits(rows))
        return self.distribution.log_probs(logits, rows.get(MASK))
