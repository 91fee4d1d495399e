"""The defaults of Q-learning that follow from a task's spaces."""

from typing import Any

from ...configs.fields import validate_options
from ...configs.schema import Config
from ...core.spec import EnvSpec
from ..defaults import COMPOUND, Defaults, observation_kind
from ..networks.cores import WindowOptions
from .choices import finest_bins
from .team_defaults import team_defaults

BY_OBSERVATION: dict[str, Defaults] = {
    # Short returns, mild priorities and wide gaps keep luck from drowning the differences between
    # actions. A horizon that is too long costs a little, and one that is too short can cost all.
    "vectors": {
        "agent.gamma": 0.996,
        "agent.n_step": 2,
        "agent.action_gap": 0.5,
        "agent.double_q": False,
        "agent.network.scale_factor": 0.3,
        "replay.alpha": 0.3,
        "learner.lr": 2.5e-3,
        "learner.target_every": 20,
    },
    # Grids are cheap to step, and gain more from new steps than from old ones seen again.
    "grids": {
        "agent.action_gap": 0.9,
        "agent.action_gap_limit": 0.3,
        "agent.double_q": False,
        "agent.network.egocentric": True,
        "actors.envs": 64,
        "actors.hold": 10,
        "actors.patience": 80,
        "replay.capacity": 500_000,
        "replay.ratio": 2,
        "learner.lr": 2e-3,
        "learner.target_every": 50,
    },
    "frames": {"agent.gamma": 0.98, "agent.action_gap": 0.8, "agent.double_q": False},
}
# Standardising would let a grid's rare objects drown the others.
FLAGS: Defaults = {"agent.network.normalize_inputs": False}
# Neighbouring bins differ less than any noise that a longer return would add.
FINE_ACTIONS: Defaults = {
    "agent.n_step": 1,
    "agent.action_gap": 0.8,
    "learner.lr": 3.5e-3,
    "learner.target_every": 30,
}
# A body with many joints needs its values sooner, and falls if a random action is held.
MANY_JOINTS: Defaults = {
    "agent.gamma_warmup": 60,
    "agent.n_step": 3,
    "actors.hold": 1,
    "learner.target_every": 10,
}
PICKS: Defaults = {"actors.hold": 1}  # the same index is another item at the next step
# Attention finds a cue many steps back, and the changes show hidden speeds.
MEMORY: Defaults = {
    "agent.sequence_length": 32,
    "agent.burn_in": 48,
    "agent.network.hidden": [],
    "agent.network.core": {"id": "hybrid", "kwargs": {"window": 48, "changes": True}},
    "replay.ratio": 6,
    "learner.batch_size": 16,
    "learner.lr": 2.5e-3,
}


def transition_defaults(spec: EnvSpec, config: Config, plain: bool) -> Defaults:
    """Only the `plain` rule gets other targets, since a variant may build on the paper's."""
    kind = observation_kind(spec)
    found = team_defaults(spec, config) if spec.team and kind == "vectors" else BY_OBSERVATION[kind]
    found = found | (COMPOUND if spec.action_tree else {})
    if kind == "grids" and all(leaf.dtype == "bool" for leaf in spec.game_leaves):
        found |= FLAGS
    if bins := finest_bins(spec.action_space, config.agent):
        found |= (FINE_ACTIONS if kind == "vectors" else {}) | {"agent.bins": bins}
    elif kind == "vectors" and not any(leaf.sizes for leaf in spec.action_space.leaves):
        found |= MANY_JOINTS
    if not plain:
        found.pop("agent.double_q", None)
    if config.agent.munchausen or config.actors.exploration or not plain:
        found.pop("agent.action_gap", None)
        found.pop("agent.action_gap_limit", None)
    if config.agent.network.subtract_background:  # which is for convolutions
        found.pop("agent.network.egocentric", None)
    return found


def sequence_defaults(spec: EnvSpec, config: Config) -> Defaults:
    """`MEMORY` goes with its core, in any window. Its burn-in is too dear for images and teams."""
    if observation_kind(spec) != "vectors":
        return {}
    if spec.team:
        return team_defaults(spec, config, sequences=True)
    agent = config.agent
    if "core" not in agent.network.model_fields_set:
        # With these, the window would be stored with each sequence.
        short = "burn_in" in agent.model_fields_set and agent.burn_in < MEMORY["agent.burn_in"] - 1
        return {} if short or agent.network.lstm_layers > 1 else _memory_within(config)
    core = agent.network.core
    if not (core and core.id == "hybrid" and core.kwargs.get("changes")):
        return {}
    options: Any = validate_options(
        WindowOptions, core.kwargs, "agent.network.core.kwargs.", "core"
    )
    return _memory_within(config) | {"agent.burn_in": options.window}


def _memory_within(config: Config) -> Defaults:
    """`MEMORY`, with shorter sequences if a batch of the user's size would not fit into replay."""
    if "batch_size" not in config.learner.model_fields_set:
        return MEMORY
    room = max(1, config.replay.capacity // config.learner.batch_size)
    return MEMORY | {"agent.sequence_length": min(MEMORY["agent.sequence_length"], room)}
