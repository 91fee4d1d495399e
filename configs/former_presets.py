"""Where presets differed in the release, so that its commands, runs and sweeps keep working."""

from typing import Any

from ..core.files import user_path

# Overrides that give the released form. None stands for the key's default.
_RELEASED: dict[str, dict[str, Any]] = {
    "atari-apex": {"replay.compression": None},
    "atari-r2d2": {"learner.adam_eps": 1e-3, "learner.max_grad_norm": 80},
    "cartpole": {"agent.action_gap": None, "learner.lr": 1e-3, "learner.target_every": None},
    "hanabi": {"learner.adam_eps": 1.5e-5, "learner.max_grad_norm": 5},
    "minatar": {
        "agent.network.egocentric": None,
        "agent.network.focus_channel": 0,
        "evaluation.episodes": 64,
        "evaluation.envs": 64,
    },
    "pong": {
        "agent.action_gap": None,
        "agent.network.conv": [[16, 4, 4], [32, 3, 2], [32, 4, 2]],
        "replay.ratio": 2.5,
        "replay.compression": None,
        "learner.lr": 7e-4,
        "learner.target_every": 50,
        "evaluation.confirmation_episodes": 20,
        "evaluation.every": 50_000,
        "evaluation.cpu_share": 0.05,
    },
    "repeat-previous": {
        "agent.gamma": 0.2,
        "agent.loss": None,
        "agent.sequence_length": 8,
        "agent.stride": 8,
        "agent.network.lstm": None,
        "actors.epsilon": None,
        "actors.epsilon_spread": None,
        "replay.ratio": 16,
        "learner.batch_size": 96,
        "learner.lr": 1e-2,
        "evaluation.envs": None,
    },
}


def former_settings(source: object) -> dict[str, Any]:
    """Empty unless `source` names a preset that has been retuned."""
    is_preset = isinstance(source, str) and not user_path(source).is_file()
    return _RELEASED.get(str(source), {}) if is_preset else {}
