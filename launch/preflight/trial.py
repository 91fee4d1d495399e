"""Tries an algorithm on made-up observations, and describes it as data.

The trial takes the path of a run: acting, building items, sampling and one update. So a wrong shape
shows before any role starts, and sizes come from the modules that were really built.
"""

import contextlib
import dataclasses
import functools
import json
import math
import pickle
import random
import time
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...actors.actor import Interaction
from ...actors.builder import ChunkBuilder
from ...actors.layout import choose_layout
from ...actors.rollouts import rollout_builder
from ...agents.loading import algorithm_warnings, complete_config, defaults_of, find_algorithm
from ...agents.networks.cores import WindowAttention
from ...agents.networks.network import TargetNetwork, rebuilt_state_of
from ...agents.policy.acting import ActorState
from ...agents.policy.runner import Forward, PolicyRunner
from ...agents.shapes import blaming
from ...agents.spec import AgentSpec, choose_network
from ...agents.tensors import CPU, export_weights, to_tensor
from ...configs.schema import Config
from ...core.algorithm_facts import AlgorithmDefaults, AlgorithmFacts
from ...core.errors import ConfigError, RunError
from ...core.experience import (
    Arrays,
    Batch,
    Column,
    Exploring,
    Version,
    allocate,
    observation_columns,
)
from ...core.leaves import MASK, ItemSet
from ...core.sets import rooms
from ...core.spec import EnvSpec
from ...envs.batched import BatchedEnvs, Options, Seeds, Step
from ...learner.drift import check_learners_stay_alike
from ...learner.rollouts import RolloutTrainer, join_rollouts
from ...learner.trainer import Trainer
from ...learner.updater import NotFiniteError, Updater
from ...processes.machine import usable_memory
from ...protocol.packing import Unpacker
from ...replay.blocks import Streams
from ...replay.table import Table
from ...storage.archive import Archive
from .memory import format_bytes

# Unlike one another and most other lengths, so that swapped axes show.
_ENVS, _ITEMS, _EPISODE_STEPS = 7, 11, 3
_ROLLOUT_STEPS = 5
_MORE = 15  # items in a set, from which the activations of one follow
_UPDATES = 4  # so that what happens only at every other update shows too
_LONGEST_MEASURED = 2048
_TABLE_STEPS = 2**16
_TRIAL_COPIES = 6  # of the weights: three networks, gradients and Adam's two
_GLOBAL_DRAWS = (
    "Acting draws from a global generator, which actors share in an inference server and ONNX "
    "cannot export. Draw from context.rng in explore, and not at all in decide."
)


