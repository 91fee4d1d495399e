"""Whether a role that joins has the run's config."""

import hashlib

from ..configs.changes import LOCAL_KEYS, differences
from ..configs.loading import parse_config, with_defaults
from ..configs.schema import Config
from ..core.algorithm_facts import AlgorithmDefaults
from ..core.errors import ConfigError
from ..protocol.codec import ProtocolError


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
            found = differences(given, self._config, LOCAL_KEYS)
        except ConfigError as error:
            raise ProtocolError(str(error)) from None
        if found:
            raise ProtocolError(f"this config disagrees with the run's: {found}")
        self._accepted = config
