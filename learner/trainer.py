"""Makes an algorithm's updates on a device, from sampled batches to their new priorities."""

import functools
import logging
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..agents.algorithm import Loss
from ..agents.batch import ALONE, Learners, TrainingBatch
from ..agents.devices import choose_device, move_to, untimed_precision
from ..agents.graphs.obstacles import graph_obstacles
from ..agents.loading import build_algorithm
from ..agents.networks.network import largest_priority
from ..agents.networks.scales import alone
from ..agents.returns import item_priority, valid_players
from ..agents.shapes import blaming, check_shape, describe
from ..agents.spec import AgentSpec
from ..agents.tensors import Tensors, to_arrays
from ..agents.tuning import Tuning
from ..core import seeds
from ..core.errors import ConfigError, RunError
from ..core.experience import DISCOUNT, IMITATION, RETURN, Batch
from ..storage.archive import Archive, add_prefix, strip_prefix
from .batches import Sequences, Transitions
from .calibration import Sample, calibrate, calibration_is_due, find_networks, take_sample
from .devices import Backend, CpuBackend, CudaBackend, Delivery, MpsBackend, Result
from .metrics import MetricTotals
from .optimization import Optimizers
from .plain_state import PlainState
from .return_sizes import Returns, ReturnSizes, oversampling
from .sharing import DriftCheck, Exchange, SeveralLearners, named_state
from .tuner import Tuner

_ONE_PASS_PRODUCTS = 2**19  # parameters × items, up to which calls cost more than arithmetic
_PLAYER_WEIGHTS, _TEAM_WEIGHTS = "player_weights", "team_weights"
_OVERSAMPLING = "oversampling"
_log = logging.getLogger(__name__)


class Staged(NamedTuple):
    """A batch on its way to the device."""

    batch: Batch
    valid: dict[int, np.ndarray]  # [time, batch, player] and [time, batch, 1], by that last length
    delivery: Delivery
    returns: Returns


class Started(NamedTuple):
    """An update that the device may still be working on."""

    batch: Batch
    valid: np.ndarray | None  # like its errors, if it has any
    metrics: tuple[str, ...]
    number: int
    result: Result
    returns: Returns


