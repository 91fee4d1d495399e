"""Whether a run moves on, and whether the roles that hold its state have saved it at the end."""

import logging
from collections import Counter

from ..configs.schema import Config
from .roster import Member, Roster

CRASH_LIMIT = 5  # of one role, with no work in between, where no supervisor counts them
LONG_CALL_SECONDS = 5.0  # from which a call that the run's end cuts short is reported
# For a role started by hand, which may be dead, or in an update that holds up its heartbeats.
SAVING_SILENCE_SECONDS = 30.0
_log = logging.getLogger(__name__)


class Health:
    """Judges a run's roles by their heartbeats, on the roster's clock.

    With `launched`, a supervisor replaces silent roles and counts their deaths, so that silence
    alone is no fault here.
    """

    def __init__(self, config: Config, roster: Roster, launched: bool) -> None:
        self._config, self._roster, self._launched = config, roster, launched
        self._timeout = config.cluster.timeout
        self._active_at, self._work_done = roster.clock(), 0.0
        self._idle_crashes: Counter[str] = Counter()
        self._savers: list[Member] = []

    def excuse_stall(self) -> None:
        self._active_at = self._roster.clock()

    def stalled(self, scoring_counts: bool) -> bool:
        """Whether no work was done within `cluster.timeout`, and none is under way."""
        total = self._roster.total
        done = total("actor", "env_steps") + total("learner", "updates")
        done += total("actor", "played_steps")  # training waits while an actor evaluates
        done += total("evaluator", "played_steps") if scoring_counts else 0
        if done != self._work_done:
            self._work_done = done
            self._idle_crashes.clear()
            self.excuse_stall()
        elif any(map(self._is_in_hand, self._roster.members.values())):
            self.excuse_stall()
        return self._roster.clock() - self._active_at > self._timeout

    def lost_server(self) -> str | None:
        """The name of a role that training needs, if it has been silent for too long."""
        for role in () if self._launched else ("replay", "learner", "inference"):
            for member in self._roster.members_of(role):
                if member.silence > self._timeout:
                    return member.name
        return None

    def keeps_crashing(self, name: str, scoring_counts: bool) -> bool:
        """Notes a crash. A successor gets time to come, unless none of them gets any work done."""
        self.stalled(scoring_counts)
        self.excuse_stall()
        self._idle_crashes[name] += 1
        return self._idle_crashes[name] >= CRASH_LIMIT and not self._launched

    def expect_saves(self) -> None:
        """Notes who must save as the run stops. A successor that is not ready holds nothing new."""
        roster = self._roster
        shards = roster.members_of("replay") if self._config.checkpoint.replay else []
        learner = [member for member in roster.members_of("learner") if not member.index]
        self._savers = [member for member in learner + shards if member.ready or member.left]

    def still_saving(self) -> list[str]:
        patience = min(SAVING_SILENCE_SECONDS, self._timeout)
        return [
            member.name
            for member in self._savers
            if not member.left and (self._launched or member.silence < patience)
        ]

    def last_word(self) -> str | None:
        """Warns of the calls that the run's end cuts short. Gives an error if state was lost."""
        for member in self._roster.members.values():
            age, place = member.long_call or (0, "")
            if age > LONG_CALL_SECONDS and not member.saved:
                _log.warning(
                    "%s was last seen %.0f s into one call, in %s", member.name, age, place
                )
        if names := [member.name for member in self._savers if not member.saved]:
            return (
                f"the last state of {' and '.join(names)} was not saved. `qtroupe resume` goes on "
                "from what was saved before."
            )
        return None

    def _is_in_hand(self, member: Member) -> bool:
        """Whether a role is in a long call, on which its watchdog or a supervisor will decide."""
        if member.left:
            return False
        # Slow native calls that hold the GIL delay the very heartbeat that would tell of them.
        late = not member.present or member.silence > self._timeout / 2
        return (member.present and member.long_call is not None) or (late and self._launched)
