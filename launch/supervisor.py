"""Starts a run's roles as processes on this machine, restarts them, and leaves none behind."""

import contextlib
import logging
import os
import signal
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from ..configs.loading import config_for_roles
from ..coordinator.roster import Member, role_name
from ..core.errors import RunError, describe_error
from ..processes.child import BackOff, Child, Job
from ..processes.logs import append_to_log
from ..processes.private_files import scratch_file
from ..processes.user_code import working_directory
from ..processes.watchdog import IMPORT_SECONDS
from ..protocol.messages import Role
from .forks import open_forks
from .plan import acting_networks
from .session import STEP_SECONDS, Session

HEALTHY_SECONDS = 20.0  # of being ready, after which a role's earlier deaths are forgiven
_FIRST_BACK_OFF = 0.25
_EXIT_SECONDS = 2.0
_FORK_SECONDS = 10.0  # after which fork servers that do not answer are replaced
_SERVERS: tuple[Role, ...] = ("replay", "learner", "relay", "inference")
_STARTS_PER_STEP = 16  # so that the coordinator goes on answering
_SECONDS_PER_SLOT = 0.001  # between checks, in a large run
_LINES_PER_SECOND = 40  # that all roles together may print to the terminal
_INTERRUPTED = 130
_LOG_TAIL_BYTES = 2000
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Slot:
    """One slot of a role, with its current process, if any, and its restart state."""

    role: Role
    index: int
    name: str
    log: Path
    child: Child | None = None
    start_at: float = field(default_factory=time.monotonic)
    ready_at: float | None = None
    back_off: BackOff = field(default_factory=lambda: BackOff(_FIRST_BACK_OFF, HEALTHY_SECONDS))


