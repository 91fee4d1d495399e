"""Stored steps as an algorithm sees them, alike for transitions and for sequences.

Shapes begin with `[time, batch, player]`. A transition has one time, and a sequence has one for
each step after its burn-in. "Next" is where a step's n-step return ends, and its target bootstraps.
"""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

from ..core.trees import Tree
from .actions import Array
from .shapes import check_shape

if TYPE_CHECKING:
    from torch import Tensor, nn

Columns = dict[str, Array]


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


class Unroller(Protocol):
    """Runs networks on one batch's rows. The learner has one for each kind of item."""

    def rows(self) -> Columns: ...

    def next_rows(self) -> Columns: ...

    def current(self, network: "nn.Module") -> Columns: ...

    def next(self, network: "nn.Module") -> Columns: ...

    def current_and_next(self, network: "nn.Module") -> tuple[Columns, Columns]: ...


class Learners:
    """The learners that each have a part of a batch. This base class stands for one alone.

    A loss that changes a buffer combines its values here, so that all learners keep the same.
    Every learner must make the same calls, with shapes that do not depend on its part.
    """

    several = False

    def sum(self, tensor: "Tensor") -> "Tensor":
        """The sum of all learners' tensors, without gradients."""
        return tensor.detach()

    def gather(self, tensor: "Tensor") -> "Tensor":
        """All learners' tensors as `[learner, ...]`, without gradients."""
        return tensor.detach()[None]


ALONE = Learners()


@dataclass(frozen=True)
class TrainingBatch(Steps):
    """A batch in the learner. It handles stored states, burn-in, padding and importance weights."""

    _unroller: Unroller
    _player_weights: "Tensor"  # [time, batch, player] of each step in the loss
    _team_weights: "Tensor"  # [time, batch, 1]
    _oversampling: "Tensor"  # [1, batch, 1] that is left after the importance weights
    _credible: "Tensor"  # the size up to which errors count in full
    imitation: "Tensor | None" = None
    """`[1, batch, 1]` weights for a loss that imitates the actions: `start.imitation` as it fades
    for demonstrations, and 0 for the agent's own items. None in a run without demonstrations."""
    learners: Learners = ALONE
    """Combines values with the learners that have the other parts of this batch."""

    @property
    def valid(self) -> "Tensor":
        """`[time, batch, player]`: False past an episode's end, and for a player who is out."""
        return self._player_weights > 0

    @property
    def rows(self) -> Columns:
        """A network's inputs where the actions were taken."""
        return self._unroller.rows()

    @property
    def next_rows(self) -> Columns:
        return self._unroller.next_rows()

    def current(self, network: "nn.Module") -> Columns:
        """The network's outputs where the actions were taken, with gradients."""
        return self._unroller.current(network)

    def next(self, network: "nn.Module") -> Columns:
        """The network's outputs where the targets bootstrap, without gradients."""
        return self._unroller.next(network)

    def current_and_next(self, network: "nn.Module") -> tuple[Columns, Columns]:
        """Both, from one pass where that is quicker."""
        return self._unroller.current_and_next(network)

    def mean(self, values: "Tensor", weighted: bool = True) -> "Tensor":
        """The mean of `[time, batch, player]` values over the valid steps.

        For a loss it is `weighted` by importance weights, which are at most 1; for a metric it
        should not be. A value for a whole team has a player axis of length 1.
        """
        weights, team = self._player_weights, self._team_weights
        if getattr(values, "shape", None) != weights.shape:
            source = "whatever is passed to batch.mean"
            check_shape(source, values, weights.shape, team.shape, axes="time, batch, player")
            weights = team
        if not weighted:
            weights = (weights > 0) / (weights > 0).sum()
        return (values * weights).sum()

    def whole_mean(self, values: "Tensor") -> "Tensor":
        """The unweighted mean over the valid steps of all learners, for a running statistic."""
        mean = self.mean(values.detach(), weighted=False)
        if not self.learners.several:
            return mean
        each = self._player_weights
        count = ((each if values.shape == each.shape else self._team_weights) > 0).sum().float()
        return self.learners.sum(mean * count) / self.learners.sum(count)

    def tail_weights(self, errors: "Tensor", unit: "Tensor") -> "Tensor":
        """Factors on Huber's losses of `[time, batch, player]` errors, with its bend at `unit`.

        Huber's loss alone would ignore a large loss or prize that comes seldom. With these it
        counts in full, unless it is so rare that it is an outlier.
        """
        counted = errors.detach().abs().minimum(self._credible)
        return (counted / (unit * self._oversampling)).clamp(min=1)

    def replace(self, **changes: Any) -> Self:
        """A copy with other fields, such as `returns` with a bonus."""
        for name, value in changes.items():
            if hasattr(before := getattr(self, name), "shape"):
                check_shape(f"batch.replace: {name}", value, before.shape)
        return dataclasses.replace(self, **changes)
