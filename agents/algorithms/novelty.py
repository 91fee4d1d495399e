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
- A set's items count wherever they stand, and a pick is known by its item, not by its index.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from ...configs.schema import Config
from ...core.experience import EXTRAS, Arrays
from ...core.leaves import Leaf
from ...core.spec import EnvSpec
from ...core.trees import Tree
from ..actions import Array, at_action, greedy
from ..algorithm import Loss
from ..batch import ALONE, Learners, Steps, TrainingBatch
from ..exploration import Acted, ExplorationContext
from ..networks.heads import DuelingHead, rescale_head
from ..networks.sets import Items, PickingHead, scores_items
from ..returns import valid_players
from ..tensors import Tensors
from .q_learning import R2D2
from .td import advantage, double_q_value, lambda_returns

_MEAN_BONUS = 0.04  # for a step, so that its values are near 1, as the task's are in their unit
_LOSS_WEIGHT = 0.25  # the shared layers serve the task first
_LARGEST_BONUS = 20  # in means
_AVERAGED_UPDATES = 100

_SLOTS = 2**19  # of the run's counts
_LEVELS = 6  # to twice as many, that a value's range is cut into
_WHOLE_RANGE = 32  # up to which whole numbers are kept apart
_WILD = 1000  # times a batch's range, at which the kept range is an outlier's and is given up
_SIDE = 16  # pixels, to which larger images are averaged down
_ALL_PAIRS = 16  # values, up to which each is paired with every other
_MIXER = 0x9E3779B4  # even, so that a value paired with itself loses no bit
_ODD = 0x5851F42D4C957F2D  # multiplying by it stirs the bits upwards
_SLOT_BITS, _COUNT_BITS = 12, 8  # of an episode's table


class CountedSet(NamedTuple):
    """One of an observation's sets, as the counts read it."""

    column: str  # of its flags
    leaves: Sequence[Leaf]
    pick: bool = False  # whether its slots are the last choices


class _TwoHeads(nn.Module):
    def __init__(self, task: nn.Module, novelty: nn.Module) -> None:
        super().__init__()
        self.task, self.novelty = task, novelty

    def forward(self, features: Tensor, *items: Items) -> dict[str, Tensor]:
        return {"q": self.task(features, *items), "novelty_q": self.novelty(features, *items)}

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

    defaults: ClassVar[dict[str, Any]] = {
        "agent.n_step": 1,
        "agent.trace": 0.8,
        "agent.action_gap": 0.6,
        "agent.time_baseline": 0.0,
        "agent.burn_in": 0,
        "agent.network.core": "linear",  # memory gets the greedy policy out of loops
        "actors.epsilon": 0.25,
        "actors.epsilon_spread": 2,
        "actors.epsilon_decay_updates": 100,
        "actors.hold": 1,
        "learner.lr": 1e-3,
        "learner.lr_decay_updates": None,  # the reward may turn up only near the run's end
    }
    cuda_graphs = True
    mean_novelty: Tensor
    counted_updates: Tensor  # `updates`, where a graph sees them change

    @classmethod
    def defaults_for(cls, spec: EnvSpec, config: Config) -> dict[str, Any]:
        """Sequences do not overlap, and its own core needs no further dense layers. A variant's
        defaults may have changed their length, or the core."""
        if cls.defaults is not Novelty.defaults:
            return {}
        other_core = "core" in config.agent.network.model_fields_set
        layers = {} if other_core else {"agent.network.hidden": []}
        return layers | {"agent.stride": config.agent.sequence_length}

    def make_head(self, features: int) -> nn.Module:
        if scores_items(task := super().make_head(features)):
            return _TwoHeads(task, PickingHead(features, self.network_spec))
        return _TwoHeads(task, DuelingHead(features, self.choices.count))

    @functools.cached_property
    def _sets(self) -> list[CountedSet]:
        spec = self.spec
        return [CountedSet(one.column, spec.leaves_of(one), one.pick) for one in spec.sets]

    def explore(self, outputs: Arrays, context: ExplorationContext) -> Acted:
        options, choices = self.options, self.choices
        if not options.bonus:
            action = super().explore(outputs, context).action
            return Acted(action, np.zeros_like(outputs["q"][..., 0]))
        weights = options.bonus * np.array(options.weights, np.float32)
        weights = weights.take(context.envs, mode="wrap")[:, None, None]
        q = outputs["q"] + weights * float(self.network.output_scale) * outputs["novelty_q"]
        counts = EpisodeCounts(context, self.spec.plain_leaves, q.shape[-1], self._sets)
        scores, legal = choices.split(q, context.mask)
        best, worst = (at_action(scores, greedy(one, legal)) for one in (scores, -scores))
        q -= options.repeat_penalty * choices.combine(best - worst)[..., None] * counts.tries
        action = super().explore(outputs | {"q": q}, context).action
        counts.add(self._places_of(action, np.broadcast_to(np.arange(q.shape[-1]), q.shape)))
        return Acted(action, (counts.visits == 0).astype(np.float32))

    def first_errors(self, steps: Steps, outputs: Arrays, next_outputs: Arrays) -> None:
        """An actor lacks the run's counts, so new items get the highest priority."""

    def setup_learner(self) -> None:
        super().setup_learner()
        plain = [leaf for leaf in self.spec.game_leaves if leaf in self.spec.plain_leaves]
        self.cells = CellCounts(plain, self._sets)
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
        shortfalls = (hopes - q).relu() * self._untried(batch, mask, outputs["q"].shape[-1])
        if self.spec.picked and mask is not None:  # so that padding changes nothing
            optimism = shortfalls.sum(-1) / mask.sum(-1).clamp(min=1)
        else:
            optimism = choices.combine(shortfalls.mean(-1))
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

    def _untried(self, batch: TrainingBatch, mask: Tensor | None, count: int) -> Tensor:
        """The legal choices that the run has never made where these steps were taken."""
        made = batch.returns.new_zeros(*batch.returns.shape, count, dtype=torch.bool)
        places = torch.arange(count, device=made.device).expand_as(made)
        made.scatter_(-1, self._places_of(batch.action, places), True)
        made &= batch.valid[..., None]
        tried = self.cells.add_choices(_in_a_row(batch.rows), made.flatten(0, 2), batch.learners)
        untried = self.choices.split(~tried.view_as(made), None)[0]
        return untried if mask is None else untried & mask

    def _places_of(self, action: Tree, places: Array) -> Array:
        """`[..., branch]`: which of the `[..., choices.count]` places make up these actions."""
        taken = at_action(self.choices.split(places, None)[0], self.choices.indices(action))
        return taken.reshape(*places.shape[:-1], -1)


