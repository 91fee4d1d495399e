"""All that is needed to build a run's agent, as data that needs no torch, and the rules that choose
its network. Policy files store the choice, so they do not depend on those rules.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from ..configs.agent import NetworkConfig
from ..configs.import_paths import ImportPath
from ..configs.schema import Config
from ..core.errors import ConfigError
from ..core.leaves import Leaf
from ..core.sets import resized, rooms
from ..core.spec import EnvSpec

Convolution = tuple[int, int, int]  # channels, kernel, stride

_NATURE: tuple[Convolution, ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al. 2015
_MINATAR: tuple[Convolution, ...] = ((16, 3, 1),)  # Young and Tian 2019
_NATURE_MIN_SIDE = 36
GRID_MAX_SIDE = 16  # of images whose pixels are taken to be cells
_PATCHES = 21  # along a side, after a first convolution that fits itself to the image
_ONE_HOT_MAX = 4096
_LARGE_IMAGE = 4096  # values
EMBEDDING_SIZE = 32
# Those of `algorithm.kwargs` that shape a built-in head, or decide on an average policy.
HEAD_OPTIONS = ("width", "critics", "stochastic")


@dataclass(frozen=True)
class EncoderPlan:
    """Which encoder reads one leaf of the observation, and its settings."""

    kind: Literal["flat", "one_hot", "embedding", "image", "focus", "beliefs", "calendar"]
    scale: float = 1.0
    height_axis: int = 0  # of an image; width follows it, and every other axis is channels
    convolutions: tuple[Convolution, ...] = ()
    padded: bool = False  # so that no stride leaves out the last pixels
    subtract_background: bool = False
    normalize: bool = False
    focus_channel: int | None = 0  # None finds it
    focus_radius: int = 0
    # Of standardised values beyond ±10. Policy files before format 5 cut them off.
    soft_clip: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class NetworkSpec:
    """All that is needed to build a `Network`, but its head."""

    env: EnvSpec
    encoders: tuple[EncoderPlan, ...]  # one for each of the environment's leaves
    hidden: tuple[int, ...]
    layer_norm: bool
    core_size: int  # 0 without memory
    output_scale: float | None  # None follows the rewards
    value_rescaling: bool  # so that the automatic output scale is that of rescaled values
    core_layers: int = 1
    core: ImportPath = field(default_factory=lambda: ImportPath("lstm"))
    custom_encoder: ImportPath | None = None  # in place of `encoders`
    normalize_rewards: bool = False  # those that the core takes in
    scale_factor: float = 1.0  # on the automatic output scale
    soft_clip: bool = field(default=False, compare=False)  # of rewards, as in `EncoderPlan`
    # Whether shown Q-values undo `agent.action_gap`. Earlier policy files show them as learned.
    true_gaps: bool = field(default=False, compare=False)
    item_hidden: tuple[int, ...] = ()  # empty without sets

    def replace(self, **changes: Any) -> "NetworkSpec":
        """A copy with other fields, such as `hidden`, or `core_size=0` for no memory."""
        return replace(self, **changes)

    @property
    def convolves(self) -> bool:
        return any(plan.kind == "image" for plan in self.encoders)

    @property
    def has_large_images(self) -> bool:
        """Whether a pass is mostly arithmetic, and no longer mostly the cost of calls."""
        return any(
            plan.kind == "image" and math.prod(leaf.seen_shape) >= _LARGE_IMAGE
            for leaf, plan in zip(self.env.leaves, self.encoders, strict=True)
        )


def choose_network(config: Config, spec: EnvSpec, sequences: bool) -> NetworkSpec:
    """The network for these settings and spaces. Only sequences can train a memory core."""
    network = config.agent.network
    core = network.core if sequences else None
    seen = [leaf.item if leaf.in_set else leaf for leaf in spec.leaves]
    encoders = [replace(_plan(leaf, network), soft_clip=True) for leaf in seen]
    if config.team.card_beliefs:
        encoders[0] = EncoderPlan("beliefs")
    if network.focus_channel is not None and (
        network.encoder or all(plan.kind != "focus" for plan in encoders)
    ):
        raise ConfigError("agent.network.focus_channel: needs an image and the built-in encoders")
    return NetworkSpec(
        env=spec,
        encoders=tuple(encoders),
        hidden=network.hidden,
        layer_norm=network.layer_norm,
        core_size=network.lstm if core else 0,
        output_scale=network.output_scale,
        value_rescaling=config.agent.value_rescaling,
        core_layers=network.lstm_layers if core else 1,
        core=core or ImportPath("lstm"),
        custom_encoder=network.encoder,
        normalize_rewards=network.normalize_inputs and core is not None,
        scale_factor=network.scale_factor,
        soft_clip=True,
        true_gaps=True,
        item_hidden=network.item_hidden if spec.sets else (),
    )


def image_shape(leaf: Leaf, height_axis: int) -> tuple[int, int, int]:
    """An image leaf's height, width and channels."""
    height, width = leaf.shape[height_axis : height_axis + 2]
    return height, width, math.prod(leaf.seen_shape) // (height * width)


