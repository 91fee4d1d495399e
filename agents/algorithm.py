"""The algorithm interface: the one class that an algorithm's author writes.

Every role with a network makes its own instance. Actors call `explore` and `first_errors`, whatever
plays a trained policy calls `decide`, and the learner calls the rest.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from ..configs.fields import Options as BaseOptions
from ..configs.fields import validate_options
from ..configs.schema import Config
from ..core.algorithm_facts import Items
from ..core.experience import Arrays
from ..core.spec import EnvSpec
from ..core.trees import Tree
from .actions import Array
from .batch import Steps, TrainingBatch
from .defaults import task_defaults
from .exploration import Acted, ExplorationContext
from .networks.sides import network_for_sides
from .optimizers import Optimizer, configured_optimizer
from .rollouts import Minibatch, Rollouts
from .spec import AgentSpec


@dataclass(frozen=True)
class Histogram:
    """A metric that TensorBoard shows as the distribution of a tensor's finite values."""

    values: Tensor
    where: Tensor | None = None
    """Which of them count, over their first axes, as `batch.valid`. Indexing would bar a graph."""


@dataclass(frozen=True)
class Loss:
    """What `Algorithm.loss` returns."""

    total: Tensor | dict[str, Tensor]
    """A scalar for all optimisers, or one for each of those that should step, by their names."""
    errors: Tensor | None = None
    """`[time, batch, player]` errors whose sizes become priorities. None leaves those alone."""
    metrics: Mapping[str, Tensor | float | Histogram] = field(default_factory=dict)
    """Scalars and histograms to log, as `algorithm/NAME`."""


class Algorithm(nn.Module):
    """A learning algorithm. Write `make_network`, `explore`, `decide` and `loss`.

    Modules, parameters and buffers that are its attributes are moved to the learner's device and
    kept in checkpoints, as are its schedulers and plain values.
    Actors and policy files get `network` alone.
    """

    Options: ClassVar[type[BaseOptions]] = BaseOptions
    """The model of `algorithm.kwargs`. Declare a subclass of it under the same name."""
    items: ClassVar[Items] = "transitions"
    """What it learns from. Replay keeps `transitions` and `sequences`, and passes `rollouts` on
    once. A network with memory needs one of the last two."""
    defaults: ClassVar[dict[str, Any]] = {}
    """Its own defaults for config keys, such as `{"agent.n_step": 1}`. Subclasses add to them."""
    config_keys: ClassVar[tuple[str, ...]] = ()
    """Which keys it reads of those that only some algorithms do, such as `actors.epsilon`. If a
    class states this itself, a user who sets one of the others gets a warning."""
    cuda_graphs: ClassVar[bool] = False
    """Whether `loss` and the network may be replayed as graphs. Each subclass must say so anew."""

    def __init__(self, agent: AgentSpec) -> None:
        super().__init__()
        self.config = agent.config
        self.spec = agent.env
        self.network_spec = agent.network
        self.options: Any = validate_options(self.Options, agent.config.algorithm.kwargs)
        self.updates = 0
        """How many the learner has made, over all of its restarts."""
        self.progress = 0.0
        """In the learner, the share of its stop rule that the run has used up."""
        self.network = network_for_sides(self.make_network, self.spec)

    @classmethod
    def defaults_for(cls, spec: EnvSpec, config: Config) -> dict[str, Any]:
        """Defaults that follow from the spaces, or from the user's settings, such as the stop rule.

        Each class's lie over its own `defaults`, and under those of its subclasses. An override may
        be a static method too.
        """
        return task_defaults(spec, config)

    @property
    def stochastic(self) -> bool:
        """Whether whatever plays the policy draws its action from `decide`'s `"probabilities"`."""
        return False

    def make_network(self) -> nn.Module:
        """The network that acts, from `(rows, state)` to `(outputs, state)` as in `Network`."""
        raise NotImplementedError

    def explore(self, outputs: Arrays, context: ExplorationContext) -> Acted:
        """Chooses actions for training from the network's `[batch, player, ...]` outputs."""
        raise NotImplementedError

    def decide(self, outputs: dict[str, Tensor], mask: Tensor | None) -> dict[str, Tree]:
        """Chooses `"action"` for evaluation and deployment. Further entries are shown to users.

        It works on tensors, because it is part of the ONNX graph.
        """
        raise NotImplementedError

    def loss(self, batch: TrainingBatch) -> Loss:
        """The loss of one batch. The learner computes its gradients, and steps the optimisers."""
        raise NotImplementedError

    def minibatches(self, rollouts: Rollouts) -> Iterable[Minibatch]:
        """The updates to make of a batch of rollouts, each with one call of `loss`.

        It runs without gradients, and is never part of a graph. By default it is one epoch.
        """
        return rollouts.in_sequences()

    def setup_learner(self) -> None:
        """Adds the modules that only the learner needs, such as a target, as attributes."""

    def make_optimizers(self) -> dict[str, Optimizer]:
        """The optimisers, by name. By default one trains all parameters that need gradients."""
        return {"main": self.optimizer_for(self.parameters())}

    def before_update(self) -> None:
        """Runs without gradients before each `loss`, and is never part of a graph. So it can put
        a schedule's value into a buffer."""

    def after_update(self) -> None:
        """Runs without gradients after each update, as the place to move a target network."""

    def first_errors(
        self, steps: Steps, outputs: Arrays, next_outputs: Arrays
    ) -> np.ndarray | None:
        """`[time, batch, player]` errors for new items' priorities, from the outputs acted on.

        With None, new items get the highest of the learner's latest priorities.
        """
        return None

    def value_estimate(
        self, outputs: Arrays, action: Tree, mask: np.ndarray | None
    ) -> np.ndarray | None:
        """The `[batch]` discounted returns that it expects, for the metric `first_q`."""
        return None

    def with_origin(self, values: Array) -> Array:
        """Learned values as returns, in a task whose rewards count from an origin other than 0."""
        origin = self.spec.reward_origin
        return values + origin.value(self.config.agent.gamma) if origin else values

    def optimizer_for(self, parameters: Iterable[Tensor]) -> Optimizer:
        """The optimiser that `learner.optimizer` names, with `learner.lr` and its decay."""
        return configured_optimizer(parameters, self.config.learner)
