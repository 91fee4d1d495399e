"""A baseline for the errors that the time alone explains.

An episode's end that the agent cannot see, or the weather of a recorded year, gives the same error
to every step that is taken at that time, whatever its action. Such errors can be far larger than
the differences between actions. So the learner keeps a table of each time's mean gradient, and
takes most of it out, as a regression does with fixed effects. Steps are then compared with others
of the same time.

Wherever the network can learn the true values, the table falls to 0. So those values stay the
solution. Neither actors nor a deployed policy need the time.
"""

import torch
from torch import Tensor, nn

from ...core.spec import EnvSpec
from ..batch import Learners, TrainingBatch

_SLOTS = 65_521  # a prime, so that evenly spaced times fill them all
_RATE = 0.3  # at which a slot follows each batch that has its time
_TRUST_RATE = 0.01


class TimeTable(nn.Module):
    """Running means by slot, trusted as far as they have lately foretold new values."""

    means: Tensor
    moments: Tensor  # of the means: their covariance with new values, and their variance

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(_SLOTS))
        self.register_buffer("moments", torch.zeros(2))

    def forward(self, slots: Tensor, values: Tensor, weights: Tensor, learners: Learners) -> Tensor:
        """What it expected of `[n]` values, as a difference from their mean. Then it adds them."""
        pair = torch.stack([values, self.means.index_select(0, slots)])
        counted = weights.sign()
        totals = learners.sum(torch.cat([pair @ weights, torch.stack([weights, counted]).sum(1)]))
        pair -= (totals[:2] / totals[2])[:, None]
        values, known = pair
        expected = known * (self.moments[0] / (self.moments[1] + 1e-30)).clamp_(0, 1)

        weights = weights * (totals[3] / totals[2])  # 1 on average
        self.moments.lerp_(learners.sum(pair @ (known * weights)), _TRUST_RATE)
        sums = self.means.new_zeros(2, _SLOTS)
        sums[0].index_add_(0, slots, weights * (values - known))
        sums[1].index_add_(0, slots, counted)
        changes, counts = learners.sum(sums)
        self.means.addcdiv_(changes, counts.clamp_(min=1), value=_RATE)
        return expected


class TimeBaseline(nn.Module):
    """Takes out this `share` of what the episode's step count and any timestamp explain."""

    def __init__(self, spec: EnvSpec, share: float) -> None:
        super().__init__()
        self._share = share
        self._dated = [leaf for leaf in spec.leaves if leaf.timestamp and spec.players == 1]
        self.tables = nn.ModuleList(TimeTable() for _ in range(1 + len(self._dated)) if share)

    def forward(
        self,
        batch: TrainingBatch,
        losses: Tensor,
        errors: Tensor,
        values: Tensor,
        unit: Tensor | float,
    ) -> tuple[Tensor, Tensor]:
        """The same `[time, batch, player]` losses with a calmer gradient, and the errors' rest.

        The losses are those of `values`, which count in `unit`, and may have one more axis.
        """
        if not (self._share and losses.requires_grad):
            return losses, errors
        (slopes,) = torch.autograd.grad(losses.sum(), values, retain_graph=True)
        slopes = slopes.reshape(losses.numel(), -1).mean(1)
        weights, unexplained = batch.weights_for(losses).flatten() * batch.share, slopes
        for table, times in zip(self.tables, self._times(batch), strict=True):
            slots = (times % _SLOTS).expand_as(losses).flatten()
            unexplained = unexplained - table(slots, unexplained, weights, batch.learners)
        expected = (self._share * (unexplained - slopes)).view_as(losses)
        changes = (values - values.detach()).reshape(*losses.shape, -1).sum(-1)
        return losses + expected * changes, errors - expected * unit

    def _times(self, batch: TrainingBatch) -> list[Tensor]:
        assert batch.episode_steps is not None
        times = [batch.episode_steps]
        for leaf in self._dated:
            assert leaf.timestamp
            newest = batch.rows[leaf.name].reshape(*times[0].shape, leaf.stack, -1)[..., -1, :]
            times.append(newest[..., leaf.timestamp.index].long())
        return times
