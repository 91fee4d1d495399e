"""The standard network: an encoder for each leaf, dense layers, a memory core and a head. And a
target network, which follows any other."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...configs.roles import LearnerConfig
from ...core.errors import ConfigError
from ...core.experience import PREVIOUS_ACTION, REWARD
from ...core.leaves import Leaf
from ...core.trees import unflatten
from ..actions import concatenate
from ..shapes import describe
from ..spec import NetworkSpec
from ..tensors import Tensors
from .cores import LSTMCore, ParallelCore, WithChanges, build_core
from .encoders import (
    ActionEncoder,
    CustomEncoder,
    Encoder,
    PickEncoder,
    build_encoder,
    dense_layer,
    encode_leaves,
)
from .scales import Gather, Standardizer, ValueUnit
from .sets import Items, SetEncoder, scores_items
from .sides import SideNetworks, Viewpoint

_ALIVE = 1e-6
_ROWS_PER_CATEGORY = 16
_LARGEST_PRIORITY = 30  # in guesses at the size of values


def rebuilt_state_of(network: nn.Module, burn_in: int) -> int:
    """How many values at the end of the state need no storing, as this burn-in rebuilds them."""
    core = getattr(network, "core", None) if isinstance(network, Network) else None
    covered = getattr(core, "window_steps", math.inf) <= burn_in
    return getattr(core, "window_size", 0) if covered else 0


def largest_priority(network: nn.Module) -> Tensor | None:
    """The error beyond which an item is drawn no more often, so that outliers cannot fill batches.

    It follows the automatic output scale, and is infinite until that is set.
    """
    if not ((standard := standard_network(network)) and (unit := standard.unit)):
        return None
    return unit.size * (_LARGEST_PRIORITY / standard.spec.scale_factor) / (unit.batches > 0)


def standard_network(network: nn.Module) -> "Network | None":
    """The module if it is a `Network`, or the first of the sides', which all have one scale."""
    first = network.each[0] if isinstance(network, SideNetworks) else network
    return first if isinstance(first, Network) else None


def has_values(network: nn.Module) -> bool:
    """Whether any output of it follows `agent.network.output_scale`."""
    return any(isinstance(one, Network) and one.values for one in network.modules())


def _unpadded(leaf: Leaf, observations: Tensors) -> Tensor:
    """A leaf's `[n, ...]` values, with the newest frame in each place of a stack.

    The other frames are zeros at an episode's start.
    """
    values = observations[leaf.name]
    return values[:, -1:].expand_as(values) if leaf.stack > 1 else values


