"""A run's plan, for benchmarks that build its roles' parts themselves."""

from qtroupe.configs.schema import Config
from qtroupe.core.spec import EnvSpec
from qtroupe.envs.opening import probe_env
from qtroupe.launch.preflight.preflight import preflight_from_spec
from qtroupe.roles.place import Plan


def plan_for(config: Config, spec: EnvSpec | None = None) -> Plan:
    """A preflight without its random play. It imports no torch into this process."""
    return preflight_from_spec(config, spec or probe_env(config.env, 0, config.team))
