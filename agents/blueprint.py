"""Chooses a network for an observation space, and says all that is needed to build it again.

Policy files store the result, so they do not depend on the rules by which it was chosen.
"""

from dataclasses import dataclass
from typing import Literal

from ..configs.schema import Config
from ..core.errors import ConfigError
from ..core.spec import EnvSpec, Leaf

Convolution = tuple[int, int, int]  # channels, kernel, stride

_NATURE: tuple[Convolution, ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al. 2015
_MINATAR: tuple[Convolution, ...] = ((16, 3, 1),)  # Young and Tian 2019
_NATURE_MIN_SIDE = 36
_IMAGE_MIN_SIDE = 5
_ONE_HOT_MAX = 4096


@dataclass(frozen=True)
class EncoderPlan:
    kind: Literal["flat", "one_hot", "embedding", "image"]
    scale: float = 1.0
    height_axis: int = 0  # of an image; width follows it, and every other axis is channels
    convolutions: tuple[Convolution, ...] = ()


@dataclass(frozen=True)
class Blueprint:
    algorithm: str
    env_id: str
    spec: EnvSpec
    encoders: tuple[EncoderPlan, ...]  # one for each of the spec's leaves
    hidden: tuple[int, ...]
    layer_norm: bool
    lstm: int  # 0 without memory
    output_scale: float
    value_rescaling: bool

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """`[player, 2, lstm]`: the hidden and the cell state."""
        return self.spec.players, 2, self.lstm


def draw_blueprint(config: Config, spec: EnvSpec) -> Blueprint:
    network = config.agent.network
    return Blueprint(
        algorithm=config.algorithm,
        env_id=config.env.id,
        spec=spec,
        encoders=tuple(_plan(leaf, network.conv) for leaf in spec.leaves),
        hidden=network.hidden,
        layer_norm=network.layer_norm,
        lstm=network.lstm if config.recurrent else 0,
        output_scale=network.output_scale,
        value_rescaling=config.agent.value_rescaling,
    )


def convolved_side(side: int, convolutions: tuple[Convolution, ...]) -> int:
    for _, kernel, stride in convolutions:
        side = (side - kernel) // stride + 1
    return side


def _plan(leaf: Leaf, convolutions: tuple[Convolution, ...] | None) -> EncoderPlan:
    if leaf.sizes:
        return EncoderPlan("one_hot" if sum(leaf.sizes) <= _ONE_HOT_MAX else "embedding")
    axis = _height_axis(leaf)
    if axis is None:
        return EncoderPlan("flat")
    scale = 1 / 255 if leaf.dtype == "uint8" else 1.0
    side = min(leaf.shape[axis : axis + 2])
    if convolutions is None:
        convolutions = _NATURE if side >= _NATURE_MIN_SIDE else _MINATAR
    if convolved_side(side, convolutions) < 1:
        raise ConfigError(f"agent.network.conv: leaves nothing of {leaf.name}, shape {leaf.shape}")
    return (
        EncoderPlan("image", scale, axis, convolutions)
        if convolutions
        else EncoderPlan("flat", scale)
    )


def _height_axis(leaf: Leaf) -> int | None:
    """Where an image's height is, or None if the leaf is no image."""
    shape = leaf.shape
    if len(shape) == 2 and leaf.dtype in ("uint8", "bool"):
        axis = 0
    elif len(shape) in (3, 4):
        # The squarest pair of neighbours, and the larger of two equally square ones.
        pairs = [(shape[axis], shape[axis + 1]) for axis in range(len(shape) - 1)]
        axis = pairs.index(
            max(pairs, key=lambda p: (min(p) >= _IMAGE_MIN_SIDE, min(p) / max(p), min(p)))
        )
    else:
        return None
    return axis if min(shape[axis : axis + 2]) >= _IMAGE_MIN_SIDE else None