class Network(nn.Module):
    """The network that `agent.network` describes, below a head of the algorithm's choice.

    make_head: builds a module from `[..., features]` to a dict of outputs, or to one tensor, which
        is then the output that `values` names. Without it, the one output is `"features"`.
    values: the outputs that are returns. They are multiplied by `agent.network.output_scale`.
    show_features: in the learner, add the head's input to the outputs, for auxiliary losses.
    """

    def __init__(
        self,
        spec: NetworkSpec,
        make_head: Callable[[int], nn.Module] | None = None,
        values: str | Sequence[str] = (),
        show_features: bool = False,
    ) -> None:
        super().__init__()
        self.spec, self.values = spec, (values,) if isinstance(values, str) else tuple(values)
        self._shows_features = show_features
        self.mixed = False  # whether the encoders and the dense layers compute in bfloat16
        env, custom = spec.env, spec.custom_encoder
        # The attributes' names are those of the weights in policy files.
        self.own_encoder = CustomEncoder(custom, env) if custom else None
        plans = [] if custom else zip(env.leaves, spec.encoders, strict=True)
        plans = [(leaf, plan) for leaf, plan in plans if leaf in env.plain_leaves]
        built = [(leaf, build_encoder(leaf, plan, env)) for leaf, plan in plans]
        self.encoders = nn.ModuleList(encoder for _, encoder in built)
        self._leaves = [(leaf, encoder) for leaf, encoder in built if isinstance(encoder, Encoder)]
        self.viewpoint = Viewpoint(env) if Viewpoint.suits(env) and not custom else None
        width = sum(encoder.features for _, encoder in built)
        width = self.own_encoder.features if self.own_encoder else width
        self._sets = [SetEncoder(spec, items, width) for items in env.sets]
        self.sets = nn.ModuleList(self._sets)
        width += sum(one.features for one in self._sets)
        leaf, *others = env.leaves
        is_discrete = leaf.sizes and not (others or leaf.seen_shape)
        self._categories = leaf if is_discrete and spec.hidden and not custom else None
        self.torso = nn.Sequential()
        for hidden in spec.hidden:
            self.torso += dense_layer(width, hidden, spec.layer_norm)
            width = hidden
        self.state_shape: tuple[int, ...] | None = None
        if spec.core_size:
            picks = env.picked and PickEncoder(env.further_actions)
            self._previous_action = picks or ActionEncoder(env.action_space)
            self.core, width = build_core(spec, width + self._previous_action.features + 1)
            self.state_shape = self.core.state_shape
        scales_rewards = spec.core_size and spec.normalize_rewards
        self.rewards = Standardizer(1, soft_clip=spec.soft_clip) if scales_rewards else None
        self.unit = ValueUnit() if self.values and spec.output_scale is None else None
        self.features = width
        """The width of what the head reads."""
        self.head = make_head(width) if make_head else nn.Identity()
        if not isinstance(self.head, nn.Module):
            raise ConfigError(f"a network's head should be a module, not {describe(self.head)}")
        self._head_picks = scores_items(self.head)
        self._only_output = self.values[0] if self.values else "output" if make_head else "features"

    def forward(self, rows: Tensors, state: Tensor | None = None) -> tuple[Tensors, Tensor | None]:
        """The outputs for `[time, batch, player, ...]` rows, and the state after them.

        state: `[batch, player, *state_shape]` from before the first row, or None without memory.
        """
        if self.state_shape is None:
            (features, items), state = self._encode(rows), None
        else:
            assert state is not None, "a network with memory needs a state"
            (features, after), items = self._run_core(rows, state.flatten(0, 1))
            features = features.unflatten(1, state.shape[:2])
            state = after.reshape(state.shape).contiguous()
        outputs = self._read_out(features, items)
        if self._shows_features and self.training:
            outputs["features"] = features
        return outputs, state

    def advance(self, rows: Tensors, state: Tensor) -> Tensor:
        """Only the state after the rows, as a burn-in needs it."""
        if isinstance(self.core, ParallelCore | WithChanges):
            inputs = self._core_inputs(self.encode(rows), rows)
            return self.core.advance(inputs, state.flatten(0, 1)).reshape(state.shape)
        return self._run_core(rows, state.flatten(0, 1))[0][1].reshape(state.shape)

    def _run_core(self, rows: Tensors, state: Tensor) -> tuple[Any, Items | None]:
        """The core's outputs and state, and any items to pick from."""
        folds = type(self.core) is LSTMCore and state.is_cpu  # cuDNN wants its own weights
        every = self._every_category(rows) if folds else None
        if every is not None and len(every) < self.spec.hidden[-1]:
            one_hot = (rows[self.spec.env.leaves[0].name][..., None] == every).float()
            table = self._features_of([every], rows)[0]
            return self.core(self._core_inputs(one_hot, rows), state, table), None
        features, items = self._encode(rows)
        return self.core(self._core_inputs(features, rows), state), items

    def _core_inputs(self, features: Tensor, rows: Tensors) -> Tensor:
        previous = self._previous_action(unflatten(PREVIOUS_ACTION, rows))
        reward = rows[REWARD][..., None]
        reward = self.rewards(reward) if self.rewards else reward
        return torch.cat([features, previous, reward], -1).flatten(1, 2)

    def _read_out(self, features: Tensor, items: Items | None) -> Tensors:
        """The head's outputs, with the values among them scaled."""
        outputs = self.head(features, items) if self._head_picks else self.head(features)
        if not isinstance(outputs, dict):
            outputs = {self._only_output: outputs}
        scale = self.output_scale
        for name in self.values:
            if not isinstance(outputs.get(name), Tensor):
                raise ConfigError(
                    f"Network: `values` names {name}, which is no tensor among its head's "
                    f"outputs, {list(outputs)}"
                )
            if isinstance(scale, Tensor) or scale != 1:
                outputs[name] = outputs[name] * scale
        return outputs

    @property
    def output_scale(self) -> Tensor | float:
        """The factor between the head's values and returns, as it is now."""
        return (self.spec.output_scale or 1.0) if (unit := self.unit) is None else unit.size

    def in_units(self, values: Tensor) -> Tensor:
        """Values or their errors divided by the automatic output scale, if there is one.

        A loss on those does not depend on the size of the rewards.
        """
        if not self.values:
            raise ConfigError("in_units: this network has no `values`, so it has no output scale")
        return values if (unit := self.unit) is None else values / unit.size

    def arrange(self, rows: Tensors) -> Tensors:
        """The same rows, laid out in memory once for all the passes that will read them."""
        return rows | {leaf.name: one.arrange(rows[leaf.name]) for leaf, one in self._leaves}

    def survey(self, observations: Tensors, gather: Gather) -> None:
        """Sets what is taken once, from the run's first `[n, ...]` observations."""
        for encoder, values in self._samples(observations, gather):
            encoder.survey(values, gather)
        # Observations that are all alike are standardised to 0, and no gradient would ever pass the
        # dense layers. So the bias before each ReLU is then lifted off 0.
        columns = [
            observations[one.name] for one in self.spec.env.leaves if one.name in observations
        ]
        alike = torch.stack([(one == one[:1]).all() for one in columns]).all().float()
        lift = _ALIVE * gather(alike).amin()
        for layer, following in itertools.pairwise(self.torso):
            if isinstance(following, nn.ReLU):
                layer.get_parameter("bias").add_(lift)

    def observe(self, observations: Tensors, rewards: Tensor | None, gather: Gather) -> None:
        """Adds `[n, ...]` observations and `[m]` rewards to the statistics of the inputs."""
        for encoder, values in self._samples(observations, gather):
            encoder.observe(values, gather)
        if self.rewards:
            assert rewards is not None, "a network with memory learns from sequences"
            self.rewards.observe(rewards, gather)

    def _samples(self, observations: Tensors, gather: Gather) -> Iterator[tuple[Encoder, Tensor]]:
        """Each encoder, with its values in `[n, ...]` observations that are no padding."""
        observations = self._as_seen(observations)
        yield from ((encoder, _unpadded(leaf, observations)) for leaf, encoder in self._leaves)
        for one in self._sets:
            yield from one.samples(observations, gather)

    def statistics(self) -> list[Tensor]:
        """The tensors that are set from batches, and not by gradients."""
        parts = [
            one for one in (self.encoders, self.sets, self.rewards, self.unit) if one is not None
        ]
        learned = set(self.parameters())
        stored = [one for part in parts for one in part.state_dict(keep_vars=True).values()]
        return [one for one in stored if one not in learned]

    def encode(self, rows: Tensors) -> Tensor:
        """What the encoders and the dense layers make of `[...]` rows: `[..., features]`."""
        return self._encode(rows)[0]

    def _encode(self, rows: Tensors) -> tuple[Tensor, Items | None]:
        env, rows = self.spec.env, self._as_seen(rows)
        leaf = next(leaf for leaf in env.leaves if leaf.name in rows)
        first = rows[leaf.name]
        if (every := self._every_category(rows)) is None:
            values = [rows[one.name].reshape(-1, *one.seen_shape) for one in env.plain_leaves]
            features, items = self._features_of(values, rows)
        else:
            features, items = self._features_of([every], rows)
            features = features.index_select(0, (first.long() - leaf.starts[0]).flatten())
        return torch.unflatten(
            features, 0, first.shape[: first.dim() - len(leaf.seen_shape)]
        ), items

    def _as_seen(self, rows: Tensors) -> Tensors:
        return self.viewpoint(rows) if self.viewpoint else rows

    def _every_category(self, rows: Tensors) -> Tensor | None:
        """Each value of an observation that is one `Discrete`, if the rows are so many more that it
        pays to encode each value only once."""
        if not (leaf := self._categories) or torch.compiler.is_exporting():  # with no batch size
            return None
        column, start, count = rows[leaf.name], leaf.starts[0], leaf.sizes[0]
        if column.numel() < _ROWS_PER_CATEGORY * count:
            return None
        return torch.arange(start, start + count, device=column.device)

    def _features_of(self, values: list[Tensor], rows: Tensors) -> tuple[Tensor, Items | None]:
        """`[n, features]` from each plain leaf's `[n, *seen_shape]` values and the rows' sets."""
        precision = contextlib.nullcontext()
        if self.mixed:  # with no cache of casts, which a CUDA graph could not replay
            device = next(iter(rows.values())).device.type
            precision = torch.autocast(device, torch.bfloat16, cache_enabled=False)
        with precision:
            if custom := self.own_encoder:
                parts = [custom(values)]
            else:
                parts = list(encode_leaves(self.encoders, values))
            context, picked = concatenate(parts) if parts and self._sets else None, None
            for one in self._sets:
                pooled, items = one(rows, context)
                parts, picked = [*parts, pooled], items or picked
            features = self.torso(concatenate(parts))
        return features.float(), picked


