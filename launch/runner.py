"""Brings one role up and saves it, in the same way in a process of its own and inline."""

import functools
import importlib
import time
from collections.abc import Callable

from ..core import seeds
from ..core.errors import RunError
from ..protocol.messages import Role
from ..roles.place import Building, Place, Work

WAIT_SECONDS = 0.02  # the longest that a role goes without looking at its orders
_PACKAGES = {"replay": "replay", "learner": "learner", "evaluator": "evaluation"}


class RoleRunner:
    """Runs a role's builder: the slow first stage at once, and the rest in `connect`."""

    def __init__(self, place: Place) -> None:
        self.place, self.member = place, place.member
        self.work: Work | None = None
        role = self.member.role
        self._building = _builder(role)(place)
        seeds.seed_global_generators(seeds.role_seed(place.config.seed, role, place.welcome.lease))
        next(self._building)

    def connect(self) -> Work | None:
        """The role's work, or None while it still waits for its peers."""
        if self.work is None:
            try:
                next(self._building)
            except StopIteration as built:
                self.work = built.value
                self.member.counters = _with_times(built.value.counters)
                self.member.ready = True
        return self.work

    def save(self) -> RunError | None:
        """Stores whatever a successor needs, or returns what went wrong."""
        try:
            if self.work:
                self.work.save()
        except OSError as error:
            problem = "could not save its last state, so a resume starts from before"
            return RunError(f"{problem}: {error}")
        return None


def _builder(role: Role) -> Callable[[Place], Building[Work]]:
    """Imports only this role's package, so that a role without torch stays without."""
    module = importlib.import_module(f"qtroupe.{_PACKAGES.get(role, 'actors')}.role")
    build = getattr(module, f"build_{role}")
    if role != "learner":
        return build
    # It is made of an actor's parts and replay's, which the learner may not import.
    from .demonstration_table import DemonstrationTable

    return functools.partial(build, tabulate=lambda *given: DemonstrationTable(*given).sample)


def _with_times(counters: Callable[[], dict[str, float]]) -> Callable[[], dict[str, float]]:
    ready_at = time.monotonic()

    def read() -> dict[str, float]:
        own = counters()
        cpu_seconds = time.process_time() + own.get("cpu_seconds", 0)
        return own | {"cpu_seconds": cpu_seconds, "clock": time.monotonic() - ready_at}

    return read