def _in_a_row(rows: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: one.flatten(0, 2) for name, one in rows.items()}


class _Cells(nn.Module):
    """Hashes values to cells, each of which stands for one or two of them, rounded.

    A pixel has a cell for each two neighbouring channels. Other values have one for each pair if
    they are few, and else one each. A cell has few levels, so even pure noise soon has no rare one
    to offer, while it would never repeat a whole observation.
    """

    pairs: Tensor
    salts: Tensor

    def __init__(self, leaves: Sequence[Leaf], family: int = 0) -> None:
        super().__init__()
        self._levels = {leaf.name: _Levels(leaf) for leaf in leaves}
        self.levels = nn.ModuleList(self._levels.values())
        pairs, others, end = [], [], 0
        for leaf, levels in zip(leaves, self._levels.values(), strict=True):
            start, end = end, end + levels.pixels * levels.channels
            if leaf.height_axis is None:
                others += range(start, end)
            else:
                for pixel in np.arange(start, end).reshape(-1, levels.channels).tolist():
                    pairs += zip(pixel, pixel[1:] + pixel[:1], strict=True)  # in a ring
        few = 1 < len(others) <= _ALL_PAIRS
        pairs += itertools.combinations(others, 2) if few else zip(others, others, strict=True)
        self.register_buffer("pairs", torch.tensor(pairs).T.contiguous(), persistent=False)
        salts = _stir(torch.arange(1, end + 1) + (family << 32))
        self.register_buffer("salts", salts, persistent=False)

    def forward(self, rows: Tensors, valid: Tensor | None, learners: Learners) -> Tensor:
        """The `[n, cell]` slots of `[n, ...]` values."""
        rounded = [
            levels(rows[name], valid, learners).flatten(1) for name, levels in self._levels.items()
        ]
        hashes = _stir(torch.cat(rounded, 1) + self.salts)
        first, second = (hashes.index_select(1, places) for places in self.pairs)
        return first.add_(second, alpha=_MIXER).bitwise_and_(_SLOTS - 1)


