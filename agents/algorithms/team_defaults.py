"""The defaults of Q-learning for teams that observe vectors. `scripts/bench team` measures them."""

import math

from ...configs.schema import Config
from ...core.spec import EnvSpec
from ..defaults import Defaults

# Partners explore too, so returns are short. A player who held a random action would teach the
# others to expect that.
TEAMS: Defaults = {
    "agent.n_step": 2,
    "agent.time_baseline": 0.0,
    "agent.network.scale_factor": 0.3,
    "actors.epsilon": 0.5,
    "actors.epsilon_spread": 3,
    "actors.epsilon_decay_updates": 0,
    "actors.hold": 1,
    "replay.ratio": 16,
    "learner.lr": 1e-3,
    "learner.target_every": 50,
    "learner.soft_target": False,
}
# OpenSpiel's turns are cheap to play, and a convention is found only by trying many.
TURNS: Defaults = {
    "agent.gamma": 0.97,
    "agent.network.normalize_inputs": False,
    "agent.network.output_scale": 1,
    "actors.redraw_epsilon": True,
}
# One-step targets leave out a partner's exploring move, so all can explore a lot.
SMALL_GAMES: Defaults = {
    "agent.n_step": 1,
    "agent.loss": "squared",
    "actors.envs": 64,
    "actors.epsilon_spread": 1,
    "replay.ratio": 4,
    "learner.batch_size": 128,
    "learner.target_every": 10,
}
LARGE_GAME_VALUES = 64  # that a player observes, from which a game takes millions of turns to learn
LARGE_GAMES: Defaults = {
    "agent.network.hidden": [256, 128],
    "actors.envs": 256,
    "actors.epsilon": 0.3,
    "actors.epsilon_spread": 7,
    "replay.capacity": 500_000,
    "replay.warmup": 10_000,
    "replay.ratio": 2,
    "learner.lr": 1.5e-3,
    "learner.lr_final": 2e-5,
    "learner.target_every": 100,
    "evaluation.episodes": 1000,
    "evaluation.envs": 250,
    "evaluation.every": 500_000,
}
LARGE_GAMES_WITH_MEMORY: Defaults = {
    "agent.gamma": 0.98,
    "agent.sequence_length": 8,
    "agent.burn_in": 0,
    "agent.network.hidden": [256],
    "agent.network.core": "gru",
    "agent.network.lstm": 96,
    "learner.batch_size": 48,
}


def team_defaults(spec: EnvSpec, config: Config, sequences: bool = False) -> Defaults:
    """The tables that apply. With `sequences`, only large games have any."""
    assert spec.team
    if not (spec.team.takes_turns and config.env.library == "openspiel"):
        return {} if sequences else TEAMS
    found = TEAMS | TURNS
    if "scale_factor" in config.agent.network.model_fields_set:  # which is for the automatic scale
        del found["agent.network.output_scale"]
    if sum(math.prod(leaf.shape) for leaf in spec.game_leaves) < LARGE_GAME_VALUES:
        return {} if sequences else found | SMALL_GAMES
    found |= LARGE_GAMES
    found["replay.warmup"] = min(found["replay.warmup"], max(1, config.replay.capacity // 4))
    if sequences:
        found |= LARGE_GAMES_WITH_MEMORY
        own_length = "sequence_length" in config.agent.model_fields_set
        usual = max(found["agent.sequence_length"], config.agent.stride or 0)
        length = config.agent.sequence_length if own_length else usual
        found |= {"agent.sequence_length": length, "agent.stride": length}
    return found
