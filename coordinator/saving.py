"""Whether the roles that hold a run's state have saved it at the end."""

from ..configs.schema import Config
from .roster import Member, Roster

# For a role started by hand, which may be dead, or in an update that holds up its heartbeats.
SILENCE_SECONDS = 30.0


class FinalSave:
    """Follows the first learner and the replay shards, from the moment that a run stops.

    With `launched`, a supervisor marks the roles that die, so silence alone ends no wait.
    """

    def __init__(self, config: Config, roster: Roster, launched: bool) -> None:
        self._config, self._roster, self._launched = config, roster, launched
        self._holders: list[Member] = []

    def begin(self) -> None:
        """Notes who must save. A successor that is not ready yet holds nothing new."""
        roster = self._roster
        shards = roster.members_of("replay") if self._config.checkpoint.replay else []
        learner = [member for member in roster.members_of("learner") if not member.index]
        self._holders = [member for member in learner + shards if member.ready or member.left]

    @property
    def awaited(self) -> list[str]:
        """The roles that may still save."""
        patience = min(SILENCE_SECONDS, self._config.cluster.timeout)
        return [
            self._roster.name(member)
            for member in self._holders
            if not member.left and (self._launched or member.silence < patience)
        ]

    @property
    def problem(self) -> str | None:
        """What to tell the user, if any has not saved."""
        names = [self._roster.name(member) for member in self._holders if not member.saved]
        if not names:
            return None
        return (
            f"the last state of {' and '.join(names)} was not saved. `qtroupe resume` goes on "
            "from what was saved before."
        )
