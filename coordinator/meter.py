"""Rates and means from the roles' running totals."""

from collections.abc import Iterable, Iterator

from ..core.figures import FIGURE_COUNT, FIGURE_SUM, FigureNames
from ..protocol.messages import HISTOGRAM, METRIC_COUNT, METRIC_SUM, Role
from ..storage.archive import strip_prefix
from ..tracking.metrics import ALGORITHM_PREFIX, INFO_PREFIX, Row
from .roster import Roster

_WORK = {
    "actor": "env_steps",
    "replay": "collected_steps",
    "learner": "updates",
    "relay": "versions",
    "inference": "answered_steps",
    "evaluator": "played_steps",
}
_REPLAY_COUNTERS = (
    "duplicate_chunks",
    "dropped_records",
    "late_priorities",
    "refused_requests",
)


class Meter:
    """Makes the progress lines. Each reading covers the time since the one before."""

    def __init__(
        self, roster: Roster, seconds: float, frames_per_step: int = 1, wanted: Iterable[str] = ()
    ) -> None:
        self._figure_names = FigureNames(wanted)
        self.rates: dict[str, float] = {}  # by incarnation: its role's work per second
        self._roster, self._seconds, self._frames_per_step = roster, seconds, frames_per_step
        self._totals: dict[tuple[Role, str], float] = {}
        self._has_read = False
        self._work: dict[str, float] = {}

    def read(self, seconds: float) -> Row:
        roster = self._roster
        interval, self._seconds = max(seconds - self._seconds, 1e-9), seconds
        work = {key: m.counters.get(_WORK[m.role], 0) for key, m in roster.members.items()}
        self.rates = {key: (now - self._work.get(key, now)) / interval for key, now in work.items()}
        self._work = work
        lags = roster.weight_lags()  # of the actors that are ready
        steps, episodes = self._gain("actor", "env_steps"), self._gain("actor", "episodes")
        updates = self._gain("learner", "updates")
        actor_wait = self._gain("actor", "waited_seconds") / max(1, len(lags))
        row: Row = {
            "seconds": round(seconds, 3),
            "env_steps": roster.env_steps,
            "updates": int(roster.total("learner", "updates")),
            "episodes": int(roster.total("actor", "episodes")),
            "stored_steps": int(roster.current("replay", "stored_steps")),
            "stored_bytes": int(roster.current("replay", "stored_bytes")),
            "learner_threads": int(roster.current("learner", "threads")),
            "restarts": sum(roster.starts.values()) - len(+roster.starts),
            "env_steps_per_second": steps / interval,
            "updates_per_second": updates / interval,
            "actors_waiting": min(1, actor_wait / interval),
            "learner_waiting": min(1, self._gain("learner", "waited_seconds") / interval),
        }
        returns, loss = self._gain("actor", "return_sum"), self._gain("learner", "loss_sum")
        grad_norm = self._gain("learner", "grad_norm_sum")
        if self._frames_per_step > 1:
            row["frames"] = row["env_steps"] * self._frames_per_step
        if episodes:
            row["train_return"] = returns / episodes
        if updates:
            row["loss"], row["grad_norm"] = loss / updates, grad_norm / updates
        if row["updates"] and lags:
            row["weight_lag"] = sum(lags.values()) / len(lags)
            row["sample_age"] = roster.current("replay", "sample_age")
        if collected := roster.total("replay", "collected_steps"):
            row["replay_ratio"] = roster.total("replay", "trained_steps") / collected
        for name, mean in self._means("learner", METRIC_SUM, METRIC_COUNT):
            row[ALGORITHM_PREFIX + name] = mean
        for name, mean in self._means("actor", FIGURE_SUM, FIGURE_COUNT):
            if self._figure_names.admits(name):
                row[INFO_PREFIX + name] = mean
        self._has_read = True
        return row | {name: int(roster.total("replay", name)) for name in _REPLAY_COUNTERS}

    def histograms(self) -> Row:
        """The gauges of the first learner's newest histograms."""
        learners = [one for one in self._roster.members_of("learner") if not one.index]
        return strip_prefix(HISTOGRAM, learners[0].counters) if learners else {}

    def _means(self, role: Role, sums: str, counts: str) -> Iterator[tuple[str, float]]:
        """Each name's mean over the updates or episodes that gave it, from counters by prefix."""
        for key in sorted(self._roster.counter_names(role)):
            if key.startswith(counts):
                name = key.removeprefix(counts)
                count, total = self._gain(role, key), self._gain(role, sums + name)
                if count > 0:
                    yield name, total / count

    def _gain(self, role: Role, counter: str) -> float:
        """A counter's growth since the reading before. The first reading only sets the start."""
        now = self._roster.total(role, counter)
        before = self._totals.get((role, counter), 0 if self._has_read else now)
        self._totals[role, counter] = now
        return now - before
