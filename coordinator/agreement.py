"""Which differences between two configs matter: for a role that joins, and for a resume."""

import hashlib

from ..configs.loading import dotted_values, parse_config, with_defaults
from ..configs.schema import Config
from ..core.algorithm_facts import AlgorithmDefaults
from ..core.errors import ConfigError
from ..protocol.codec import ProtocolError

# Keys that concern one process alone, so they need not agree between roles.
_LOCAL_KEYS = (
    "stop.",
    "cluster.",
    "checkpoint.",
    "actors.workers",
    "inference.device",
    "inference.threads",
    "learner.cuda_graphs",
    "learner.device",
    "learner.precision",
    "learner.threads",
)
# Keys on which nothing that a run has stored depends.
_SAFE_KEYS = (
    *_LOCAL_KEYS,
    "actors.count",
    "actors.inference",
    "env.on_error",
    "evaluation.every",
    "inference.batch_size",
    "inference.count",
    "inference.max_wait",
    "learner.count",
    "learner.lr",  # and the keys of its decay
    "learner.prefetch",
    "learner.publish_every",
)


def _differences(given: Config, run: Config, ignored: tuple[str, ...]) -> str:
    theirs = dotted_values(given)
    return "; ".join(
        f"{key} is {theirs[key]!r} here and {value!r} in the run"
        for key, value in dotted_values(run).items()
        if theirs[key] != value and repr(theirs[key]) != repr(value)  # NaN equals nothing
        if not key.startswith(ignored)
    )


def check_resumable(given: Config, run: Config) -> None:
    if differences := _differences(given, run, _SAFE_KEYS):
        safe = ", ".join(key + "*" * key.endswith(".") for key in _SAFE_KEYS)
        raise ConfigError(
            f"a run cannot go on with other settings: {differences}. These may change: {safe}"
        )


def check_same_experiment(given: Config, run: Config) -> None:
    if differences := _differences(given, run, _LOCAL_KEYS):
        raise ConfigError(f"it has other settings: {differences}")


class Agreement:
    """Checks the config of each role that joins against the run's."""

    def __init__(self, config: Config, defaults: AlgorithmDefaults) -> None:
        self._config, self._defaults = config, defaults
        self._accepted: str | None = None  # most roles send the same text, and parsing is slow
        # Of all that a role keeps from the moment it joins, which includes the stop rules.
        kept = config.model_dump(exclude={"cluster", "checkpoint"})
        self.fingerprint = hashlib.sha256(repr(kept).encode()).hexdigest()

    def check(self, config: str) -> None:
        if config == self._accepted:
            return
        try:
            given = with_defaults(parse_config(config), self._defaults)
            differences = _differences(given, self._config, _LOCAL_KEYS)
        except ConfigError as error:
            raise ProtocolError(str(error)) from None
        if differences:
            raise ProtocolError(f"this config disagrees with the run's: {differences}")
        self._accepted = config
