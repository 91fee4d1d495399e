"""Whether a role that registers was given the run's config."""

from ..configs.loading import dotted_values, parse_config
from ..configs.schema import Config
from ..core.errors import ConfigError
from ..protocol.codec import ProtocolError

# Keys that only one role reads, so they need not agree between roles.
_LOCAL_KEYS = ("stop.", "cluster.", "learner.device", "learner.threads")


class Agreement:
    def __init__(self, config: Config) -> None:
        self._ours = dotted_values(config)
        self._accepted: str | None = None  # most roles send the same text, and parsing is slow

    def check(self, config: str) -> None:
        if config == self._accepted:
            return
        try:
            theirs = dotted_values(parse_config(config))
        except ConfigError as error:
            raise ProtocolError(str(error)) from None
        differences = [
            f"{key} is {theirs[key]!r} here and {value!r} in the run"
            for key, value in self._ours.items()
            if theirs[key] != value and repr(theirs[key]) != repr(value)  # NaN equals nothing
            if not key.startswith(_LOCAL_KEYS)
        ]
        if differences:
            raise ProtocolError(f"this config disagrees with the run's: {'; '.join(differences)}")
        self._accepted = config
