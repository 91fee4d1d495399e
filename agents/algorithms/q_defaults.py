"""The defaults of Q-learning on transitions, by the kind of observation."""

from ...configs.schema import Config
from ...core.spec import EnvSpec
from ..defaults import COMPOUND, Defaults, observation_kind

BY_OBSERVATION: dict[str, Defaults] = {
    # Short returns and small steps keep luck from drowning the differences between actions.
    "vectors": {"agent.n_step": 3, "agent.network.scale_factor": 0.3, "learner.lr": 1e-3},
    # Grids are cheap to step, and gain more from new steps than from old ones seen again.
    "grids": {
        "agent.action_gap": 0.8,
        "agent.network.egocentric": True,
        "actors.envs": 64,
        "actors.hold": 10,
        "replay.ratio": 3,
        "learner.lr": 1.5e-3,
        "learner.target_every": 50,
    },
    "frames": {"agent.action_gap": 0.8},
}


def q_defaults(spec: EnvSpec, config: Config, plain: bool) -> Defaults:
    """Gaps are widened only for the `plain` rule, since a variant may widen or read them itself."""
    found = BY_OBSERVATION[observation_kind(spec)] | (COMPOUND if spec.action_tree else {})
    if config.agent.munchausen or config.actors.exploration or not plain:
        found.pop("agent.action_gap", None)
    if config.agent.network.subtract_background:  # which is for convolutions
        found.pop("agent.network.egocentric", None)
    return found
