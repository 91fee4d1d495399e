"""Defaults that follow from a task's spaces and from the learner's device, for every algorithm.

`scripts/bench defaults` measures them, along with those that each algorithm adds.
"""

import math
from typing import Any, Literal

import torch

from ..configs.schema import Config
from ..core.figures import NASH_CONV, RATING
from ..core.leaves import Leaf
from ..core.spec import EnvSpec
from .spec import GRID_MAX_SIDE, has_nash_conv

Defaults = dict[str, Any]

# Many actions lie close together, so the noise of exploring steps within a return, or of large
# updates, hides the best.
COMPOUND: Defaults = {"agent.n_step": 2, "agent.network.scale_factor": 0.3}
FRAMES: Defaults = {
    "agent.network.conv": "light",
    "agent.network.hidden": [256],
    "agent.network.subtract_background": True,
    "actors.envs": 16,
    "replay.ratio": 4,
    "replay.compression": "lz4",
    "learner.batch_size": 64,
    "learner.lr": 1e-3,
    "learner.target_every": 40,
    "evaluation.episodes": 8,
    "evaluation.envs": 8,
}
# A GPU waits for the actors, so it can afford to learn more from each step.
FRAMES_ON_GPU: Defaults = {
    "agent.network.conv": "wide",
    "agent.network.hidden": [512],
    "replay.ratio": 16,
    "learner.batch_size": 128,
    "learner.lr": 3e-4,
}
# Many local patterns, which a second layer sums up for each place.
BOARDS: Defaults = {
    "agent.network.egocentric": False,
    "agent.network.subtract_background": False,
    "agent.network.conv": [[128, 4, 1], [32, 1, 1]],
    "agent.network.hidden": [128, 128],
}
# Games are short, and their results are noisy.
OPPOSED: Defaults = {"evaluation.episodes": 192, "evaluation.envs": 96}

_POOL_SHARE = 0.2
_USUAL_VALUES = 2**16  # of a frame stack, beyond which batches shrink
_MOST_HALVINGS = 2
_BLOCK_BYTES, _LONGEST_BLOCK = 2**16, 8
_REPLAY_BYTES = 2**32
MAX_RATIO_FACTOR = 8


def observation_kind(spec: EnvSpec) -> Literal["vectors", "grids", "frames"]:
    """What the largest image is, if there is one."""
    images = any(leaf.height_axis is not None for leaf in spec.leaves)
    return "frames" if _frames(spec) else "grids" if images else "vectors"


def task_defaults(spec: EnvSpec, config: Config) -> Defaults:
    """The tables that apply, and the sizes that follow from those of the frames."""
    compound = COMPOUND if spec.action_tree else {}
    if not (frames := _frames(spec)):
        return compound
    found = FRAMES | (FRAMES_ON_GPU if _trains_on_gpu(config) else {}) | compound
    if config.agent.network.egocentric:  # which would give way to it
        del found["agent.network.conv"]
    found["actors.envs"] = max(found["actors.envs"], config.actors.workers)
    size = spec.players * sum(math.prod(leaf.shape) * leaf.numpy_dtype.itemsize for leaf in frames)
    found["replay.block_length"] = min(max(1, _BLOCK_BYTES // size), _LONGEST_BLOCK)
    asked = "capacity" in config.replay.model_fields_set
    if config.replay.capacity * size > _REPLAY_BYTES and not asked:
        found["replay.max_bytes"] = _REPLAY_BYTES
    return found


def side_defaults(spec: EnvSpec, config: Config, found: Defaults, sequences: bool) -> Defaults:
    """What a game with sides changes in the defaults that were `found` for any algorithm."""
    sides = spec.sides
    assert sides
    network, envs = config.agent.network, found.get("actors.envs", config.actors.envs)
    own: Defaults = {"actors.envs": max(envs, spec.seats * max(1, config.actors.workers))}
    boards = ("grids", "frames") if config.env.library == "openspiel" else ("grids",)
    if observation_kind(spec) in boards and not network.egocentric:
        own |= BOARDS
    if sides.count == 1:
        return own
    if not (sides.solvable and not sides.perfect_information):
        own["self_play.pool_share"] = max(0.0, min(_POOL_SHARE, 1 - config.self_play.fixed_share))
    if not config.evaluation.metric:
        stated = "core" in network.model_fields_set
        core = sequences and (network.core if stated else found.get("agent.network.core", "lstm"))
        exact = has_nash_conv(spec, bool(core)) and not config.evaluation.env  # which may be larger
        own |= {"evaluation.metric": NASH_CONV if exact else RATING}
        own |= {"evaluation.lower_is_better": exact}
    return own | OPPOSED


def smaller_batch(spec: EnvSpec, usual: int) -> Defaults:
    """The batch size for large frames, and no default at all for other observations."""
    values = spec.players * sum(math.prod(leaf.seen_shape) for leaf in _frames(spec))
    halvings = min((values // _USUAL_VALUES).bit_length(), _MOST_HALVINGS)
    return {"learner.batch_size": max(usual >> halvings, 1)} if halvings else {}


def shared_batch(config: Config, usual: int) -> Defaults:
    """The batch size, rounded up so that the learners get equal parts with items of each shard."""
    learners = config.learner.count
    return {"learner.batch_size": learners * max(-(-usual // learners), config.replay.shards)}


def idle_learner_defaults(config: Config, ratio: float | None) -> Defaults:
    """Lets a learner that would wait run ahead of the default `ratio`.

    A ratio that is set means what it says, and a budget of steps must not depend on the machine.
    """
    fixed = "ratio" in config.replay.model_fields_set or config.stop.env_steps
    return {"replay.max_ratio": MAX_RATIO_FACTOR * ratio} if ratio and not fixed else {}


def _frames(spec: EnvSpec) -> list[Leaf]:
    images = (leaf for leaf in spec.leaves if leaf.height_axis is not None)
    return [leaf for leaf in images if leaf.shorter_side > GRID_MAX_SIDE]


def _trains_on_gpu(config: Config) -> bool:
    device = config.learner.device
    return torch.cuda.is_available() if device == "auto" else device != "cpu"
