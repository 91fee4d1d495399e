"""Stored steps as an algorithm sees them, alike for transitions and for sequences.

Shapes begin with `[time, batch, player]`. A transition has one time, and a sequence has one for
each step after its burn-in. "Next" is where a step's n-step return ends, and its target bootstraps.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..core.errors import ConfigError
from ..core.experience import at
from ..core.trees import Tree
from .actions import Array
from .shapes import check_shape, state_shape_of
from .tensors import Tensors

# The names of a batch's tensors, beside its `rows/…` and `records/…`.
PLAYER_WEIGHTS, TEAM_WEIGHTS, OVERSAMPLING = "player_weights", "team_weights", "oversampling"
FirstState = Callable[[nn.Module, tuple[int, ...]], Tensor]  # of a network, with this shape


@dataclass(frozen=True)
class Steps:
    """Actions and what followed them: NumPy arrays in an actor, and tensors in the learner."""

    action: Tree
    """`[time, batch, player, ...]` actions taken, as `explore` gave them."""
    extras: Tree
    """What `explore` stored with each action."""
    mask: Array | None
    """`[time, batch, player, action]` legal actions, or None if the environment has no mask."""
    next_mask: Array | None
    returns: Array
    """`[time, batch, player]` discounted sums of up to `agent.n_step` rewards."""
    discounts: Array
    """`[time, batch, 1]` factors on the next value: γᵏ after k steps, or 0 after termination."""


class Learners:
    """The learners that each have a part of a batch. This base class stands for one alone.

    A loss that changes a buffer combines its values here, so that all learners keep the same.
    Every learner must make the same calls, with shapes that do not depend on its part.
    """

    several = False
    rank, count = 0, 1

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of all learners' tensors, without gradients."""
        return tensor.detach()

    def gather(self, tensor: Tensor) -> Tensor:
        """All learners' tensors as `[learner, ...]`, without gradients."""
        return tensor.detach()[None]


ALONE = Learners()


@dataclass(frozen=True)
class TrainingBatch(Steps):
    """A batch in the learner. It handles stored states, burn-in, padding and importance weights."""

    _rows: Tensors  # from the first trained time to the last that a target bootstraps from
    _next: slice | tuple[Any, ...]  # where targets bootstrap: one time, or a sequence's many
    _first_state: FirstState
    _player_weights: Tensor  # [time, batch, player] of each step in the loss
    _team_weights: Tensor  # [time, batch, 1]
    _oversampling: Tensor  # [1, batch, 1] that is left after the importance weights
    _credible: Tensor  # the size up to which errors count in full
    imitation: Tensor | None = None
    """`[1, batch, 1]` weights for a loss that imitates the actions: `start.imitation` as it fades
    for demonstrations, and 0 for the agent's own items. None in a run without demonstrations."""
    episode_steps: Tensor | None = None
    """`[time, batch, 1]` steps since the episode's start. None without `agent.time_baseline`."""
    learners: Learners = ALONE
    """Combines values with the learners that have the other parts of this batch."""
    share: float = 1.0
    """The factor on this part's loss, which makes its weights comparable with the others'."""

    @property
    def valid(self) -> Tensor:
        """`[time, batch, player]`: False past an episode's end, and for a player who is out."""
        return self._player_weights > 0

    @property
    def rows(self) -> Tensors:
        """A network's inputs where the actions were taken."""
        return at(self._rows, slice(len(self.returns)))

    @property
    def next_rows(self) -> Tensors:
        self._check_has_next()
        return {name: column[self._next] for name, column in self._rows.items()}

    def current(self, network: nn.Module) -> Tensors:
        """The network's outputs where the actions were taken, with gradients."""
        return self._run(network, self.rows)

    @torch.no_grad()
    def next(self, network: nn.Module) -> Tensors:
        """The network's outputs where the targets bootstrap, without gradients."""
        if isinstance(self._next, slice):
            return self._run(network, self.next_rows)
        return self.current_and_next(network)[1]

    def current_and_next(self, network: nn.Module) -> tuple[Tensors, Tensors]:
        """Both, from one pass where that is quicker."""
        if isinstance(self._next, slice):
            return self.current(network), self.next(network)
        self._check_has_next()
        outputs = self._run(network, self._rows)
        following = {name: one.detach()[self._next] for name, one in outputs.items()}
        return at(outputs, slice(len(self.returns))), following

    def mean(self, values: Tensor, weighted: bool = True) -> Tensor:
        """The mean of `[time, batch, player]` values over the valid steps.

        For a loss it is `weighted` by importance weights, which are at most 1; for a metric it
        should not be. A value for a whole team has a player axis of length 1.
        """
        weights = self.weights_for(values)
        if not weighted:
            weights = (weights > 0) / (weights > 0).sum().clamp(min=1)
        return (values * weights).sum()

    def weights_for(self, values: Tensor) -> Tensor:
        """The weight that `mean` gives to each of these values. It is 0 for padding."""
        each, team = self._player_weights, self._team_weights
        if getattr(values, "shape", None) == each.shape:
            return each
        source = "whatever is passed to batch.mean"
        check_shape(source, values, each.shape, team.shape, axes="time, batch, player")
        return team

    def whole_mean(self, values: Tensor) -> Tensor:
        """The unweighted mean over the valid steps of all learners, for a running statistic."""
        mean = self.mean(values.detach(), weighted=False)
        if not self.learners.several:
            return mean
        count = (self.weights_for(values) > 0).sum().float()
        return self.learners.sum(mean * count) / self.learners.sum(count)

    def tail_weights(self, errors: Tensor, unit: Tensor) -> Tensor:
        """Factors on Huber's losses of `[time, batch, player]` errors, with its bend at `unit`.

        Huber's loss alone would ignore a large loss or prize that comes seldom. With these it
        counts in full, unless it is so rare that it is an outlier. A change in value, as at an
        episode's sudden end, is never an outlier.
        """
        errors = errors.detach()
        change = (errors - self.returns[..., : errors.shape[-1]]).abs()
        counted = errors.abs().minimum(self._credible + change)
        return (counted / (unit * self._oversampling)).clamp(min=1)

    def replace(self, **changes: Any) -> Self:
        """A copy with other fields, such as `returns` with a bonus."""
        for name, value in changes.items():
            if name not in {field.name for field in dataclasses.fields(self)}:
                raise ConfigError(
                    f"batch.replace cannot change {name}. To give a network other inputs, call it "
                    "yourself, as in `network(batch.rows | {name: tensor})`"
                )
            if hasattr(before := getattr(self, name), "shape"):
                check_shape(f"batch.replace: {name}", value, before.shape)
        return dataclasses.replace(self, **changes)

    def _run(self, network: nn.Module, rows: Tensors) -> Tensors:
        return run_network(network, rows, self._first_state)

    def _check_has_next(self) -> None:
        if len(next(iter(self._rows.values()))) == len(self.returns):
            raise ConfigError("a minibatch from in_steps has no next rows. Use in_sequences.")


def run_network(network: nn.Module, rows: Tensors, first_state: FirstState) -> Tensors:
    shape = state_shape_of(network)
    result = network(rows, shape and first_state(network, shape))
    if not (isinstance(result, tuple) and isinstance(result[0], dict)):
        raise ConfigError("a batch's network should give (a dict of outputs, its state)")
    return result[0]
