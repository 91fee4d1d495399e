"""What presets held in earlier releases, so that the same command goes on with a run of then."""

from typing import Any

from ..core.files import user_path
from .loading import PRESETS, Overrides, Source, dotted_values, load_config
from .schema import Config

# Where a released preset differs from today's. None stands for the key's default.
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
        "evaluation.cpu_share": None,
    },
}


def released_preset(name: str) -> Source:
    return load_config(PRESETS[name], _RELEASED[name]).model_dump(exclude_unset=True)


def has_changed(source: Source) -> bool:
    """Whether it names a preset that was otherwise in a release."""
    return isinstance(source, str) and source in _RELEASED and not user_path(source).is_file()


def source_of_run(source: Source, overrides: Overrides, trained: Config) -> Source:
    """`source`, or the released form of that preset if it is nearer to the `trained` config."""
    if not has_changed(source):
        return source
    wanted = dotted_values(trained)

    def distance(one: Source) -> int:
        values = dotted_values(load_config(one, overrides))
        return sum(values[key] != wanted[key] for key in _RELEASED[str(source)])

    return min(source, released_preset(str(source)), key=distance)
