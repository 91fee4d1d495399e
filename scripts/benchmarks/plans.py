"""A run's plan, for benchmarks that build its roles' parts themselves."""

from qtroupe.configs.schema import Config
from qtroupe.core.spec import EnvSpec, MemoryHints
from qtroupe.envs.opening import probe_env
from qtroupe.launch.plan import Plan, make_plan
from qtroupe.launch.trial_process import open_trial
from qtroupe.protocol.messages import RunFacts


def plan_for(config: Config, spec: EnvSpec | None = None) -> Plan:
    """A preflight without its random play. It imports no torch into this process."""
    with open_trial(config, here=False) as try_algorithm:
        spec = spec or probe_env(config.env, 0, config.team)
        return make_plan(config, RunFacts(spec, MemoryHints(), try_algorithm(spec)))