class TargetNetwork(nn.Module):
    """A copy of any module, which is called like it, and stays in evaluation mode.

    `follow` moves it as `learner.target_every` and `learner.soft_target` say.
    """

    def __init__(self, network: nn.Module, config: LearnerConfig) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False).eval()
        self.state_shape = getattr(network, "state_shape", None)
        self._every, self._soft = config.target_every, config.soft_target
        self.has_followed = False
        self._source = [network]  # in a list, or it would count as a part of this module
        self._pairs = list(self.network.parameters()), list(network.parameters())

    @property
    def source(self) -> nn.Module:
        return self._source[0]

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.network(*inputs, **named)

    def train(self, mode: bool = True) -> Self:
        return self

    @torch.no_grad()
    def follow(self, updates: int) -> None:
        """Call it after each update, with their count."""
        if not isinstance(updates, int):
            raise ConfigError(
                f"TargetNetwork.follow takes self.updates, not {updates!r}. "
                "Its speed is learner.target_every."
            )
        if not self.has_followed:  # setting a module's attribute is slow
            self.has_followed = True
        if self._soft:
            torch._foreach_lerp_(*self._pairs, 1 / self._every)  # pyright: ignore
        if updates % self._every == 0:
            if not self._soft:
                torch._foreach_copy_(*self._pairs)  # pyright: ignore
            for ours, theirs in zip(self.network.buffers(), self.source.buffers(), strict=True):
                ours.copy_(theirs)
