"""Makes an algorithm's updates on a device, from sampled batches to their new priorities."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..agents.algorithm import Loss
from ..agents.batch import ALONE, Learners, TrainingBatch
from ..agents.devices import Backend, CudaBackend, Delivery, choose_device, move_to
from ..agents.graphs.recorded import CudaGraph, Tapes, graph_obstacles, log_obstacle
from ..agents.loading import build_algorithm
from ..agents.networks.network import TargetNetwork
from ..agents.optimizers import Optimizers
from ..agents.returns import discount_power, item_priority, valid_players
from ..agents.shapes import blaming, check_shape, describe
from ..agents.spec import AgentSpec
from ..agents.tensors import CPU, Tensors, to_arrays, to_tensors
from ..agents.tuning import tune_precision
from ..core import seeds
from ..core.errors import ConfigError, RunError
from ..core.experience import DISCOUNT, EPISODE_STEP, IMITATION, RETURN, Arrays, Batch, at
from ..core.spec import MASK
from ..storage.archive import Archive, add_prefix, strip_prefix
from .batches import Sequences, Transitions
from .calibration import Calibrator, Returns, oversampling
from .metrics import Metrics
from .plain_state import PlainState

_PLAYER_WEIGHTS, _TEAM_WEIGHTS, _OVERSAMPLING = "player_weights", "team_weights", "oversampling"


class Staged(NamedTuple):
    """A batch on its way to the device. Once its update has started, the outputs' way back."""

    batch: Batch
    valid: dict[int, np.ndarray]  # [time, batch, player] and [time, batch, 1], by that last length
    returns: Returns
    delivery: Delivery
    number: int = 0  # of its update