class Supervisor(Session):
    """Keeps a process alive for each role that the run needs, with sockets in a private folder."""

    name, starts_roles = "supervisor", True

    def _prepare(self) -> str:
        self._forks = self._cleanup.enter_context(open_forks())
        # Not under TMPDIR, which on clusters can be longer than a socket's path may be.
        private = tempfile.TemporaryDirectory(prefix="qtroupe-", dir="/tmp")
        self._socket = Path(self._cleanup.enter_context(private), "run")
        self._directory, self._check_at = Path(working_directory() or "/"), 0.0
        self._slots: list[_Slot] = []
        return f"ipc://{self._socket}"

    def _run_roles(self) -> None:
        """An error in the supervisor itself fails the run, which is still saved."""
        coordinator = self._coordinator
        # Roles read this copy, since the run's own may be edited meanwhile.
        self._config_file = self._cleanup.enter_context(scratch_file())
        self._config_file.write(config_for_roles(coordinator.config).encode())
        self._slots = [
            _Slot(role, index, role_name(role, index, count), self._folder.log_of(role, index))
            for role, count in coordinator.roster.slots.items()
            for index in range(count)
        ]
        try:
            while self._goes_on():
                if time.monotonic() >= self._check_at:
                    self._check_slots()
                coordinator.step(STEP_SECONDS)
        except KeyboardInterrupt:  # the user has given up waiting
            raise
        except BaseException as error:  # SystemExit too, as from a signal handler of the caller's
            reason = error if isinstance(error, OSError) else describe_error(error)
            coordinator.fail(f"the supervisor failed: {reason}")
            self._see_state_saved()
        finally:
            self._end_all()

    def _process_groups(self) -> list[int]:
        return [slot.child.pid for slot in self._slots if slot.child]

    def _end_all(self) -> None:
        """Kills all roles, after a short wait for those that are already exiting."""
        deadline = time.monotonic() + _EXIT_SECONDS
        try:
            for _, child, member in self._running():
                # Only a role that has left is tidying up. Any other is stuck, or still starting.
                if member and member.left:
                    child.wait(deadline - time.monotonic())
        finally:
            self._end(self._slots)

    def _running(self) -> list[tuple[_Slot, Child, Member | None]]:
        """The slots that have a process, and what the coordinator knows of each."""
        members = {member.pid: member for member in self._coordinator.roster.members.values()}
        return [(one, one.child, members.get(one.child.pid)) for one in self._slots if one.child]

    def _check_slots(self) -> None:
        """Handles the death of any role, and starts those that are due."""
        coordinator = self._coordinator
        self._mend_private_folder()
        for slot, child, member in self._running():
            if member and member.ready:
                slot.ready_at = slot.ready_at or time.monotonic()
            if slot.child and (fault := self._fault(slot, child)):
                self._handle_death(slot, child, fault)
        now, due = time.monotonic(), []
        for slot in self._slots:
            if not slot.child and now >= slot.start_at and coordinator.needs(slot.role, slot.index):
                due.append(slot)
            # On a busy machine, a start can outlast `cluster.timeout`.
            if not slot.ready_at and now < slot.start_at + IMPORT_SECONDS:
                coordinator.excuse_stall()
        if due and self._forks.is_ready():
            with contextlib.suppress(ChildProcessError):  # the next check starts new fork servers
                for slot in due[:_STARTS_PER_STEP]:
                    self._start(slot)
        elif len(self._slots) > _STARTS_PER_STEP:
            self._check_at = now + _SECONDS_PER_SLOT * len(self._slots)

    def _start(self, slot: _Slot) -> None:
        role, remote = slot.role, not acting_networks(self._coordinator.config)
        job = Job(
            slot.name,
            "qtroupe.launch.role_process:run_supervised",
            files=[self._config_file.fileno()],
            arguments=[role, slot.index, str(self._folder.path)],
            # If the working directory has been deleted, only code that needs it has to fail.
            directory=str(self._directory if self._directory.is_dir() else self._socket.parent),
            lines_per_second=_LINES_PER_SECOND / len(self._slots),
            log=str(slot.log),
        )
        needs_torch = role not in ("replay", "relay") and not (role == "actor" and remote)
        slot.child = self._forks.start(job, needs_torch, _FORK_SECONDS)
        slot.start_at = time.monotonic()
        self._coordinator.results.note_process(role, slot.index, slot.child.pid)

    def _fault(self, slot: _Slot, child: Child) -> str | None:
        if child.stopped and self._coordinator.phase in ("stopping", "ended"):
            child.signal(signal.SIGCONT, whole_group=True)  # so that it can save
            child.wait(0.05)
        timeout = self._coordinator.config.cluster.timeout
        return child.fault(timeout if slot.ready_at else max(timeout, IMPORT_SECONDS))

    def _handle_death(self, slot: _Slot, child: Child, fault: str) -> None:
        """Schedules the restart of a role that has died, or fails the run if it keeps dying."""
        now, (how, _, stack) = time.monotonic(), fault.partition(", at:")
        # The time for which it was stuck is no sign of health.
        lived = now - slot.ready_at - child.still_seconds if slot.ready_at else 0
        # A kill counts half, since it mostly comes from outside.
        killed = child.returncode in (-signal.SIGKILL, -signal.SIGTERM, _INTERRUPTED)
        weight = 0.5 if killed or child.stopped else 1
        self._end([slot])
        if stack:
            _log.warning("%s %s", slot.name, fault)
            with contextlib.suppress(OSError):
                append_to_log(slot.log, f"{slot.name} {fault}\n".encode())
        if not self._coordinator.needs(slot.role, slot.index):
            return
        if (delay := slot.back_off.after_death(lived, weight)) is None:
            self._coordinator.fail(
                f"{slot.name} {how}, and keeps dying. The end of {slot.log}:\n{_tail(slot.log)}"
            )
            return
        _log.warning("%s %s; restarting it", slot.name, "has ended" if stack else how)
        # A group of learners cannot take a new member, so all start again.
        group = [one for one in self._slots if one is slot or one.role == slot.role == "learner"]
        self._end(group)
        for one in group:
            one.start_at = now + delay

    def _end(self, slots: list[_Slot]) -> None:
        """Kills their processes, and frees their places in the roster."""
        ending = set(slots)
        for slot, child, member in self._running():
            if slot in ending:
                child.end()
                slot.child = slot.ready_at = None
                if member:
                    member.left = True

    def _see_state_saved(self) -> None:
        """Waits for the learner and replay, relying on as little as it can of what has failed."""
        coordinator, holders = self._coordinator, []
        for slot, child, member in self._running():
            takes_snapshots = slot.role == "replay" and coordinator.config.checkpoint.replay
            if member and (takes_snapshots or (slot.role, slot.index) == ("learner", 0)):
                child.signal(signal.SIGTERM)  # which makes it save, if no message can
                holders.append((slot, child, member))
        while not all(member.left or self._fault(slot, child) for slot, child, member in holders):
            try:
                coordinator.step(STEP_SECONDS)
            except Exception:
                time.sleep(STEP_SECONDS)
        for _, child, member in holders:
            member.saved |= child.poll() == _INTERRUPTED
        saved = [slot.name for slot, _, member in holders if member.saved]
        if saved and coordinator.has_run:
            coordinator.error = f"{coordinator.error}\nThe state of {' and '.join(saved)} is saved."

    def _mend_private_folder(self) -> None:
        """Makes it again if somebody has deleted it, as the cleaners of /tmp do in a long run.

        The roles that listen there save and are restarted, which gives them new sockets.
        """
        if self._socket.exists():
            return
        _log.warning("files in %s were deleted; making them again", private := self._socket.parent)
        private.mkdir(0o700, exist_ok=True)
        if private.lstat().st_uid != os.getuid():
            raise RunError(f"{private} was deleted, and another user has taken its name")
        private.chmod(0o700)
        self._server.listen_again()
        for slot, child, _ in self._running():
            if slot.role in _SERVERS and self._coordinator.phase in ("starting", "running"):
                child.signal(signal.SIGTERM)


def _tail(log: Path) -> str:
    """The end of a log file, for an error message. A role can do without any."""
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        return file.read(_LOG_TAIL_BYTES).decode(errors="replace").strip()
    return ""
