"""Starts a run's roles as processes on this machine, restarts them, and leaves none behind."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from ..configs.loading import dump_config
from ..configs.schema import Config
from ..coordinator.coordinator import Coordinator
from ..coordinator.roster import Member, role_name
from ..core.errors import RunError, describe_error
from ..processes import own_process as children
from ..processes.forks import Forks
from ..processes.handles import Process
from ..processes.lifeline import Lifeline
from ..processes.pulse import Pulse
from ..processes.restarts import BackOff, describe_exit
from ..processes.spares import working_directory
from ..processes.stacks import ask_for_stack, last_stack
from ..processes.watchdog import IMPORT_SECONDS
from ..protocol.messages import Role
from ..tracking.run_folder import RunFolder

STOPPED_SECONDS = 5.0  # after which a process that a signal has stopped is replaced
HEALTHY_SECONDS = 20.0  # of being ready, after which its earlier deaths are forgiven
_FIRST_BACK_OFF = 0.25
_EXIT_SECONDS = 2.0
_FORK_SECONDS = 10.0  # after which fork servers that do not answer are replaced
_SERVERS: tuple[Role, ...] = ("replay", "learner", "relay", "inference")
_STARTS_PER_STEP = 16  # so that the coordinator goes on answering
_SECONDS_PER_CHILD = 0.001  # between checks, in a large run
_INTERRUPTED = 130
_COMMAND = "qtroupe.cli.main:main"
_LOG_TAIL_BYTES = 2000
_log = logging.getLogger(__name__)


@dataclass
class _Child:
    """One slot of a role, with its current process, if any, and its restart state."""

    role: Role
    index: int
    name: str
    log: Path
    process: Process | None = None
    lifeline: Lifeline | None = None
    pulse: Pulse | None = None
    tag: children.Tag = field(default_factory=children.Tag)
    log_start: int = 0  # where its process's part of the log begins
    start_at: float = field(default_factory=time.monotonic)
    ready_at: float | None = None
    stopped_at: float | None = None
    back_off: BackOff = field(default_factory=lambda: BackOff(_FIRST_BACK_OFF, HEALTHY_SECONDS))

    @property
    def is_starting(self) -> bool:
        """Whether it is on its way, which on a busy machine can outlast `cluster.timeout`."""
        return not self.ready_at and time.monotonic() < self.start_at + IMPORT_SECONDS


class Supervisor:
    """Steps the coordinator, and keeps a process alive for each role that the run needs.

    The folder `private` holds the run's sockets, and the config that roles read, since the run's
    own may be edited meanwhile. `listen_again` makes the coordinator's socket there anew.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        folder: RunFolder,
        private: Path,
        forks: Forks,
        listen_again: Callable[[], None] = lambda: None,
    ) -> None:
        self._coordinator, self._folder, self._forks = coordinator, folder, forks
        self._private, self._listen_again = private, listen_again
        self._config_file, self._directory = private / "roles.yaml", working_directory()
        try:
            self._write_config()
        except OSError as error:
            raise RunError(f"cannot write to {private}: {error}") from None
        self._private_files = list(private.iterdir())
        self._check_at, forks.hosts_roles = 0.0, True
        self._children = [
            _Child(role, index, role_name(role, index, slots), folder.log_of(role, index))
            for role, slots in coordinator.roster.slots.items()
            for index in range(slots)
        ]

    def run(self, after_step: Callable[[], bool]) -> None:
        """An error in the supervisor itself fails the run, which is still saved."""
        try:
            while after_step():
                self.step()
        except KeyboardInterrupt:  # the user has given up waiting
            raise
        except BaseException as error:  # SystemExit too, as from a signal handler of the caller's
            reason = error if isinstance(error, OSError) else describe_error(error)
            self._coordinator.fail(f"the supervisor failed: {reason}")
            self._see_state_saved()

    def process_groups(self) -> list[int]:
        return [child.process.pid for child in self._children if child.process]

    def step(self) -> None:
        """Checks on each child, starts those that are due, and gives the coordinator a turn."""
        if time.monotonic() >= self._check_at:
            self._check_children()
        self._coordinator.step(0.05)

    def _see_state_saved(self) -> None:
        """Waits for the learner and replay, relying on as little as it can of what has failed."""
        coordinator, members = self._coordinator, self._members()
        config, signalled = coordinator.config, False
        holders = [
            (child, process, members[process.pid])
            for child in self._children
            if _holds_state(child, config) and (process := child.process) and process.pid in members
        ]
        while busy := [
            process
            for child, process, member in holders
            if not member.left and process.poll() is None
            if child.pulse and child.pulse.silence() < config.cluster.timeout
        ]:
            _signal(busy, signal.SIGCONT)
            try:
                coordinator.step(0.05)
            except Exception:  # they cannot be told by message, but a signal makes them save too
                _signal([] if signalled else busy, signal.SIGTERM)
                signalled = True
                time.sleep(0.05)
        for _, process, member in holders:
            member.saved |= process.poll() == _INTERRUPTED
        saved = [child.name for child, _, member in holders if member.saved]
        if saved and coordinator.has_run:
            coordinator.error = f"{coordinator.error}\nThe state of {' and '.join(saved)} is saved."

    def _write_config(self) -> None:
        text = dump_config(self._coordinator.config, only_given=True)
        self._config_file.write_text(text, encoding="utf-8")

    def _mend_private_folder(self) -> None:
        """Makes it again if somebody has deleted it, as the cleaners of /tmp do in a long run.

        The roles that listen there save and are restarted, which gives them new sockets.
        """
        if all(map(Path.exists, self._private_files)):
            return
        _log.warning("files in %s were deleted; making them again", self._private)
        self._private.mkdir(0o700, exist_ok=True)
        if self._private.lstat().st_uid != os.getuid():
            raise RunError(f"{self._private} was deleted, and another user has taken its name")
        self._private.chmod(0o700)
        self._write_config()
        self._listen_again()
        if self._coordinator.phase in ("starting", "running"):
            servers = [child.process for child in self._children if child.role in _SERVERS]
            _signal([process for process in servers if process], signal.SIGTERM)

    def _check_children(self) -> None:
        self._mend_private_folder()
        members, due = self._members(), []
        for child in self._children:
            if child.process:
                self._watch(child, child.process, members.get(child.process.pid))
            elif time.monotonic() >= child.start_at and self._coordinator.needs(
                child.role, child.index
            ):
                due.append(child)
            if child.is_starting:
                self._coordinator.excuse_stall()
        if due and self._forks.is_ready():
            for child in due[:_STARTS_PER_STEP]:
                if time.monotonic() >= child.start_at:  # another learner's death may delay it
                    self._start(child)
        elif len(self._children) > _STARTS_PER_STEP:
            self._check_at = time.monotonic() + _SECONDS_PER_CHILD * len(self._children)

    def close(self) -> None:
        """Kills all children, after a short wait for those that are already exiting."""
        members, deadline = self._members(), time.monotonic() + _EXIT_SECONDS
        try:
            self._forks.wake()  # which report each exit
            for process in [child.process for child in self._children if child.process]:
                # Only a role that has left is tidying up. Any other is stuck, or still starting.
                if process.pid in members and members[process.pid].left:
                    process.wait(deadline - time.monotonic())
        finally:
            for child in self._children:
                self._end(child)

    def _members(self) -> dict[int, Member]:
        """The roster's members, by process id."""
        return {member.pid: member for member in self._coordinator.roster.members.values()}

    def _watch(self, child: _Child, process: Process, member: Member | None) -> None:
        """Checks whether a child has exited or is frozen, and handles either as a death."""
        now, status = time.monotonic(), process.poll()
        if member and member.ready:
            child.ready_at = child.ready_at or now
        # The time for which it was stuck is no sign of health.
        stuck = max(member.silence, (member.long_call or [0])[0]) if member else 0
        if status is not None:
            from_outside = status in (-signal.SIGKILL, -signal.SIGTERM, _INTERRUPTED)
            with _open_log(child.log) as log:
                stack = last_stack(log.fileno(), child.log_start) if status < 0 else ""
            self._handle_death(child, describe_exit(status), from_outside, stuck, stack)
            return
        child.stopped_at = (child.stopped_at or now) if process.stopped else None
        timeout = self._coordinator.config.cluster.timeout
        limit = timeout if child.ready_at else max(timeout, IMPORT_SECONDS)
        silence = min(member.silence, child.pulse.silence()) if member and child.pulse else 0
        if child.stopped_at and self._coordinator.phase in ("stopping", "ended"):
            _signal([process], signal.SIGCONT)  # so that it can save
        elif child.stopped_at and now - child.stopped_at > STOPPED_SECONDS:
            self._handle_death(child, "was frozen", True, stuck)
        elif member and not (member.left or child.stopped_at) and silence > limit:
            # Native code that holds the GIL stops the heartbeats, and the role's own watchdog.
            with _open_log(child.log) as log:
                stack = ask_for_stack(process.pid, log.fileno())
            how = f"was stuck in one call for over {limit:g} s (cluster.timeout)"
            self._handle_death(child, how, False, stuck, stack)

    def _handle_death(
        self, child: _Child, how: str, from_outside: bool, stuck: float, stack: str = ""
    ) -> None:
        """Schedules a dead child's restart, or fails the run if it keeps dying."""
        now = time.monotonic()
        lived = now - child.ready_at - stuck if child.ready_at else 0
        if stack:
            _log.warning("%s %s%s", child.name, how, stack)
        self._end(child)
        if not self._coordinator.needs(child.role, child.index):
            return
        # A kill counts half, since it mostly comes from outside.
        delay = child.back_off.after_death(lived, 0.5 if from_outside else 1)
        if delay is None:
            self._coordinator.fail(
                f"{child.name} {how}, and keeps dying. The end of {child.log}:\n{_tail(child.log)}"
            )
            return
        _log.warning("%s %s; restarting it", child.name, "has ended" if stack else how)
        child.start_at = now + delay
        if child.role == "learner":  # a group cannot take a new member, so all start again
            for other in self._children:
                if other.role == "learner":
                    self._end(other)
                    other.start_at = child.start_at

    def _end(self, child: _Child) -> None:
        """Kills a child's whole process group, and frees its slot in the roster."""
        if child.process:
            children.end_family(child.process, child.tag)
            if member := self._members().get(child.process.pid):
                member.left = True
        if child.lifeline:
            child.lifeline.cut()
        if child.pulse:
            child.pulse.close()
        child.process = child.lifeline = child.pulse = child.ready_at = child.stopped_at = None

    def _start(self, child: _Child) -> None:
        try:
            spare = self._forks.spare(self._needs_torch(child.role), _FORK_SECONDS)
        except ChildProcessError:  # the next step starts new servers
            return
        child.process, lifeline, pulse = spare.process, Lifeline(), Pulse()
        # If the working directory has been deleted, only code that needs it has to fail.
        directory = self._directory if self._directory.is_dir() else self._private
        child.lifeline, child.pulse, child.start_at = lifeline, pulse, time.monotonic()
        arguments = [child.role, f"--index={child.index}", str(self._config_file)]
        arguments += [f"--run-dir={self._folder.path}", "--lifeline", lifeline.child_end]
        with _open_log(child.log) as output:
            child.log_start = output.tell()
            arguments += ["--pulse", pulse.child_end]
            process = spare.run(
                _COMMAND, arguments, child.tag.variables, output.fileno(), directory
            )
        lifeline.attach(process.pid, whole_group=True)
        self._coordinator.results.note_process(child.role, child.index, process.pid)

    def _needs_torch(self, role: Role) -> bool:
        remote = self._coordinator.config.actors.inference == "remote"
        return role not in ("replay", "relay") and not (role == "actor" and remote)


def _holds_state(child: _Child, config: Config) -> bool:
    is_first_learner = (child.role, child.index) == ("learner", 0)
    return is_first_learner or (child.role == "replay" and config.checkpoint.replay)


def _signal(processes: list[Process], number: signal.Signals) -> None:
    """SIGCONT goes to their whole groups, and any other signal to themselves."""
    send = os.killpg if number == signal.SIGCONT else os.kill
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            send(process.pid, number)


def _open_log(path: Path) -> BinaryIO:
    """A role's log, at its end. A deleted one starts anew, and a role can do without any."""
    try:
        path.parent.mkdir(exist_ok=True)
        return path.open("ab+")
    except OSError:
        return Path(os.devnull).open("ab+")


def _tail(path: Path) -> str:
    """The end of a log file, for an error message."""
    with _open_log(path) as log:
        log.seek(max(0, log.tell() - _LOG_TAIL_BYTES))
        return log.read().decode(errors="replace").strip()
