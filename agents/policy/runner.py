"""An algorithm's acting side behind NumPy: its network, and its hooks that choose actions."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.errors import ConfigError, RunError
from ...core.experience import (
    ACTION,
    DISCOUNT,
    EXTRAS,
    NEXT_MASK,
    NEXT_OUTPUTS,
    OUTPUTS,
    PREVIOUS_ACTION,
    PROBABILITIES,
    RETURN,
    REWARD,
    STATE,
    Arrays,
    PolicyStep,
    action_columns,
)
from ...core.leaves import MASK
from ...core.sets import agent_actions
from ...core.teams import GREEDY_MOVE
from ...core.trees import Tree, column_name, flatten, unflatten
from ...storage.archive import strip_prefix
from ..actions import draw_action
from ..algorithm import Algorithm
from ..batch import Steps
from ..devices import move_to
from ..exploration import Acted, ExplorationContext
from ..graphs.recorded import Tapes, graph_obstacles
from ..loading import build_algorithm
from ..networks.network import largest_priority
from ..shapes import check_leading, check_pair, check_shape, describe, state_shape_of
from ..spec import AgentSpec
from ..tensors import CPU, Tensors, export_weights, to_tensor, to_tensors
from .acting import PolicyInput

_TAPE_SIGHTINGS = 32  # of one batch size, which in evaluation keeps changing


class Forward(NamedTuple):
    """The results of one forward pass, as `[batch, player, ...]` arrays."""

    outputs: Arrays
    state: np.ndarray | None
    decision: Arrays  # what `decide` gave, as columns, if it was asked for


def _own_array(tensor: Tensor) -> np.ndarray:
    """A copy, since a tape's next replay would overwrite it."""
    return tensor.numpy(force=True).copy()


def decide(algorithm: Algorithm, outputs: Tensors, rows: Tensors) -> Tensors:
    """The evaluation action and what is shown with it, as columns, for one time of a pass."""
    now, mask = {name: one[0] for name, one in outputs.items()}, rows.get(MASK)
    decision = algorithm.decide(now, None if mask is None else mask[0])
    source = f"{type(algorithm).__name__}.decide"
    if not (isinstance(decision, dict) and ACTION in decision):
        raise ConfigError(f'{source} should give a dict with an "action", not {describe(decision)}')
    columns = flatten(ACTION, decision[ACTION])
    columns |= {name: one for name, one in decision.items() if name != ACTION}
    check_leading(source, columns, next(iter(now.values())).shape[:2], "batch, player")
    if not all(isinstance(one, Tensor) for one in columns.values()):
        raise ConfigError(f"{source} should give tensors, since it is part of the ONNX graph")
    if algorithm.stochastic:
        flags = algorithm.spec.action_space.flags
        flags = mask.shape[-1] if algorithm.spec.picked and mask is not None else flags
        shape = (*next(iter(now.values())).shape[:2], flags)
        check_shape(f"{source}, as its {PROBABILITIES},", columns.get(PROBABILITIES), shape)
    return columns


