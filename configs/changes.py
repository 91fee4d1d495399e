"""Which differences between two configs matter: for a role that joins, and for a resume."""

from collections.abc import Iterable
from typing import Any

from ..core.errors import ConfigError
from .loading import (
    Overrides,
    Pairs,
    Source,
    apply_settings,
    check_settings,
    dotted_values,
    parse_config,
    read_layers,
    read_overrides,
)
from .schema import Config
from .yaml_text import flow_yaml

# Keys that concern one process alone, so they need not agree between roles.
LOCAL_KEYS = (
    "stop.",
    "cluster.",
    "checkpoint.",
    "actors.workers",
    "evaluation.cpu_share",
    "inference.device",
    "inference.threads",
    "learner.cuda_graphs",
    "learner.device",
    "learner.precision",
    "learner.threads",
)
# Keys on which nothing that a run has stored depends.
SAFE_KEYS = (
    *LOCAL_KEYS,
    "actors.count",
    "actors.inference",
    "env.on_error",
    "evaluation.every",
    "evaluation.schedule",
    "inference.batch_size",
    "inference.count",
    "inference.max_wait",
    "learner.count",
    "learner.lr",  # and the keys of its decay
    "learner.prefetch",
    "learner.publish_every",
    "learner.relays",
)


def differences(given: Config, run: Config, ignored: tuple[str, ...]) -> str:
    """Names each key that differs, with both values. Empty if none does."""
    theirs = dotted_values(given)
    return "; ".join(
        f"{key} is {theirs[key]!r} here and {value!r} in the run"
        for key, value in dotted_values(run).items()
        if theirs[key] != value and repr(theirs[key]) != repr(value)  # NaN equals nothing
        if not key.startswith(ignored)
    )


def check_resumable(given: Config, run: Config) -> None:
    if found := differences(given, run, SAFE_KEYS):
        safe = ", ".join(key + "*" * key.endswith(".") for key in SAFE_KEYS)
        raise ConfigError(
            f"a run cannot go on with other settings: {found}. These may change: {safe}"
        )


def check_same_experiment(given: Config, run: Config) -> None:
    if found := differences(given, run, LOCAL_KEYS):
        raise ConfigError(f"it has other settings: {found}")


_TASK = "env.id"  # a preset for another task is a mistake, and no retuning


def load_recorded(
    source: Source, overrides: Overrides, recorded: Config, afresh: Iterable[str] = ()
) -> Config:
    """Like `load_config`, over a run's record. The keys or sections `afresh` ignore the record."""
    preset, own = read_layers(source, overrides)
    # A user's file is all that there is to say about one process, such as its stop rules.
    afresh = [*afresh, _TASK, *(["cluster"] if preset else LOCAL_KEYS)]
    settings = {key: one for key, one in preset.items() if overlaps(key, afresh)}
    settings |= {
        key: one for key, one in dotted_values(recorded).items() if not overlaps(key, afresh)
    }
    return _laid_over(settings, own)


def own_overrides(source: Source, overrides: Overrides) -> list[str]:
    """What the user's own file and overrides set, as `key=value`. Of a preset, only its task."""
    preset, own = read_layers(source, overrides)
    task = [(_TASK, preset[_TASK])] if _TASK in preset else []
    return [f"{key}={flow_yaml(value)}" for key, value in [*task, *own]]


def override_recorded(recorded: Config, overrides: Overrides) -> Config:
    """A run's record with `overrides` on top."""
    return _laid_over(dotted_values(recorded), list(read_overrides(overrides)))


def with_run_settings(config: Config, run_config: str) -> Config:
    """A role's config with the run's settings, but for the keys that concern one process."""
    run, own = dotted_values(parse_config(run_config)), dotted_values(config, only_given=True)
    settings = {key: one for key, one in run.items() if not key.startswith(LOCAL_KEYS)}
    return check_settings(settings | {key: one for key, one in own.items() if key not in settings})


def _laid_over(below: dict[str, Any], own: Pairs) -> Config:
    settings = apply_settings(below, own)
    # A file that gives some of an algorithm's options leaves the others to their defaults.
    before, after = below.get("algorithm"), settings.get("algorithm")
    if isinstance(before, dict) and isinstance(after, dict) and after.get("id") == before["id"]:
        options = after.get("kwargs", {})
        if isinstance(options, dict):
            settings["algorithm"] = after | {"kwargs": before.get("kwargs", {}) | options}
    return check_settings(settings)


def overlaps(key: str, others: Iterable[str]) -> bool:
    """Whether the key is one of the others, lies within one, or holds one."""
    ours = f"{key}."
    theirs = (f"{one.removesuffix('.')}." for one in others)
    return any(ours.startswith(one) or one.startswith(ours) for one in theirs)
