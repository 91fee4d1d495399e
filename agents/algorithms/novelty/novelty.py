"""R2D2 with a bonus for novelty, after Never Give Up and Agent57 (Badia et al. 2020).

An episode's first visit to an observation earns 1/(how often the run has seen its rarest cell).
A second head learns the values of that bonus, apart from the task's. Each environment weighs the
two in its own way, and evaluation follows the task's alone.

Departures from the papers:
- Both kinds of novelty are counts. No embedding is learned, so none has to settle first.
- The learner counts over the run as it samples, so old items carry no stale bonus.
- Each head learns the values of its own greedy policy. The weights are fixed, with no bandit.
- An action that the run has never taken at a rare cell is valued as if it earned the largest bonus.
- Actors shun an action that they have already tried at this observation in this episode. Without
  that, a greedy policy spends most of a long episode in a loop.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from ....core.experience import EXTRAS, Arrays
from ....core.trees import Tree
from ...actions import Array, at_action, greedy
from ...algorithm import Loss
from ...batch import Steps, TrainingBatch
from ...exploration import Acted, ExplorationContext
from ...networks.heads import DuelingHead, rescale_head
from ...returns import valid_players
from ..q_learning import R2D2
from ..td import advantage, double_q_value, lambda_returns
from .counts import CellCounts, EpisodeCounts

_MEAN_BONUS = 0.04  # for a step, so that its values are near 1, as the task's are in their unit
_LOSS_WEIGHT = 0.25  # the shared layers serve the task first
_LARGEST_BONUS = 20  # in means
_AVERAGED_UPDATES = 100


class _TwoHeads(nn.Module):
    def __init__(self, task: nn.Module, novelty: nn.Module) -> None:
        super().__init__()
        self.task, self.novelty = task, novelty

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"q": self.task(features), "novelty_q": self.novelty(features)}

    def rescale(self, factor: Tensor) -> None:
        rescale_head(self.task, factor)


class Novelty(R2D2):
    """R2D2 whose network also gives `novelty_q`, and which stores whether a visit was the first."""

    class Options(R2D2.Options):
        bonus: float = Field(1.0, ge=0)
        """Multiplies all `weights`. 0 turns off the bonus and `repeat_penalty` too."""
        weights: tuple[float, ...] = Field((0, 0.03, 0.1, 10, 0, 0.03, 0.3, 10), min_length=1)
        """Of the bonus's values beside the task's, which count in units of the output scale. They
        are dealt out to the environments in turn."""
        repeat_penalty: float = Field(0.5, ge=0)
        """What an action loses for each earlier try, as a share of the legal values' range."""

    defaults = {"agent.n_step": 1, "agent.trace": 0.8, "agent.action_gap": 0.6}  # noqa: RUF012
    cuda_graphs = True
    mean_novelty: Tensor
    counted_updates: Tensor  # `updates`, where a graph sees them change

    def make_head(self, features: int) -> nn.Module:
        return _TwoHeads(super().make_head(features), DuelingHead(features, self.choices.count))

    def explore(self, outputs: Arrays, context: ExplorationContext) -> Acted:
        options, choices = self.options, self.choices
        if not options.bonus:
            return Acted(
                super().explore(outputs, context).action, np.zeros_like(outputs["q"][..., 0])
            )
        weights = np.take(self._weights, context.envs, mode="wrap")[:, None, None]
        q = outputs["q"] + weights * float(self.network.output_scale) * outputs["novelty_q"]
        counts = EpisodeCounts(context, self.spec.leaves, choices.count)
        scores, legal = choices.split(q, context.mask)
        best, worst = (at_action(scores, greedy(one, legal)) for one in (scores, -scores))
        q -= options.repeat_penalty * choices.combine(best - worst)[..., None] * counts.tries
        action = super().explore(outputs | {"q": q}, context).action
        counts.add(self._places_of(action, np.broadcast_to(np.arange(choices.count), q.shape)))
        return Acted(action, (counts.visits == 0).astype(np.float32))

    def first_errors(self, steps: Steps, outputs: Arrays, next_outputs: Arrays) -> None:
        """An actor lacks the run's counts, so new items get the highest priority."""

    def setup_learner(self) -> None:
        super().setup_learner()
        self.cells = CellCounts(self.spec.game_leaves)
        self.register_buffer("mean_novelty", torch.zeros(()))
        self.register_buffer("counted_updates", torch.zeros(()), persistent=False)

    def before_update(self) -> None:
        self.counted_updates.fill_(self.updates)

    def loss(self, batch: TrainingBatch) -> Loss:
        outputs, next_outputs = batch.current_and_next(self.network)
        next_targets = batch.next(self.target)
        task = self.loss_from(batch, outputs, next_outputs["q"], next_targets["q"])
        if not self.options.bonus:
            return task
        bonus, metrics = self.bonus(batch)
        agent, choices, discounts = self.config.agent, self.choices, batch.discounts
        following = next_outputs["novelty_q"], next_targets["novelty_q"], batch.next_mask
        value = choices.state_value(double_q_value, *following)
        target = bonus + discounts * value
        target = lambda_returns(target, value, discounts, batch.valid, agent.trace, agent.n_step)
        chosen = choices.indices(batch.action)
        q, mask = choices.split(outputs["novelty_q"], batch.mask)
        # Nothing else would raise the value of an action that was never taken at a rare place.
        hopes = target.view(*target.shape, *[1] * (q.dim() - 3)) + _MEAN_BONUS * _LARGEST_BONUS
        optimism = choices.combine(((hopes - q).relu() * self._untried(batch, mask)).mean(-1))
        target = target + agent.action_gap * choices.combine(advantage(q, chosen, mask))
        taken = choices.combine(at_action(q, chosen))
        losses = functional.huber_loss(taken, target, reduction="none") + optimism

        assert isinstance(task.total, Tensor) and task.errors is not None
        errors = (target - taken).abs() + optimism
        errors = task.errors.abs() + self.network.output_scale * errors.detach()
        return Loss(task.total + _LOSS_WEIGHT * batch.mean(losses), errors, metrics)

    @torch.no_grad()
    def bonus(self, batch: TrainingBatch) -> tuple[Tensor, dict[str, Any]]:
        """The `[time, batch, player]` bonus for where each step led, and metrics."""
        rows = batch.next_rows
        # The row of a player who has just left is blank.
        valid = valid_players(batch.valid, batch.next_mask)
        first_visits = rows[EXTRAS] * valid
        rarest = self.cells.add(_in_a_row(rows), valid.flatten(), batch.learners)
        # With 1/√count, a place that never looks the same twice would stay the best for too long.
        novelty = first_visits / rarest.clamp_(min=1).view_as(first_visits)
        share = 1 / (self.counted_updates + 1).clamp_(max=_AVERAGED_UPDATES)
        share = share.where(self.mean_novelty > 0, 1)  # as after a lost checkpoint
        self.mean_novelty.lerp_(batch.whole_mean(novelty), share)
        relative = (novelty / self.mean_novelty.clamp(min=1e-12)).clamp_(max=_LARGEST_BONUS)
        return _MEAN_BONUS * relative, {
            "first_visits": batch.mean(first_visits, weighted=False),
            "novelty": self.mean_novelty.clone(),
        }

    def _untried(self, batch: TrainingBatch, mask: Tensor | None) -> Tensor:
        """The legal choices that the run has never made where these steps were taken."""
        made = batch.returns.new_zeros(*batch.returns.shape, self.choices.count, dtype=torch.bool)
        places = torch.arange(self.choices.count, device=made.device).expand_as(made)
        made = (
            made.scatter_(-1, self._places_of(batch.action, places), True) & batch.valid[..., None]
        )
        tried = self.cells.add_choices(_in_a_row(batch.rows), made.flatten(0, 2), batch.learners)
        untried = self.choices.split(~tried.view_as(made), None)[0]
        return untried if mask is None else untried & mask

    def _places_of(self, action: Tree, places: Array) -> Array:
        """`[..., branch]`: which of the `[..., choices.count]` places make up these actions."""
        taken = at_action(self.choices.split(places, None)[0], self.choices.indices(action))
        return taken.reshape(*places.shape[:-1], -1)

    @cached_property
    def _weights(self) -> np.ndarray:
        return self.options.bonus * np.array(self.options.weights, np.float32)


def _in_a_row(rows: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: one.flatten(0, 2) for name, one in rows.items()}
