"""The learner's instance of an algorithm: its optimisers, its graph and its checkpoints."""

import functools
import math

import torch
from torch import Tensor

from ..agents.algorithm import Loss
from ..agents.batch import (
    ALONE,
    OVERSAMPLING,
    PLAYER_WEIGHTS,
    TEAM_WEIGHTS,
    Learners,
    TrainingBatch,
)
from ..agents.devices import Backend, CudaBackend, Delivery, choose_device, move_to
from ..agents.graphs.recorded import CudaGraph, Tapes, graph_obstacles, log_obstacle
from ..agents.loading import build_algorithm
from ..agents.networks.network import TargetNetwork
from ..agents.optimizers import Optimizers
from ..agents.returns import discount_power
from ..agents.shapes import blaming, check_shape, describe
from ..agents.spec import AgentSpec
from ..agents.tensors import CPU, Tensors, to_arrays, to_tensors
from ..agents.tuning import tune_precision
from ..core import seeds
from ..core.errors import ConfigError, RunError
from ..core.experience import DISCOUNT, EPISODE_STEP, IMITATION, RETURN, Arrays, at
from ..core.leaves import MASK
from ..storage.archive import Archive, add_prefix, strip_prefix
from .batches import Sequences, Transitions
from .calibration import Calibrator
from .metrics import Metrics
from .plain_state import PlainState


class NotFiniteError(RunError):
    """An update's loss or gradient is not finite. The weights have stayed as they were."""


class Updater:
    """Makes an algorithm's updates on a device. Subclasses feed it from a table or from a queue.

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
        self._items = self._make_items()
        self._calibrator = Calibrator(algorithm, self._items.anchor, self._items.stride, device)
        self._backend = (CudaBackend if device.type == "cuda" else Backend)(device)
        self.graph = self._make_graph()
        self._one = torch.ones((), device=device)

    @property
    def updates(self) -> int:
        return self.algorithm.updates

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
            _player_weights=tensors[PLAYER_WEIGHTS],
            _team_weights=tensors.get(TEAM_WEIGHTS, tensors[PLAYER_WEIGHTS]),
            _oversampling=tensors.get(OVERSAMPLING, self._one),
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

    def _make_items(self) -> Transitions | Sequences:
        raise NotImplementedError

    def _prepare(self, tensors: Tensors) -> Tensors:
        """A new batch's tensors, with the discounts of `agent.gamma_warmup`."""
        if self._may_time:  # only now, so that the run's start does not wait for it
            self._may_time = False
            tune_precision(self.algorithm, self.device, timed=True)
        agent, discounts = self.agent.config.agent, f"records/{DISCOUNT}"
        warmup = 0 if self.agent.config.start.weights else agent.gamma_warmup  # or values shrink
        power = discount_power(agent.gamma, warmup, self.updates)
        return tensors if power == 1 else tensors | {discounts: tensors[discounts] ** power}

    def _start(self, tensors: Tensors, share: float, learners: Learners, usual: bool) -> Delivery:
        """Starts one update. Only a batch of the `usual` size goes through the graph."""
        self.optimizers.follow_schedule(self.updates, self.progress)
        vars(self.algorithm)["progress"] = self.progress  # setting a module's attribute is slow
        with torch.no_grad():
            self.algorithm.before_update()
        if self.graph and not learners.several and share == 1 and usual:
            outputs = self.graph(tensors)
        else:
            outputs = self.gradient_step(tensors, share, learners)
        delivery = self._backend.download(outputs)
        self.algorithm.updates += 1
        with torch.no_grad():
            self.algorithm.after_update()
        return delivery

    def _finish(self, delivery: Delivery, number: int) -> Arrays:
        """Waits for the outputs of an update, and adds them to the metrics."""
        outputs = delivery.read()
        loss, norm = float(outputs["loss"]), float(outputs["grad_norm"])
        if not math.isfinite(loss + norm):
            raise NotFiniteError(
                f"the loss or its gradient is not finite at update {number}. Lower "
                "learner.lr, or for Q-learning set agent.value_rescaling if returns are large."
            )
        self.loss_sum, self.grad_norm_sum = self.loss_sum + loss, self.grad_norm_sum + norm
        self.metrics.add(strip_prefix("metrics", outputs))
        return outputs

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