def convolve_side(side: int, plan: EncoderPlan) -> tuple[int, list[int]]:
    """What the convolutions leave of a side, and the zeros that each adds at both of its ends."""
    paddings = []
    for _, kernel, stride in plan.convolutions:
        padding = 0
        while plan.padded and (side + 2 * padding - kernel) % stride > padding:
            padding += 1
        side = (side + 2 * padding - kernel) // stride + 1
        paddings.append(padding)
    return side, paddings


def _plan(leaf: Leaf, network: NetworkConfig) -> EncoderPlan:
    if leaf.sizes:
        return EncoderPlan(
            "one_hot" if sum(leaf.sizes) * leaf.stack <= _ONE_HOT_MAX else "embedding"
        )
    axis, normalize = leaf.height_axis, network.normalize_inputs
    if axis is None:
        dated = leaf.timestamp and network.calendar
        return EncoderPlan("calendar" if dated else "flat", normalize=normalize)
    scale = 1 / 255 if leaf.dtype == "uint8" and not normalize else 1.0
    image, channel = EncoderPlan("image", scale, axis, normalize=normalize), network.focus_channel
    if channel is not None and channel >= (channels := image_shape(leaf, axis)[2]):
        raise ConfigError(
            f"agent.network.focus_channel: {leaf.name} has the channels 0 to {channels - 1}"
        )
    if channel is not None or (network.egocentric and network.conv is None and not network.encoder):
        return replace(
            image, kind="focus", focus_channel=channel, focus_radius=network.focus_radius
        )
    layers = network.conv
    if not isinstance(layers, tuple):
        layers = _convolutions(layers, *image_shape(leaf, axis)[:2])
    if not layers:
        return EncoderPlan("flat", scale, normalize=normalize)
    image = replace(image, convolutions=layers, padded=isinstance(network.conv, str))
    if convolve_side(leaf.shorter_side, image)[0] < 1:
        raise ConfigError(f"agent.network.conv: leaves nothing of {leaf.name}, shape {leaf.shape}")
    return replace(image, subtract_background=network.subtract_background)


def _convolutions(kind: str | None, height: int, width: int) -> tuple[Convolution, ...]:
    """The layers that a word of `agent.network.conv` stands for. Stored runs depend on them."""
    side = min(height, width)
    if kind is None or side <= GRID_MAX_SIDE:
        return _NATURE if side >= _NATURE_MIN_SIDE else _MINATAR
    # The first stride grows with the image, so that the later layers keep their size.
    stride = max(1, min(round(math.sqrt(height * width) / _PATCHES), side // 10))
    if kind == "light":  # at 84×84, a fifteenth of the Nature network's arithmetic
        return (8, stride, stride), (16, 3, 2), (32, 4, 2)
    return (32, 2 * stride, stride), *_NATURE[1:]


def has_nash_conv(env: EnvSpec, has_memory: bool) -> bool:
    """Whether an agent's exact NashConv can be had: its moves must depend on one observation."""
    remembers = has_memory or any(leaf.stack > 1 for leaf in env.leaves)
    return bool(env.sides and env.sides.solvable and not remembers)


@dataclass(frozen=True)
class AgentSpec:
    """The settings, and the network that was chosen for them. A policy file holds one."""

    config: Config
    network: NetworkSpec

    @property
    def env(self) -> EnvSpec:
        return self.network.env

    @property
    def input_reward_clip(self) -> float | None:
        """The limit of the reward that the network reads. It is 0 for one that reads none."""
        return 0.0 if self.env.reward_input == "none" else self.config.agent.reward_clip

    @property
    def policy_parts(self) -> list[ImportPath]:
        """The user's classes that playing this agent runs."""
        agent, network = self.config.agent, self.network
        named = [one for one in (self.config.algorithm, network.core) if not one.built_in]
        return named + [one for one in (network.custom_encoder, agent.network.head) if one]

    def has_network_of(self, other: "AgentSpec") -> bool:
        """Whether the other's weights would mean the same here."""
        return self._meaning_of_weights() == other.sized_for(self.env)._meaning_of_weights()

    def sized_for(self, env: EnvSpec) -> "AgentSpec":
        """The same agent, for an instance whose sets have the room that they have in `env`."""
        return replace(self, network=self.network.replace(env=resized(self.env, rooms(env))))

    def _meaning_of_weights(self) -> tuple[object, ...]:
        agent, algorithm = self.config.agent, self.config.algorithm
        # What shapes a built-in head for actions that are not one `Discrete`.
        head = [algorithm.id, agent.bins, agent.joint_limit]
        head += [algorithm.kwargs.get(name) for name in HEAD_OPTIONS]
        head = head if self.env.action_tree else None
        network = self.network
        if network.output_scale:  # which leaves the factor without effect
            network = network.replace(scale_factor=1.0)
        return network, self.policy_parts, self.input_reward_clip, head


def clip_rewards(rewards: np.ndarray, limit: float | None) -> np.ndarray:
    """Rewards as the agent sees and learns them: float32, within `agent.reward_clip`."""
    return (rewards if limit is None else rewards.clip(-limit, limit)).astype(np.float32)
