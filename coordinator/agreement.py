"""Whether a role that joins has the run's config."""

import hashlib

from ..configs.changes import other_experiment, override_recorded
from ..configs.cluster import ClusterConfig
from ..configs.loading import config_for_roles, parse_config, with_defaults
from ..configs.schema import Config
from ..core.algorithm_facts import AlgorithmDefaults
from ..core.errors import ConfigError
from ..protocol.codec import ProtocolError


class Agreement:
    """Checks the config of each role that joins against the run's."""

    def __init__(self, config: Config, defaults: AlgorithmDefaults) -> None:
        self._config, self._defaults = config, defaults
        # Most roles send the same text, and parsing is slow.
        self._accepted: tuple[tuple[str, list[str] | None], str | None] | None = None
        # Of all that a role keeps from the moment it joins, which includes the stop rules.
        kept = config.model_dump(exclude={"cluster", "checkpoint"})
        self.fingerprint = hashlib.sha256(repr(kept).encode()).hexdigest()

    def check(self, config: str, own: list[str] | None = None) -> str | None:
        """Raises ProtocolError unless the role may join.

        Of a role that gives the user's `own` settings, only those must agree, since presets and
        defaults change. It gets the run's config in return.
        """
        if not (self._accepted and self._accepted[0] == (config, own)):
            run = self._config.model_copy(update={"cluster": ClusterConfig()})
            try:
                given = parse_config(config) if own is None else override_recorded(run, own)
                found = other_experiment(with_defaults(given, self._defaults), run)
            except ConfigError as error:
                raise ProtocolError(str(error)) from None
            if found:
                raise ProtocolError(f"this config disagrees with the run's: {found}")
            self._accepted = (config, own), None if own is None else config_for_roles(run, False)
        return self._accepted[1]
