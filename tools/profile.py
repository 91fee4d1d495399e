"""`qtroupe profile`: runs briefly, and says where each role's time goes."""

import math
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from ..configs.import_paths import find_user_modules
from ..configs.loading import Overrides, Source, load_config
from ..configs.schema import Config, StopConfig
from ..coordinator.coordinator import Coordinator
from ..core.errors import ConfigError
from ..launch.preflight.preflight import preflight
from ..launch.training import watch
from ..processes.machine import usable_cpus
from ..processes.stopwatch import PREFIX
from ..roles.place import Plan
from .advice import Profile, RoleProfile, advise

_SETTLE_SECONDS = 2.0  # from the first update, in which kernels are built and queues fill
_LEAST_UPDATES = 3

Reading = dict[str, tuple[str, dict[str, float]]]  # by incarnation: its role and its counters


class _Watcher:
    """Reads the roles' counters twice: once training has settled, and `seconds` later."""

    def __init__(self, seconds: float) -> None:
        self.readings: list[Reading] = []
        self._waits = [_SETTLE_SECONDS, seconds]
        self._since, self._updates = math.inf, 0.0

    def __call__(self, coordinator: Coordinator) -> bool:
        now, updates = time.monotonic(), coordinator.roster.total("learner", "updates")
        if updates:
            self._since = min(self._since, now)
        if self._waits and now - self._since >= self._waits[0]:
            members = coordinator.roster.members
            reading = {key: (m.role, dict(m.counters)) for key, m in members.items()}
            if self.readings and not (
                updates >= self._updates + _LEAST_UPDATES and _all_moved(self.readings[0], reading)
            ):
                return False
            self.readings.append(reading)
            self._since, self._updates, self._waits = now, updates, self._waits[1:]
        return not self._waits


def _all_moved(first: Reading, last: Reading) -> bool:
    """Whether each role has worked. One slow step can outlast the whole measurement."""
    measured = summarize(first, last, 1)
    return measured.steps_per_second > 0 and {"actor", "learner", "replay"} <= measured.roles.keys()


def profile(source: Source, overrides: Overrides, seconds: float) -> dict[str, Any]:
    if not 0 < seconds < math.inf:
        raise ConfigError("--seconds: should be above 0")
    config = load_config(source, overrides)
    find_user_modules()
    plan, watcher = preflight(config), _Watcher(seconds)
    with tempfile.TemporaryDirectory(prefix="qtroupe-profile-") as folder:
        watch(_shortened(plan), plan.facts, Path(folder), watcher)
    first, last = watcher.readings
    measured = summarize(first, last, usable_cpus())
    bottleneck, suggestions = advise(plan, measured)
    return {
        "cpus": measured.cpus,
        "env_steps_per_second": measured.steps_per_second,
        "updates_per_second": measured.updates_per_second,
        "roles": {role: one._asdict() for role, one in measured.roles.items()},
        "bottleneck": bottleneck,
        "suggestions": [suggestion._asdict() for suggestion in suggestions],
    }


def _shortened(plan: Plan) -> Config:
    """A config in which training starts after one batch, and nothing stops it or is stored."""
    config, batch = plan.config, plan.config.learner.batch_size * plan.layout.trained_steps
    replay = config.replay.model_copy(update={"warmup": min(config.replay.warmup, batch)})
    checkpoint = config.checkpoint.model_copy(update={"replay": False})
    return config.model_copy(
        update={"replay": replay, "checkpoint": checkpoint, "stop": StopConfig()}
    )


def summarize(first: Reading, last: Reading, cpus: int) -> Profile:
    """The rates between two readings, each by its process's own clock."""
    rates: dict[str, Counter[str]] = {}
    for key, (role, counters) in last.items():
        before = first[key][1] if key in first else {}
        gains = {name: value - before.get(name, 0) for name, value in counters.items()}
        parts = {name: gain for name, gain in gains.items() if name.startswith(PREFIX)}
        if gains.get("clock") and sum(parts.values()):
            own = {name: gain / gains["clock"] for name, gain in gains.items()}
            own |= {name: gain / sum(parts.values()) for name, gain in parts.items()}
            own |= {"processes": 1, "threads": counters.get("threads", 1)}
            rates.setdefault(role, Counter()).update(own)
    roles = {
        role: RoleProfile(
            processes=int(rate["processes"]),
            threads=int(rate["threads"] / rate["processes"]),
            cpus=rate["cpu_seconds"],
            time={
                name.removeprefix(PREFIX): share / rate["processes"]
                for name, share in rate.most_common()
                if name.startswith(PREFIX)
            },
        )
        for role, rate in sorted(rates.items())
    }
    idle: Counter[str] = Counter()
    steps, updates = rates.get("actor", idle)["env_steps"], rates.get("learner", idle)["updates"]
    return Profile(cpus, steps, updates, roles)