def try_algorithm(config: Config, spec: EnvSpec, unwritten: Collection[str] = ()) -> AlgorithmFacts:
    """Raises a `ConfigError` that names whatever the algorithm does wrong."""
    defaults = defaults_of(find_algorithm(config.algorithm), config, spec)
    config = complete_config(config, spec)
    agent = AgentSpec(_for_trial(config), choose_network(config, spec, defaults.sequences))
    with (
        blaming("algorithm", config.algorithm, "failed in a trial on made-up observations"),
        torch.random.fork_rng(devices=[]),
        np.errstate(all="ignore"),
    ):
        with _within_memory():
            runner = _ForgivingRunner(agent)
        envs, generators = _MadeUpEnvs(spec), _global_generators()
        facts = _acting_facts(runner, envs, defaults)
        warnings = [_GLOBAL_DRAWS] if _global_generators() != generators else []
        practice = Practice(runner, facts, envs, math.inf)
        trainer, has_errors = practice.trainer, practice.has_errors
        watch = _LearnerWatch(trainer)
        for _ in range(1 if config.algorithm.built_in else _UPDATES):
            with contextlib.suppress(NotFiniteError):  # as a loss may be on such data
                practice.update()
        if config.agent_import_paths:  # now, and not at the first checkpoint of a long run
            _save_and_load(trainer)
            if config.learner.count > 1:
                check_learners_stay_alike(agent, practice.batch)
        count = functools.partial(_count_activations, trainer.algorithm.network, agent, facts)
        activations = count(single := dict.fromkeys(rooms(spec), 1))
        further = {one: (count(single | {one: 1 + _MORE}) - activations) // _MORE for one in single}
    algorithm = trainer.algorithm
    return dataclasses.replace(
        facts,
        outputs=facts.outputs if has_errors else {},
        weights={name: array.shape for name, array in runner.export().items()},
        acting_parameters=sum(one.numel() for one in runner.network.parameters()),
        trained_parameters=sum(one.numel() for one in algorithm.parameters() if one.requires_grad),
        buffer_bytes=sum(one.nbytes for one in algorithm.buffers()),
        activations=activations,
        item_activations=further,
        warnings=(*algorithm_warnings(config, spec, unwritten), *watch.warnings(), *warnings),
    )


class Practice:
    """A trainer with one small batch from the `runner`'s own acting, by the path of a run.

    The runner gets the trainer's first weights.
    """

    def __init__(
        self, runner: PolicyRunner, facts: AlgorithmFacts, envs: BatchedEnvs, timeout: float
    ) -> None:
        kind = RolloutTrainer if facts.defaults.items == "rollouts" else Trainer
        self.trainer = kind(runner.agent)
        runner.load(export_weights(self.trainer.algorithm.network))
        self.batch: Any
        self.has_errors = False
        """Whether new items get first priorities."""
        if kind is Trainer:
            self.batch, self.has_errors = collect_batch(runner, facts, envs, timeout)
        else:
            self.batch = collect_rollouts(runner, facts, envs, _ROLLOUT_STEPS)

    def update(self) -> None:
        """Makes one update. Raises NotFiniteError if its loss is not finite."""
        self.trainer.update(self.batch)


def collect_rollouts(
    runner: PolicyRunner, facts: AlgorithmFacts, envs: BatchedEnvs, length: int
) -> Arrays:
    """A batch of rollouts of this length, as `RolloutTrainer` takes it."""
    agent = runner.agent
    builder = rollout_builder(agent.config, agent.env, facts, envs.count)
    interaction = Interaction(agent, facts, envs, slot=0, lease=0)
    builder.observe(interaction.step, interaction.inputs)
    while builder.length < length or not builder.can_cut:
        builder.add(answer := runner.step(interaction.inputs))
        interaction.record(answer)
        interaction.advance(answer)
        interaction.observe()
        builder.observe(interaction.step, interaction.inputs)
    chunk = builder.cut(Version("", 0), 0)
    return join_rollouts([chunk], choose_layout(agent.config, agent.env, facts))


def collect_batch(
    runner: PolicyRunner, facts: AlgorithmFacts, envs: BatchedEnvs, timeout: float
) -> tuple[Batch, bool]:
    """A few items from the algorithm's own acting, through the builder and the table of a run,
    and whether they got first priorities."""
    agent, started = runner.agent, time.monotonic()
    layout = choose_layout(agent.config, agent.env, facts)
    table = Table(layout, _TABLE_STEPS, 0, 0, np.random.default_rng(0))
    streams, errors = Streams(envs.count, layout.depth), None
    builder = ChunkBuilder(agent.config, agent.env, facts, envs.count)
    interaction = Interaction(agent, facts, envs, slot=0, lease=0)
    while not len(table):
        if time.monotonic() > started + timeout:
            raise RunError("the environment gave no whole item within cluster.timeout")
        answer = runner.step(interaction.inputs)
        if draft := builder.add(interaction.step, interaction.inputs, answer):
            errors = runner.first_errors(draft.columns) if draft.columns else None
            table.insert(streams, draft.chunk)
        interaction.record(answer)
        interaction.advance(answer)
        interaction.observe()
    return Unpacker(layout).unpack(table.sample(1, _ITEMS).at(0)), errors is not None


def _for_trial(config: Config) -> Config:
    """The config on the CPU, with enough environments, and blocks that one episode fills."""
    plain = {"learner.device": "cpu", "learner.precision": "float32", "learner.cuda_graphs": False}
    envs, length = max(config.actors.envs, _ENVS), _EPISODE_STEPS + 1
    return config.replacing(plain | {"actors.envs": envs, "replay.block_length": length})


def _acting_facts(
    runner: PolicyRunner, envs: BatchedEnvs, defaults: AlgorithmDefaults
) -> AlgorithmFacts:
    """From one step of evaluation, and one of exploration."""
    agent, step = runner.agent, envs.reset(0)
    state = ActorState(agent.env, runner.state_shape, agent.input_reward_clip, envs.count)
    inputs = state.observe(step.envs, step.first, step.observation, step.reward)
    runner.value_estimate(inputs, runner.step(inputs))
    exploring = Exploring(step.first, np.zeros_like(step.envs), np.random.default_rng(0), {})
    answer = runner.step(inputs._replace(exploring=exploring))
    outputs, extras = _columns(answer.outputs), _columns(answer.extras)
    rebuilt = rebuilt_state_of(runner.network, runner.agent.config.agent.burn_in)
    return AlgorithmFacts(defaults, runner.state_shape, outputs, extras, rebuilt_state=rebuilt)


def _save_and_load(trainer: Updater) -> None:
    try:
        facts, arrays = trainer.export_state()
        trainer.import_state(Archive(json.loads(json.dumps(facts)), arrays))
    except TypeError as error:
        raise ConfigError(
            "algorithm: a checkpoint holds tensors of NumPy's dtypes and plain values, and its "
            f"modules or optimisers have something else: {error}"
        ) from None


def _columns(arrays: Arrays) -> dict[str, Column]:
    return {name: Column(array.shape[1:], array.dtype.name) for name, array in arrays.items()}


def _count_activations(
    network: nn.Module, agent: AgentSpec, facts: AlgorithmFacts, sizes: dict[str, int]
) -> int:
    """The float32 values that a backward pass needs for each further row, with sets of `sizes`."""
    # With attention, a row costs more in a longer sequence, and shares its window with the others.
    attends = any(isinstance(one, WindowAttention) for one in network.modules())
    longest = agent.config.agent.rollout_length if facts.defaults.items == "rollouts" else math.inf
    times = (
        int(min(agent.config.agent.sequence_length, longest, _LONGEST_MEASURED)) if attends else 1
    )
    spec, items = agent.env, 1 if attends else 8

    def kept_bytes(count: int) -> int:
        step, kept = _MadeUpEnvs(spec, count).reset(0), {}
        players = ActorState(spec, None, None, count)
        rows = players.observe(step.envs, step.first, step.observation, step.reward).rows
        for one in spec.sets:
            rows |= _repeating_first(spec, one, rows, sizes[one.name])
        state = torch.zeros(count, spec.players, *facts.state_shape) if facts.state_shape else None

        def keep(tensor: Tensor) -> Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        inputs = {name: to_tensor(one[None].repeat(times, 0), CPU) for name, one in rows.items()}
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            network(inputs, state)
        return sum(storage.nbytes() for storage in kept.values())

    return max(0, (kept_bytes(2 * items) - kept_bytes(items)) // (items * times * 4))


def _repeating_first(spec: EnvSpec, items: ItemSet, rows: Arrays, count: int) -> Arrays:
    """A set's columns in the agent's form, with so many copies of its first item."""
    leading, further = rows[items.column].shape[:2], spec.further_actions + 1
    columns = {one.name: rows[one.name][:, :, :1].repeat(count, 2) for one in spec.leaves_of(items)}
    columns[items.column] = np.ones((*leading, count), bool)
    return columns | ({MASK: np.ones((*leading, further + count), bool)} if items.pick else {})


def _within_memory() -> contextlib.AbstractContextManager[object]:
    """Refuses a network that cannot fit, before its weights are written to and take any room."""
    (limit, whose), sizes = usable_memory(), []

    def count(module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if parameter is not None and not nn.parameter.is_lazy(parameter):
            sizes.append(parameter.nbytes)
        if _TRIAL_COPIES * sum(sizes) > limit:
            raise ConfigError(
                f"expected memory: over {format_bytes(_TRIAL_COPIES * sum(sizes))} for the "
                f"learner, but {whose} has {format_bytes(limit)}. Lower the network's size."
            )

    return nn.modules.module.register_module_parameter_registration_hook(count)


class _LearnerWatch:
    """Finds mistakes that raise no error, by what the updates reach. Make it before the first."""

    def __init__(self, trainer: Updater) -> None:
        self._algorithm, self._optimizers = trainer.algorithm, trainer.optimizers.parameters
        self._reached: set[Tensor] = set()
        owned = set(self._algorithm.parameters())
        for name, parameters in self._optimizers.items():
            if not owned.issuperset(parameters):
                raise ConfigError(
                    f"algorithm: the optimiser {name} has a tensor that no checkpoint would keep. "
                    "Make it an attribute, as an nn.Parameter or within a module."
                )
            for one in parameters:
                one.register_hook(lambda _, one=one: self._reached.add(one))

    def warnings(self) -> Iterator[str]:
        algorithm = self._algorithm
        during = f"in the trial's {algorithm.updates} updates"
        trained = {one for many in self._optimizers.values() for one in many}
        named = algorithm.named_parameters()
        if left := [name for name, one in named if one.requires_grad and one not in trained]:
            more = f" and {len(left) - 1} more" * (len(left) > 1)
            yield (
                f"No optimiser has {left[0]}{more}. Add them in make_optimizers, or freeze them "
                "with requires_grad_(False)."
            )
        for name, parameters in self._optimizers.items():
            if self._reached.isdisjoint(parameters):
                yield f"No gradient reached the optimiser {name} {during}. Check its loss."
        for name, module in algorithm.named_modules():
            if isinstance(module, TargetNetwork) and not module.has_followed:
                yield f"The target {name} never moved {during}. Call its follow in after_update."


def _global_generators() -> bytes:
    """The states of the global generators of `random`, NumPy and torch."""
    return pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])  # noqa: NPY002


class _ForgivingRunner(PolicyRunner):
    """Reads outputs that are not finite as 0. An encoder need not make sense of made-up values."""

    def forward(self, rows: Arrays, state: np.ndarray | None, decides: bool) -> Forward:
        forward = super().forward(rows, state, decides)
        outputs = {name: np.nan_to_num(one, posinf=0) for name, one in forward.outputs.items()}
        return forward._replace(outputs=outputs)


def _fill_set(spec: EnvSpec, items: ItemSet, observation: Arrays, counts: np.ndarray) -> None:
    """Leaves only so many `[batch]` items in a set's columns."""
    present = np.arange(rooms(spec)[items.name]) < counts[:, None, None].repeat(spec.players, 1)
    if items.flags is not None:
        observation[spec.leaf_at(items.flags).name][:] = present
    for leaf in spec.leaves_of(items) if items.flags is None else ():
        observation[leaf.name][~present] = items.padding


class _MadeUpEnvs(BatchedEnvs):
    """Short episodes with an environment's shapes: floats from 0 to 1, first categories, zeros."""

    time_limit: int | None = None

    def __init__(self, spec: EnvSpec, count: int = _ENVS) -> None:
        self.count, self._spec, self._time = count, spec, 0
        self._rng = np.random.default_rng(0)

    def reset(self, seed: Seeds, options: Options = None) -> Step:
        self._time = -1
        return self.step(np.arange(self.count), None)

    def step(self, envs: np.ndarray, actions: Any) -> Step:
        spec, self._time = self._spec, (self._time + 1) % (_EPISODE_STEPS + 1)
        observation = allocate(observation_columns(spec), self.count)
        for leaf in spec.leaves:
            column = observation[leaf.name]
            if leaf.sizes:
                column[:] = leaf.blank
            elif column.dtype.kind == "f":
                column[:] = self._rng.random(column.shape)
        for items in spec.sets:  # from one item to a few, which later steps have more of
            _fill_set(spec, items, observation, 1 + envs % 3 + self._time)
        if MASK in observation:  # one legal action each, so that ignoring the mask shows
            space = spec.action_space
            flags = space.offsets + envs[:, None] % space.sizes if space.flags else 0
            observation[MASK][envs[:, None], :, 0 if spec.picked else flags] = True
        first, last = (np.full(self.count, self._time == end) for end in (0, _EPISODE_STEPS))
        reward = self._rng.random((self.count, spec.players)) * (self._time > 0)
        return Step(envs, observation, reward, first, last, last & (envs % 2 == 0))

    def close(self) -> None:
        """It holds nothing."""
