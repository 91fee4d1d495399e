"""Chooses a network for an observation space, and says all that is needed to build it again.

Policy files store the result, so they do not depend on the rules by which it was chosen.
"""

import math
from dataclasses import dataclass
from typing import Literal

from ...configs.schema import Config, NetworkConfig
from ...core.errors import ConfigError
from ...core.import_paths import ImportPath
from ...core.spec import EnvSpec, Leaf

Convolution = tuple[int, int, int]  # channels, kernel, stride

_NATURE: tuple[Convolution, ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al. 2015
_MINATAR: tuple[Convolution, ...] = ((16, 3, 1),)  # Young and Tian 2019
_NATURE_MIN_SIDE = 36
_ONE_HOT_MAX = 4096
_LARGE_IMAGE = 4096  # values
EMBEDDING_SIZE = 32


@dataclass(frozen=True)
class EncoderPlan:
    kind: Literal["flat", "one_hot", "embedding", "image", "focus", "beliefs"]
    scale: float = 1.0
    height_axis: int = 0  # of an image; width follows it, and every other axis is channels
    convolutions: tuple[Convolution, ...] = ()
    subtract_background: bool = False
    normalize: bool = False
    focus_channel: int = 0
    focus_radius: int = 0


@dataclass(frozen=True)
class Blueprint:
    algorithm: str
    env_id: str
    spec: EnvSpec
    encoders: tuple[EncoderPlan, ...]  # one for each of the spec's leaves
    hidden: tuple[int, ...]
    layer_norm: bool
    lstm: int  # 0 without memory
    output_scale: float | None  # None follows the rewards
    value_rescaling: bool
    reward_clip: float | None = None
    lstm_layers: int = 1
    own_encoder: ImportPath | None = None  # in place of `encoders`
    own_agent: ImportPath | None = None
    normalize_rewards: bool = False  # those that the LSTM takes in

    @property
    def convolves(self) -> bool:
        return any(plan.kind == "image" for plan in self.encoders)

    @property
    def has_large_images(self) -> bool:
        """So that a pass is arithmetic, and no longer mostly the cost of calls."""
        return any(
            plan.kind == "image" and math.prod(leaf.seen_shape) >= _LARGE_IMAGE
            for leaf, plan in zip(self.spec.leaves, self.encoders, strict=True)
        )

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """`[player, 2 × layers, lstm]`: each layer's hidden state, then each one's cell state."""
        return self.spec.players, 2 * self.lstm_layers, self.lstm


def draw_blueprint(config: Config, spec: EnvSpec) -> Blueprint:
    network = config.agent.network
    encoders = [_plan(leaf, network) for leaf in spec.leaves]
    if config.team.card_beliefs:
        encoders[0] = EncoderPlan("beliefs")
    if network.focus_channel is not None and (
        network.encoder or all(plan.kind != "focus" for plan in encoders)
    ):
        raise ConfigError("agent.network.focus_channel: needs an image and the built-in encoders")
    return Blueprint(
        algorithm=config.algorithm,
        env_id=config.env.id,
        spec=spec,
        encoders=tuple(encoders),
        hidden=network.hidden,
        layer_norm=network.layer_norm,
        lstm=network.lstm if config.recurrent else 0,
        output_scale=fixed_output_scale(config),
        value_rescaling=config.agent.value_rescaling,
        reward_clip=config.agent.reward_clip,
        lstm_layers=network.lstm_layers if config.recurrent else 1,
        own_encoder=network.encoder,
        own_agent=config.agent.custom,
        normalize_rewards=network.normalize_inputs and config.recurrent,
    )


def fixed_output_scale(config: Config) -> float | None:
    """An own agent has one, since nothing says how to rescale its head."""
    return config.agent.network.output_scale or (1.0 if config.agent.custom else None)


def image_shape(leaf: Leaf, height_axis: int) -> tuple[int, int, int]:
    """Height, width and channels."""
    height, width = leaf.shape[height_axis : height_axis + 2]
    return height, width, math.prod(leaf.seen_shape) // (height * width)


def focus_features(leaf: Leaf, plan: EncoderPlan) -> int:
    """The window's, and the whole grid's."""
    height, width, channels = image_shape(leaf, plan.height_axis)
    return ((2 * plan.focus_radius + 1) ** 2 + height * width) * channels


def convolved_side(side: int, convolutions: tuple[Convolution, ...]) -> int:
    for _, kernel, stride in convolutions:
        side = (side - kernel) // stride + 1
    return side


def _plan(leaf: Leaf, network: NetworkConfig) -> EncoderPlan:
    if leaf.sizes:
        return EncoderPlan("one_hot" if sum(leaf.sizes) <= _ONE_HOT_MAX else "embedding")
    axis, normalize = leaf.height_axis, network.normalize_inputs
    if axis is None:
        return EncoderPlan("flat", normalize=normalize)
    scale = 1 / 255 if leaf.dtype == "uint8" and not normalize else 1.0
    if (channel := network.focus_channel) is not None:
        if channel >= (channels := image_shape(leaf, axis)[2]):
            raise ConfigError(
                f"agent.network.focus_channel: {leaf.name} has the channels 0 to {channels - 1}"
            )
        return EncoderPlan(
            "focus", scale, axis, (), False, normalize, channel, network.focus_radius
        )
    side = min(leaf.shape[axis : axis + 2])
    convolutions = network.conv
    if convolutions is None:
        convolutions = _NATURE if side >= _NATURE_MIN_SIDE else _MINATAR
    if convolved_side(side, convolutions) < 1:
        raise ConfigError(f"agent.network.conv: leaves nothing of {leaf.name}, shape {leaf.shape}")
    return (
        EncoderPlan("image", scale, axis, convolutions, network.subtract_background, normalize)
        if convolutions
        else EncoderPlan("flat", scale, normalize=normalize)
    )