class Trainer:
    """The learner's instance of the algorithm, with its optimisers.

    An update has three stages, so that they can overlap: `stage`, `start` and `finish`.
    `place` counts this host's processes that take its GPUs in turn. With `timed`, its first
    update may choose the precision by the clock.
    """

    def __init__(self, agent: AgentSpec, place: int = 0, timed: bool = False) -> None:
        self.agent, config, learner = agent, agent.config, agent.config.learner
        self.device = device = choose_device("learner.device", learner.device, place)
        seed = seeds.torch_seed(config.seed, "network")
        self.algorithm = algorithm = build_algorithm(agent, learning=True, seed=seed)
        move_to(algorithm, device)
        tune_precision(algorithm, device, timed=False)
        self._may_time = timed
        self._name = name = type(algorithm).__name__
        with blaming("algorithm", config.algorithm, "could not make its optimisers"):
            self.optimizers = Optimizers(algorithm.make_optimizers(), learner, name)
        self._plain = PlainState(algorithm, self.optimizers.named, device)
        self.metrics = Metrics(name)
        self.loss_sum = self.grad_norm_sum = 0.0
        self.progress = 0.0  # the share of its stop rule that the run has used up
        self._items: Transitions | Sequences = Transitions()
        if algorithm.items == "sequences":
            self._items = Sequences(config.agent, algorithm.network, trims=device.type == "cpu")
        self.steps_per_item = self._items.length
        self._calibrator = Calibrator(algorithm, self._items.anchor, self._items.stride, device)
        self._backend = (CudaBackend if device.type == "cuda" else Backend)(device)
        self.graph = self._make_graph()
        self._log_once = functools.cache(log_obstacle)

    @property
    def updates(self) -> int:
        return self.algorithm.updates

    def update(
        self, batch: Batch, share: float = 1.0, learners: Learners = ALONE
    ) -> np.ndarray | None:
        """All three stages at once. Returns the batch's new priorities, if the loss gives any."""
        return self.finish(self.start(self.stage(batch), share, learners))

    def stage(self, batch: Batch) -> Staged:
        """Sends a batch to the device. Any thread may call it, also during an update."""
        rows, records, team = self._items.prepare(batch)
        mask = rows[MASK][self._items.anchor :][: len(team)] if MASK in rows else None
        players = valid_players(team, mask)
        arrays = add_prefix("rows", rows) | add_prefix("records", records)
        # The importance-weighted mean over valid steps, so padding changes nothing.
        for name, valid in [(_PLAYER_WEIGHTS, players), (_TEAM_WEIGHTS, team)][: players.shape[2]]:
            arrays[name] = valid * batch.weights[:, None] / np.float32(valid.sum())
        beta = self.agent.config.replay.beta
        arrays[_OVERSAMPLING] = oversampling(batch.weights, beta)[None, :, None]
        values, terminal = records[RETURN].copy(), records[DISCOUNT] == 0
        counted = team if self.agent.env.vdn else players
        returns = Returns(values, terminal, counted, batch.weights.copy())
        valid = {1: team, players.shape[2]: players}
        return Staged(batch, valid, returns, self._backend.upload(arrays))

    def start(self, staged: Staged, share: float = 1.0, learners: Learners = ALONE) -> Staged:
        """Starts an update. Among several `learners`, `share` scales this one's loss."""
        if self._may_time:  # only now, so that the run's start does not wait for it
            self._may_time = False
            tune_precision(self.algorithm, self.device, timed=True)
        batch, tensors = staged.batch, self._backend.receive(staged.delivery)
        self._calibrator.add(batch, strip_prefix("rows", tensors), staged.returns, learners)
        agent, discounts = self.agent.config.agent, f"records/{DISCOUNT}"
        warmup = 0 if self.agent.config.start.weights else agent.gamma_warmup  # or values shrink
        if (power := discount_power(agent.gamma, warmup, self.updates)) != 1:
            tensors = tensors | {discounts: tensors[discounts] ** power}
        self.optimizers.follow_schedule(self.updates, self.progress)
        with torch.no_grad():
            self.algorithm.before_update()
        if self.graph and not learners.several and share == 1 and self._is_full(batch):
            outputs = self.graph(tensors)
        else:
            outputs = self.gradient_step(tensors, share, learners)
        delivery = self._backend.download(outputs)
        self.algorithm.updates += 1
        with torch.no_grad():
            self.algorithm.after_update()
        return staged._replace(delivery=delivery, number=self.updates)

    def finish(self, started: Staged) -> np.ndarray | None:
        """Waits for an update. Returns the batch's new priorities, if the loss gives any."""
        outputs = started.delivery.read()
        loss, norm = float(outputs["loss"]), float(outputs["grad_norm"])
        if not math.isfinite(loss + norm):
            raise RunError(
                f"the loss or its gradient is not finite at update {started.number}. Lower "
                "learner.lr, or set agent.value_rescaling if returns are large."
            )
        self.loss_sum, self.grad_norm_sum = self.loss_sum + loss, self.grad_norm_sum + norm
        self.metrics.add(strip_prefix("metrics", outputs))
        if "errors" not in outputs:
            return None
        errors = abs(outputs["errors"])
        self._calibrator.sizes.add_errors(started.returns, errors)
        valid, eta = started.valid[errors.shape[2]], self.agent.config.agent.priority_eta
        return item_priority(np.minimum(errors, outputs["largest"]), valid, eta)

    def view(
        self, tensors: Tensors, learners: Learners = ALONE, share: float = 1.0
    ) -> TrainingBatch:
        """A staged batch as the algorithm sees it."""
        rows, records = strip_prefix("rows", tensors), strip_prefix("records", tensors)
        for network in list(self._calibrator.networks)[:1]:
            rows = network.arrange(rows)
        trained = at(rows, slice(self._items.anchor, None))
        action, extras, following = self._items.locate(trained, records)
        mask = trained.get(MASK)
        return TrainingBatch(
            action=action,
            extras=extras,
            mask=None if mask is None else mask[: len(records[RETURN])],
            next_mask=None if mask is None else mask[following],
            returns=records[RETURN],
            discounts=records[DISCOUNT],
            _rows=trained,
            _next=following,
            _first_state=functools.partial(self._items.first_state, rows, records),
            _player_weights=tensors[_PLAYER_WEIGHTS],
            _team_weights=tensors.get(_TEAM_WEIGHTS, tensors[_PLAYER_WEIGHTS]),
            _oversampling=tensors[_OVERSAMPLING],
            _credible=self._calibrator.credible,
            imitation=records.get(IMITATION),
            episode_steps=records[EPISODE_STEP][..., None] if EPISODE_STEP in records else None,
            learners=learners,
            share=share,
        )

    def gradient_step(
        self, tensors: Tensors, share: float = 1.0, learners: Learners = ALONE
    ) -> Tensors:
        """All that the device does, and all that a graph holds. Returns what `finish` reads."""
        batch = self.view(tensors, learners, share)
        loss = self.algorithm.loss(batch)
        if not isinstance(loss, Loss):
            raise ConfigError(f"{self._name}.loss should give a Loss, not {describe(loss)}")
        outputs = add_prefix("metrics", self.metrics.as_tensors(loss.metrics, self.device))
        if loss.errors is not None:
            shapes = batch.returns.shape, batch.discounts.shape
            source = f"{self._name}.loss, as its errors,"
            check_shape(source, loss.errors, *shapes, axes="time, batch, player")
            outputs["errors"] = loss.errors.detach().float()
            outputs["largest"] = self._calibrator.largest_priority
        total, norm = self.optimizers.step(loss.total, share, learners)
        return outputs | {"loss": total.float(), "grad_norm": norm.float()}

    def export_state(self) -> Archive:
        """A checkpoint: every module of the algorithm, its optimisers and its plain state."""
        moments, values = self.optimizers.export()
        modules, plain = self.algorithm.state_dict(), self._plain.export()
        arrays = to_arrays(add_prefix("modules", modules) | add_prefix("optimizers", moments))
        facts = {"updates": self.updates, "optimizers": values, "plain": plain.facts}
        facts["credible_return"] = self._calibrator.sizes.credible
        facts["uncalibrated"] = self._calibrator.is_new  # also after a lost checkpoint's updates
        return Archive(facts, arrays | add_prefix("plain", plain.arrays))

    def import_state(self, state: Archive) -> None:
        facts, tensors = state.facts, {name: torch.tensor(a) for name, a in state.arrays.items()}
        try:
            self.algorithm.load_state_dict(strip_prefix("modules", tensors))
            self.optimizers.load(strip_prefix("optimizers", tensors) | facts["optimizers"])
            self._plain.load(Archive(facts["plain"], strip_prefix("plain", state.arrays)))
        except (RuntimeError, LookupError, ValueError) as error:
            raise ConfigError(
                f"the checkpoint does not fit the modules and optimisers that {self._name} has "
                f"now: {error}"
            ) from None
        self.algorithm.updates = facts["updates"]
        self._calibrator.resume(facts["credible_return"], facts["uncalibrated"])

    def load_weights(self, weights: Arrays) -> None:
        """Sets the acting network and the targets. Other modules and the optimisers stay new."""
        try:
            self.algorithm.network.load_state_dict(to_tensors(weights, CPU))
        except RuntimeError as error:
            raise ConfigError(f"the run's policy file does not fit its network: {error}") from None
        for module in self.algorithm.modules():
            if isinstance(module, TargetNetwork):
                module.network.load_state_dict(module.source.state_dict())

    def _make_graph(self) -> CudaGraph | Tapes | None:
        learner, device = self.agent.config.learner, self.device
        if not learner.cuda_graphs or device.type not in ("cpu", "cuda"):
            return None
        obstacles = ["the optimiser"] * (not self.optimizers.stay_on_device)
        obstacles += ["learner.count"] * (learner.count > 1) + graph_obstacles(self.algorithm)
        if obstacles:
            log_obstacle(f"none is allowed for {', '.join(obstacles)}", device.type == "cuda")
            return None
        if device.type == "cuda":
            return CudaGraph(self.gradient_step, self._tensors, device)
        return Tapes(self.gradient_step, state=self._tensors)

    def _tensors(self) -> list[Tensor]:
        """All that an update may change."""
        algorithm = self.algorithm
        found = [one for module in algorithm.modules() for one in vars(module).values()]
        found += [*algorithm.buffers(), *algorithm.parameters()]
        found += self.optimizers.export()[0].values()
        return [one for one in found if isinstance(one, Tensor)]

    def _is_full(self, batch: Batch) -> bool:
        """Whether a batch has the size that graphs are made for. It lacks a late shard's items."""
        full = len(batch.keys) == self.agent.config.learner.batch_size
        if batch.sources and not full:
            self._log_once("a batch has fewer items than learner.batch_size")
        return full
