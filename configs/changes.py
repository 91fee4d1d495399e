"""Which differences between two configs matter: for a role that joins, and for a resume."""

from ..core.errors import ConfigError
from .loading import dotted_values
from .schema import Config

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