class PolicyRunner:
    """Steps an algorithm's network and chooses actions, with NumPy in and NumPy out.

    `taped` replays the network's passes where it can, for an owner that only loads weights into it.
    """

    def __init__(self, agent: AgentSpec, device: torch.device = CPU, taped: bool = False) -> None:
        self.algorithm = build_algorithm(agent)
        move_to(self.algorithm, device)
        self.agent, self.network = agent, self.algorithm.network
        self.device = CPU if device == CPU else device
        # Transitions do not store these, so no network that is trained on them can read them.
        unread = {*action_columns(agent.env, PREVIOUS_ACTION), REWARD}
        self._unread = unread if self.algorithm.items == "transitions" else set()
        self.state_shape = state_shape_of(self.network)
        self.updates = 0
        self.rng = np.random.default_rng()
        """From which a stochastic policy draws its evaluation actions."""
        config = agent.config
        self._total_envs = config.actors.count * config.actors.envs
        self._warm_start = bool(config.start.weights)
        self._shows_greedy = agent.env.has(GREEDY_MOVE)
        self._name = type(self.algorithm).__name__
        part = config.actors.exploration
        self._explorer = f"actors.exploration: {part.id}" if part else f"{self._name}.explore"
        # Checking every step costs a few percent, which the built-in algorithms are spared.
        self._checks = not config.algorithm.built_in or part is not None
        taped &= device == CPU and config.learner.cuda_graphs
        taped &= not graph_obstacles(self.algorithm)
        self.tapes = Tapes(self._pass, _TAPE_SIGHTINGS) if taped else None
        self._extras: dict[str, tuple[Any, ...]] | None = None

    def load(self, arrays: Arrays, updates: int = 0) -> None:
        self.network.load_state_dict(to_tensors(arrays, CPU))
        self.updates = self.algorithm.updates = updates

    def export(self) -> Arrays:
        return export_weights(self.network)

    def step(self, inputs: PolicyInput) -> PolicyStep:
        return self.choose(inputs, self.forward(inputs.rows, inputs.state, self.decides(inputs)))

    def decides(self, inputs: PolicyInput) -> bool:
        """Whether the step needs the evaluation action. SAD shows it even while exploring."""
        return inputs.exploring is None or self._shows_greedy

    @torch.inference_mode()
    def forward(self, rows: Arrays, state: np.ndarray | None, decides: bool) -> Forward:
        """The first half of a step, which a server makes for many requests at once."""
        tensors = {
            name: to_tensor(column[None], self.device)
            for name, column in rows.items()
            if name not in self._unread
        }
        given = tensors if state is None else tensors | {STATE: to_tensor(state, self.device)}
        result = (self.tapes or self._pass)(given)
        if self._checks:
            self._check_network(result, next(iter(tensors.values())).shape[:3], state)
        outputs, after = result
        decision = decide(self.algorithm, outputs, tensors) if decides else {}
        return Forward(
            {name: _own_array(one)[0] for name, one in outputs.items()},
            None if state is None else _own_array(after),
            {name: _own_array(one) for name, one in decision.items()},
        )

    def _pass(self, tensors: Tensors) -> Any:
        rows = tensors.copy()
        return self.network(rows, rows.pop(STATE, None))

    def choose(self, inputs: PolicyInput, forward: Forward) -> PolicyStep:
        """The second half of a step: the actions."""
        outputs, state, decision = forward
        for name, values in outputs.items():
            if not values.max() < np.inf:  # NaN fails too, and −inf may mark an illegal action
                raise RunError(f"the network's {name} is not finite: are the observations huge?")
        if (exploring := inputs.exploring) is None:
            action = unflatten(ACTION, decision)
            if self.algorithm.stochastic:
                noise = self.rng.standard_exponential(decision[PROBABILITIES].shape)
                space = self.agent.env.action_space
                action = draw_action(space, action, decision[PROBABILITIES], noise)
            if self._checks:
                action = self._checked_action(f"{self._name}.decide", action, inputs.rows)
            return PolicyStep(action, state, outputs, decision, {}, {})
        first, envs, rng, carried = exploring
        context = ExplorationContext(
            inputs.rows, first, envs, self._total_envs, self.updates, rng, carried, self._warm_start
        )
        acted = self.algorithm.explore(outputs, context)
        if self._checks:
            acted = self._checked(acted, inputs.rows)
        extras = {} if acted.extras is None else flatten(EXTRAS, acted.extras)
        return PolicyStep(acted.action, state, outputs, decision, extras, carried)

    def first_errors(self, columns: Arrays) -> np.ndarray | None:
        """The algorithm's errors for new items, from the columns that their builder gathered."""
        steps = Steps(
            action=unflatten(ACTION, columns),
            extras=unflatten(EXTRAS, columns),
            mask=columns.get(MASK),
            next_mask=columns.get(NEXT_MASK),
            returns=(returns := columns[RETURN]),
            discounts=(discounts := columns[DISCOUNT]),
        )
        outputs, next_outputs = strip_prefix(OUTPUTS, columns), strip_prefix(NEXT_OUTPUTS, columns)
        errors = self.algorithm.first_errors(steps, outputs, next_outputs)
        if errors is None:
            return None
        source, axes = f"{self._name}.first_errors", "time, batch, player"
        errors = np.asarray(check_shape(source, errors, returns.shape, discounts.shape, axes=axes))
        limit = largest_priority(self.network)
        return errors if limit is None else errors.clip(-float(limit), float(limit))

    def value_estimate(self, inputs: PolicyInput, step: PolicyStep) -> np.ndarray | None:
        values = self.algorithm.value_estimate(step.outputs, step.action, inputs.rows.get(MASK))
        if values is None:
            return None
        batch = next(iter(inputs.rows.values())).shape[:1]
        return check_shape(f"{self._name}.value_estimate", values, batch, axes="batch")

    def _check_network(self, result: Any, leading: tuple[int, ...], state: Any) -> None:
        source = f"{self._name}'s network"
        check_pair(source, result)
        check_leading(source, result[0], leading, "time, batch, player")
        if not result[0]:
            raise ConfigError(f"{source} should give at least one output")
        if state is not None:
            check_shape(f"{source}, as its state,", result[1], state.shape)

    def _checked_action(self, source: str, action: Tree, rows: Arrays) -> Tree:
        space, leading = agent_actions(self.agent.env, rows), next(iter(rows.values())).shape[:2]
        columns, checked = flatten(ACTION, action), {}
        for leaf in space.leaves:
            name, dtype = column_name(ACTION, leaf.path), leaf.run_dtype
            given, axes = columns.get(name), "batch, player"
            axes += f", and the shape of the environment's {leaf.kind}" * (not space.is_discrete)
            check_shape(f"{source}, as its {name},", given, leading + leaf.shape, axes=axes)
            if not (isinstance(given, np.ndarray) and np.can_cast(given.dtype, dtype, "same_kind")):
                raise ConfigError(f"{source} should give its {name} as a NumPy array of {dtype}")
            checked[name] = given = given.astype(dtype, copy=False)
            if leaf.sizes and ((given < 0) | (given >= np.reshape(leaf.sizes, leaf.shape))).any():
                raise ConfigError(f"{source} gave an index outside the action space as its {name}")
            if not (leaf.sizes or (abs(given) <= 1).all()):
                raise ConfigError(
                    f"{source} should give its {name} from −1 to 1, for the Box's bounds"
                )
        action, mask = unflatten(ACTION, checked), rows.get(MASK)
        if mask is not None and (mask.any(-1) & ~space.allows(action, mask)).any():
            raise ConfigError(f"{source} chose an illegal action. It should follow the mask.")
        return action

    def _checked(self, acted: Acted, rows: Arrays) -> Acted:
        if not isinstance(acted, Acted):
            raise ConfigError(f"{self._explorer} should give an Acted, not {describe(acted)}")
        action = self._checked_action(self._explorer, acted.action, rows)
        columns = {} if acted.extras is None else flatten(EXTRAS, acted.extras)
        leading = next(iter(rows.values())).shape[:2]
        check_leading(self._explorer, columns, leading, "batch, player")
        for name, column in columns.items():
            if not (isinstance(column, np.ndarray) and column.dtype.kind in "biuf"):
                raise ConfigError(f"{self._explorer}: {name} should be a NumPy array of numbers")
            if column.dtype.kind == "f":
                columns[name] = column = column.astype(np.float32)
                if not np.isfinite(column).all():
                    raise ConfigError(f"{self._explorer}: {name} is not finite")
        forms = {name: (one.dtype.name, *one.shape[2:]) for name, one in columns.items()}
        self._extras = forms if self._extras is None else self._extras
        if forms != self._extras:
            raise ConfigError(
                f"{self._explorer}: its extras were {self._extras}, and now are {forms}"
            )
        return Acted(action, unflatten(EXTRAS, columns))