class CellCounts(_Cells):
    """Counts the cells of observations. A set adds its size as a value, and each item's cells."""

    counts: Tensor
    choices: Tensor

    def __init__(self, leaves: Sequence[Leaf], sets: Sequence[CountedSet] = ()) -> None:
        sizes = [Leaf(("qtroupe", one.column), (), "int16") for one in sets]
        super().__init__([*leaves, *sizes])
        self._sets = list(zip(sets, sizes, strict=True))
        each = ([leaf.item for leaf in one.leaves] for one in sets)
        self.items = nn.ModuleList(_Cells(own, family) for family, own in enumerate(each, 1))
        self.register_buffer("counts", torch.zeros(_SLOTS))
        self.register_buffer("choices", torch.zeros(_SLOTS))

    def add(self, rows: Tensors, valid: Tensor, learners: Learners = ALONE) -> Tensor:
        """Counts the `[n]` valid ones of `[n, ...]` observations, and gives their lowest counts."""
        cells, real, _ = self._cells(rows, valid, learners)
        _count(self.counts, cells, (valid[:, None] & real).float(), learners)
        return _look_up(self.counts, cells).amin(1)

    def add_choices(self, rows: Tensors, made: Tensor, learners: Learners = ALONE) -> Tensor:
        """Notes `[n, choice]` flags at each observation's rarest cell, and gives all it has had."""
        cells, _, picks = self._cells(rows, None, learners)
        choices = torch.arange(made.shape[1], device=made.device).expand_as(made)
        if picks is not None:  # an item is known by its own rarest cell
            further = made.shape[1] - picks.shape[1]
            choices = torch.cat([choices[:, :further], further + self._rarest(picks)], 1)
        slots = _stir(_SLOTS * choices + self._rarest(cells)[:, None]).bitwise_and_(_SLOTS - 1)
        _count(self.choices, slots, made.float(), learners)
        return _look_up(self.choices, slots) > 0

    def _rarest(self, cells: Tensor) -> Tensor:
        return at_action(cells, _look_up(self.counts, cells).min(-1).indices)

    def _cells(
        self, rows: Tensors, valid: Tensor | None, learners: Learners
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The `[n, cell]` slots, which of them are real, and `[n, item, cell]` of a picked set.

        Where there is no item, the observation's first cell stands in.
        """
        sizes = {size.name: rows[one.column].sum(-1) for one, size in self._sets}
        cells, picks = self(rows | sizes, valid, learners), None
        real = torch.ones_like(cells, dtype=torch.bool)
        for (one, _), cells_of in zip(self._sets, self.items, strict=True):
            present = rows[one.column]
            values = {leaf.name: rows[leaf.name].flatten(0, 1) for leaf in one.leaves}
            counted = None if valid is None else (present & valid[:, None]).flatten()
            own = cells_of(values, counted, learners).unflatten(0, present.shape)
            there, picks = present[..., None].expand_as(own), own if one.pick else picks
            cells = torch.cat([cells, own.flatten(1).where(there.flatten(1), cells[:, :1])], 1)
            real = torch.cat([real, there.flatten(1)], 1)
        return cells, real, picks


class _Levels(nn.Module):
    """Rounds one leaf's `[n, *seen_shape]` values to `[n, pixel, channel]` levels of their range.

    A level is the bits of its lower edge. A leaf that is no image is one pixel. Steps are powers of
    two, so that the levels stay where they are until a range has doubled.
    """

    low: Tensor
    high: Tensor
    down: Tensor
    across: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._leaf, axis = leaf, leaf.height_axis
        self._sides = () if axis is None else leaf.shape[axis : axis + 2]
        self.pixels = math.prod(min(side, _SIDE) for side in self._sides)
        self.channels = math.prod(leaf.shape) // math.prod(self._sides)
        self._shrinks = self.pixels < math.prod(self._sides)
        largest = torch.finfo(torch.float32).max
        # Times and large counts differ by less than float32 can tell.
        self._wide = not (leaf.sizes or self._sides or np.can_cast(leaf.dtype, np.float32))
        dtype = torch.float64 if self._wide else torch.float32
        self.register_buffer("low", torch.full((self.channels,), largest, dtype=dtype))
        self.register_buffer("high", -self.low)
        for name, side in zip(("down", "across"), self._sides, strict=False):
            self.register_buffer(name, _windows(side), persistent=False)

    def forward(self, values: Tensor, valid: Tensor | None, learners: Learners) -> Tensor:
        """The `[n]` valid ones widen the range first."""
        values = self._as_pixels(values)
        if self._leaf.sizes:
            return values.view(torch.int32)
        if valid is not None:
            low = values.amin(1).where(valid[:, None], math.inf).amin(0)
            high = values.amax(1).where(valid[:, None], -math.inf).amax(0)
            low, high = learners.gather(low).amin(0), learners.gather(high).amax(0)
            wild = (high > low) & (self.high - self.low > _WILD * (high - low))
            self.low.copy_(low.where(wild, low.minimum(self.low)))
            self.high.copy_(high.where(wild, high.maximum(self.high)))
        span = self.high - self.low
        step = (span / _LEVELS).where(span > 0, 1).log2().floor().exp2()
        if self._leaf.numpy_dtype.kind != "f" and not self._shrinks:
            step = step.where(span > _WHOLE_RANGE, 1)
        edges = (values / step).floor_() * step + 0.0  # which makes −0 into 0
        bits = (coarse := edges.float()).view(torch.int32)
        if self._wide:  # stirred, so that the two parts do not cancel
            return bits + _stir((edges - coarse).float().view(torch.int32).long()).int()
        return bits

    def _as_pixels(self, values: Tensor) -> Tensor:
        leaf = self._leaf
        values = (values[:, -1] if leaf.stack > 1 else values).to(self.low.dtype)
        if (axis := leaf.height_axis) is None:
            return values.reshape(-1, 1, self.channels)
        images = values.movedim((axis + 1, axis + 2), (-2, -1))
        images = images.reshape(-1, self.channels, *self._sides)
        if self._shrinks:  # as adaptive pooling would, which Apple's GPU lacks for uneven sides
            down, across = self.down, self.across
            images = down @ (images @ across.T) / down.sum(1, keepdim=True) / across.sum(1)
        return images.flatten(2).mT


def _windows(side: int) -> Tensor:
    """`[kept, side]` flags of the pixels along one side that each kept pixel averages."""
    kept = min(side, _SIDE)
    places, starts = torch.arange(side), side * torch.arange(kept)[:, None]
    return ((places >= starts // kept) & (kept * places < starts + side)).float()


def _count(table: Tensor, slots: Tensor, amounts: Tensor, learners: Learners) -> None:
    """Adds every learner's amounts to these slots of a table."""
    own = torch.zeros_like(table) if learners.several else table
    own.index_add_(0, slots.flatten(), amounts.flatten())
    if learners.several:
        table += learners.sum(own)


def _look_up(table: Tensor, slots: Tensor) -> Tensor:
    """What `take` gives, which has no kernel on Apple's GPU."""
    return table.index_select(0, slots.flatten()).view_as(slots)


def _stir(numbers: Tensor) -> Tensor:
    numbers = numbers * _ODD
    return numbers.bitwise_xor_(numbers >> 37)


class EpisodeCounts:
    """One step's view of a hash table that each player carries through its episode.

    Observations count as the same only if they are equal. A slot has a fingerprint and a count. A
    newcomer takes its slot over, so a long episode forgets, and does not take new things for old.
    """

    def __init__(
        self,
        context: ExplorationContext,
        leaves: Sequence[Leaf],
        choices: int,
        sets: Sequence[CountedSet] = (),
    ) -> None:
        self._table = context.carry("counts", (2**_SLOT_BITS,), np.int32)
        leading = self._table.shape[:2]
        # No key may depend on how many slots a picked set has at this step.
        fixed = choices - sum(context.rows[one.column].shape[-1] for one in sets if one.pick)
        whole = _hashed(context.rows, leaves, leading, fixed + 1)
        offsets = np.broadcast_to(_random_words(fixed + 1), (*leading, fixed + 1))
        for one, salt in zip(sets, _random_words(len(sets)), strict=True):
            present = context.rows[one.column]
            items = _hashed(context.rows, one.leaves, present.shape, len(sets)) + salt
            items = (items ^ items >> 32) * np.uint64(_ODD)  # or items could trade their values
            whole += (items * present).sum(-1)
            if one.pick:
                offsets = np.concatenate([offsets[..., :-1], items, offsets[..., -1:]], -1)
        keys = whole[..., None] + offsets  # the last is the observation's
        self._slots = (keys >> (64 - _SLOT_BITS)).astype(np.int64)
        self._prints = ((keys >> 28) % 2 ** (31 - _COUNT_BITS)).astype(np.int32)
        prints, counts = np.divmod(np.take_along_axis(self._table, self._slots, -1), 2**_COUNT_BITS)
        self._counts = counts * (prints == self._prints)
        self.visits = self._counts[..., -1]
        """`[batch, player]` earlier visits to the observation, up to 255."""
        self.tries = self._counts[..., :-1]
        """`[batch, player, choice]`: how often each choice was made in those."""

    def add(self, made: np.ndarray) -> None:
        """Counts this visit, and the `[batch, player, n]` choices that it made."""
        which = np.concatenate([made, np.full_like(made[..., :1], -1)], -1)
        slots, prints, counts = (
            np.take_along_axis(one, which, -1) for one in (self._slots, self._prints, self._counts)
        )
        entries = prints << _COUNT_BITS | np.minimum(counts + 1, 2**_COUNT_BITS - 1)
        np.put_along_axis(self._table, slots, entries, -1)


def _hashed(
    rows: Arrays, leaves: Sequence[Leaf], leading: tuple[int, ...], skip: int
) -> np.ndarray:
    """A random linear function of the leaves' bytes, whose high bits are uniform.

    Its factors are the `_random_words` after the first `skip`.
    """
    parts = [np.ascontiguousarray(rows[leaf.name]) for leaf in leaves]
    parts = [part.reshape(*leading, -1).view(np.uint8) for part in parts]
    padding = np.zeros((*leading, -sum(part.shape[-1] for part in parts) % 4), np.uint8)
    words = np.concatenate([*parts, padding], -1).view(np.uint32)
    return words @ _random_words(words.shape[-1] + skip)[skip:]


@functools.cache
def _random_words(count: int) -> np.ndarray:
    return np.random.PCG64(0).random_raw(count)
