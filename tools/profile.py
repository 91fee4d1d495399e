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
from ..core.errors import ConfigError, RunError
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
        self.measured: Profile | None = None
        self._first: Reading = {}
        self._seconds, self._due_at, self._enough = seconds, 0.0, 0.0

    def __call__(self, coordinator: Coordinator) -> bool:
        now, updates = time.monotonic(), coordinator.roster.total("learner", "updates")
        if updates and not self._due_at:
            self._due_at = now + _SETTLE_SECONDS
        if updates and now >= self._due_at and updates >= self._enough and not self.measured:
            members = coordinator.roster.members.items()
            reading = {key: (member.role, dict(member.counters)) for key, member in members}
            if self._first:
                self.measured = summarize(self._first, reading, usable_cpus())
            else:
                self._first, self._enough = reading, updates + _LEAST_UPDATES
                self._due_at = now + self._seconds
        return self.measured is not None


def profile(source: Source, overrides: Overrides, seconds: float) -> dict[str, Any]:
    if not 0 < seconds < math.inf:
        raise ConfigError("--seconds: should be above 0")
    config = load_config(source, overrides)
    find_user_modules()
    plan, watcher = preflight(config), _Watcher(seconds)
    with tempfile.TemporaryDirectory(prefix="qtroupe-profile-") as folder:
        watch(_shortened(plan), plan.facts, Path(folder), watcher)
    if not (measured := watcher.measured):
        raise RunError("the run ended before it was measured")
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


def summarize(first: Reading, last: Reading, cpus: int) -> Profile | None:
    """The rates between two readings, each by its process's own clock.

    None until each role has worked, since one slow step can outlast the whole measurement.
    """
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
    if not ({"actor", "learner", "replay"} <= rates.keys() and rates["actor"]["env_steps"]):
        return None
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
    return Profile(cpus, rates["actor"]["env_steps"], rates["learner"]["updates"], roles)