class Trainer:
    """The learner's instance of the algorithm, with its optimisers.

    An update has three stages, so that they can overlap: `stage`, `start` and `finish`.
    `place` counts this host's processes that take its GPUs in turn. With `timed`, its first
    update chooses a `Tuning` by the clock, unless a checkpoint has one for this processor.
    """

    def __init__(self, agent: AgentSpec, place: int = 0, timed: bool = False) -> None:
        self._config = config = agent.config
        self._vdn, learner = agent.env.vdn, config.learner
        self.loss_sum = 0.0
        self.device = device = choose_device("learner.device", learner.device, place)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds.torch_seed(config.seed, "network"))
            self.algorithm = algorithm = build_algorithm(agent, learning=True)
        move_to(algorithm, device)
        self._name = name = type(algorithm).__name__
        with blaming("algorithm", config.algorithm, "could not make its optimisers"):
            self.optimizers = Optimizers(algorithm.make_optimizers(), learner.max_grad_norm, name)
        self._plain = PlainState(algorithm, self.optimizers.named, device)
        self.metrics = MetricTotals(name)
        self._networks = find_networks(algorithm)
        self._returns, self._credible = ReturnSizes(config), torch.zeros((), device=device)
        self._largest_priority = torch.full((1,), math.inf, device=device)
        self._is_new = True  # until its networks have been calibrated, here or before a checkpoint
        self._acting = set(algorithm.network.modules())
        self._reported: tuple[int | None, tuple[str, ...]] = None, ()
        self._drift: DriftCheck | None = None
        self._has_had_small_batch = False

        self._backend = self._make_backend()
        if algorithm.items == "sequences":
            self._items = Sequences(config.agent, algorithm.network, trims=device.type == "cpu")
            self.steps_per_item = config.agent.sequence_length
        else:
            self._items, self.steps_per_item = Transitions(), 1
        size = sum(one.numel() for one in algorithm.network.parameters() if one.requires_grad)
        small = size * learner.batch_size <= _ONE_PASS_PRODUCTS and not agent.network.convolves
        precision = untimed_precision(config, agent.network, device)
        self.use(Tuning(precision, one_pass=small and algorithm.items != "sequences"))
        self.tuner = Tuner(config, device, timed)

    def use(self, tuning: Tuning) -> None:
        """Computes in this way. Call it before the first update."""
        self.tuning = tuning
        tuning.apply(self.algorithm)
        if isinstance(self._items, Transitions):
            self._items.one_pass = tuning.one_pass

    @property
    def updates(self) -> int:
        return self.algorithm.updates

    def update(
        self, batch: Batch, share: float = 1.0, group: Exchange | None = None
    ) -> np.ndarray | None:
        """All three stages at once. Returns the batch's new priorities, if the loss gives any."""
        return self.finish(self.start(self.stage(batch), share, group))

    def stage(self, batch: Batch) -> Staged:
        """Sends a batch to the device. Any thread may call it, also during an update."""
        rows, records, team, mask = self._items.prepare(batch)
        players = valid_players(team, mask)
        arrays = add_prefix("rows", rows) | add_prefix("records", records)
        # The importance-weighted mean over valid steps, so padding changes nothing.
        for name, valid in [(_PLAYER_WEIGHTS, players), (_TEAM_WEIGHTS, team)][: players.shape[2]]:
            arrays[name] = valid * batch.weights[:, None] / np.float32(valid.sum())
        arrays[_OVERSAMPLING] = oversampling(batch.weights, self._config.replay.beta)[None, :, None]
        valid = {1: team, players.shape[2]: players}
        values, terminal = records[RETURN].copy(), records[DISCOUNT] == 0
        returns = Returns(values, terminal, team if self._vdn else players, batch.weights.copy())
        return Staged(batch, valid, self._backend.upload(arrays), returns)

    def start(self, staged: Staged, share: float = 1.0, group: Exchange | None = None) -> Started:
        """Starts an update. In a `group` of learners, `share` scales this one's loss."""
        tensors = self._backend.receive(staged.delivery)
        if self._is_new or calibration_is_due(self.updates, bool(self._config.start.weights)):
            self._calibrate(staged, tensors, group)
        else:
            self._returns.add(staged.returns)
        if self.tuner.is_open:
            rows, taped = strip_prefix("rows", tensors), self._backend.graphs and not group
            self.use(self.tuner.settle(self.algorithm, rows, self.tuning, taped))
        if group and self._config.agent_import_paths and calibration_is_due(self.updates):
            self._drift = self._drift or DriftCheck(self.algorithm, self.device)
            self._drift.check(group)
        update = functools.partial(self.gradient_step, share=share, group=group)
        repeatable = group is None and share == 1 and self._is_full(staged.batch)
        self.optimizers.follow_schedule(self.updates)
        with torch.no_grad():
            self.algorithm.before_update()
        result = self._backend.run(update, tensors, repeatable)
        self.algorithm.updates += 1
        with torch.no_grad():
            self.algorithm.after_update()
        players, metrics = self._reported
        valid = staged.valid[players] if players else None
        return Started(staged.batch, valid, metrics, self.updates, result, staged.returns)

    def finish(self, started: Started) -> np.ndarray | None:
        """Waits for an update. Returns the batch's new priorities, if the loss gives any."""
        values, scalars = started.result.read(), 2 + len(started.metrics)
        loss, norm, *metrics = values[:scalars].tolist()
        if not math.isfinite(loss + norm):
            raise RunError(
                f"the loss or its gradient is not finite at update {started.number}. Lower "
                "learner.lr, or set agent.value_rescaling if returns are large."
            )
        self.loss_sum += loss
        if metrics:
            self.metrics.add(started.metrics, metrics)
        if started.valid is None:
            return None
        largest, errors = values[scalars], abs(values[scalars + 1 :]).reshape(started.valid.shape)
        self._returns.add_errors(started.returns, errors)
        errors = np.minimum(errors, largest)
        return item_priority(errors, started.valid, self._config.agent.priority_eta)

    def view(self, tensors: Tensors, learners: Learners = ALONE) -> TrainingBatch:
        """A staged batch as the algorithm sees it."""
        rows = strip_prefix("rows", tensors)
        for network in list(self._networks)[:1]:
            rows = network.arrange(rows)
        records = strip_prefix("records", tensors)
        steps, unroller = self._items.view(rows, records)
        each = tensors[_PLAYER_WEIGHTS]
        team = tensors.get(_TEAM_WEIGHTS, each)
        return TrainingBatch(
            **vars(steps),
            _unroller=unroller,
            _player_weights=each,
            _team_weights=team,
            _oversampling=tensors[_OVERSAMPLING],
            _credible=self._credible,
            imitation=records.get(IMITATION),
            learners=learners,
        )

    def gradient_step(self, tensors: Tensors, share: float, group: Exchange | None) -> Tensor:
        """All that the device does. Returns the loss, the gradient's norm, metrics and errors."""
        batch = self.view(tensors, SeveralLearners(group) if group else ALONE)
        loss = self.algorithm.loss(batch)
        if not isinstance(loss, Loss):
            raise ConfigError(f"{self._name}.loss should give a Loss, not {describe(loss)}")
        results, errors = self.metrics.as_tensors(loss.metrics, self.device), loss.errors
        if errors is not None:
            shapes = batch.returns.shape, batch.discounts.shape
            source = f"{self._name}.loss, as its errors,"
            check_shape(source, errors, *shapes, axes="time, batch, player")
            results += [self._largest_priority, errors.detach().flatten()]
        self._reported = None if errors is None else errors.shape[2], tuple(loss.metrics)
        total, norm = self.optimizers.step(loss.total, share, group.sum if group else None)
        return torch.cat([total[None], norm[None], *results])

    def export_state(self) -> Archive:
        """A checkpoint: every module of the algorithm, its optimisers and its plain state."""
        tensors, values = self.optimizers.export()
        tensors = add_prefix("modules", self.algorithm.state_dict()) | add_prefix(
            "optimizers", tensors
        )
        facts = {"updates": self.updates, "optimizers": values, "tuning": self.tuner.record}
        facts["credible_return"] = self._returns.credible
        facts["plain"], plain = self._plain.export()
        return Archive(facts, to_arrays(tensors) | add_prefix("plain", plain))

    def import_state(self, state: Archive) -> None:
        tensors = {name: torch.tensor(array) for name, array in state.arrays.items()}
        plain = Archive(state.facts["plain"], strip_prefix("plain", state.arrays))
        try:
            self.algorithm.load_state_dict(strip_prefix("modules", tensors))
            self.optimizers.load(strip_prefix("optimizers", tensors) | state.facts["optimizers"])
            self._plain.load(plain)
        except (RuntimeError, LookupError, ValueError) as error:
            raise ConfigError(
                f"the checkpoint does not fit the modules and optimisers that {self._name} has "
                f"now: {error}"
            ) from None
        self.algorithm.updates = state.facts["updates"]
        self._is_new = not self.updates
        self._returns.credible = state.facts["credible_return"]
        self._set_limits()
        self.tuner.recall(state.facts["tuning"])

    def _make_backend(self) -> Backend:
        device, wanted = self.device, self._config.learner.cuda_graphs
        obstacles = ["the optimiser"] * (not self.optimizers.stay_on_device)
        obstacles += ["learner.count"] * (self._config.learner.count > 1)
        obstacles += graph_obstacles(self.algorithm)
        if wanted and obstacles:
            notice = {"notice": device.type == "cuda"}
            _log.info("no graph of the update, because of %s", ", ".join(obstacles), extra=notice)
        graphs = wanted and not obstacles
        if device.type == "cuda":
            return CudaBackend(device, graphs, self._tensors)
        return CpuBackend(graphs, self._tensors) if device.type == "cpu" else MpsBackend(device)

    def _tensors(self) -> list[Tensor]:
        """All that an update may change."""
        plain = [one for module in self.algorithm.modules() for one in vars(module).values()]
        found = [*named_state(self.algorithm).values(), *self.optimizers.export()[0].values()]
        return found + [one for one in plain if isinstance(one, Tensor)]

    def _is_full(self, batch: Batch) -> bool:
        """Whether a batch has the size that graphs are made for. It lacks a late shard's items."""
        full = len(batch.keys) == self._config.learner.batch_size
        if self._backend.graphs and batch.sources and not (full or self._has_had_small_batch):
            self._has_had_small_batch = True
            _log.info("no graph for a batch of %d items", len(batch.keys))
        return full

    def _sample(self, staged: Staged, tensors: Tensors) -> Sample:
        rows = strip_prefix("rows", tensors)
        sizes = self._returns.measure(staged.returns, self.updates)
        return take_sample(staged.batch, rows, sizes, self._items.anchor, self._items.stride)

    def _calibrate(self, staged: Staged, tensors: Tensors, group: Exchange | None) -> None:
        sample, gather = self._sample(staged, tensors), group.gather if group else alone
        # A policy file, from a warm start or for a lost checkpoint, holds the acting network alone.
        loaded = self._acting if self.updates or self._config.start.weights else set()
        for network, targets in self._networks.items():
            calibrate(network, targets, sample, self._is_new and network not in loaded, gather)
        self._is_new = False
        self._set_limits()

    @torch.no_grad()
    def _set_limits(self) -> None:
        """Puts the limits on errors where a graph reads them."""
        self._credible.fill_(self._returns.credible)
        if (limit := largest_priority(self.algorithm.network)) is not None:
            self._largest_priority.copy_(limit)
