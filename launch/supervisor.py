"""Starts a run's roles as processes on this machine, restarts them, and leaves none behind."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..configs.loading import dump_config
from ..coordinator.coordinator import Coordinator
from ..coordinator.roster import Member, role_name
from ..core import children
from ..core.lifeline import Lifeline
from ..core.processes import Process
from ..core.pulse import Pulse
from ..core.stacks import ask_for_stack, last_stack
from ..core.watchdog import IMPORT_SECONDS
from ..protocol.messages import Role
from ..tracking.run_folder import RunFolder
from .forks import Forks
from .restarts import BackOff, describe_exit

STOPPED_SECONDS = 5.0  # after which a process that a signal has stopped is replaced
HEALTHY_SECONDS = 20.0  # of being ready, after which its earlier deaths are forgiven
_FIRST_BACK_OFF = 0.25
_EXIT_SECONDS = 2.0
_STARTS_PER_STEP = 16  # so that the coordinator goes on answering
_SECONDS_PER_CHILD = 0.001  # between checks, in a large run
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

    Roles read a config in the folder `private`, since the run's own may be edited meanwhile.
    """

    def __init__(
        self, coordinator: Coordinator, folder: RunFolder, private: Path, forks: Forks
    ) -> None:
        self._coordinator, self._folder, self._forks = coordinator, folder, forks
        self._config_file = private / "roles.yaml"
        self._config_file.write_text(
            dump_config(coordinator.config, only_given=True), encoding="utf-8"
        )
        self._check_at, forks.hosts_roles = 0.0, True
        self._children = [
            _Child(role, index, role_name(role, index, slots), folder.log_of(role, index))
            for role, slots in coordinator.roster.slots.items()
            for index in range(slots)
        ]

    def run(self, after_step: Callable[[], bool]) -> None:
        while after_step():
            self.step()

    def process_groups(self) -> list[int]:
        return [child.process.pid for child in self._children if child.process]

    def step(self) -> None:
        """Checks on each child, starts those that are due, and gives the coordinator a turn."""
        if time.monotonic() >= self._check_at:
            self._check_children()
        self._coordinator.step(0.05)

    def _check_children(self) -> None:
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
            from_outside = status in (-signal.SIGKILL, -signal.SIGTERM, 130)
            with child.log.open("rb") as log:
                stack = last_stack(log.fileno(), child.log_start) if status < 0 else ""
            self._handle_death(child, describe_exit(status), from_outside, stuck, stack)
            return
        child.stopped_at = (child.stopped_at or now) if process.stopped else None
        timeout = self._coordinator.config.cluster.timeout
        limit = timeout if child.ready_at else max(timeout, IMPORT_SECONDS)
        silence = min(member.silence, child.pulse.silence()) if member and child.pulse else 0
        if child.stopped_at and self._coordinator.phase in ("stopping", "ended"):
            os.killpg(process.pid, signal.SIGCONT)  # so that it can save
        elif child.stopped_at and now - child.stopped_at > STOPPED_SECONDS:
            self._handle_death(child, "was frozen", True, stuck)
        elif member and not (member.left or child.stopped_at) and silence > limit:
            # Native code that holds the GIL stops the heartbeats, and the role's own watchdog.
            with child.log.open("rb") as log:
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
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.process.pid, signal.SIGKILL)
            child.process.wait()
            children.kill(child.tag.bearers())  # those that left the group
            if member := self._members().get(child.process.pid):
                member.left = True
        if child.lifeline:
            child.lifeline.cut()
        if child.pulse:
            child.pulse.close()
        child.process = child.lifeline = child.pulse = child.ready_at = child.stopped_at = None

    def _start(self, child: _Child) -> None:
        lifeline, pulse = Lifeline(), Pulse()
        child.lifeline, child.pulse, child.start_at = lifeline, pulse, time.monotonic()
        arguments = [child.role, f"--index={child.index}", str(self._config_file)]
        arguments += [f"--run-dir={self._folder.path}", "--lifeline", lifeline.child_end]
        spare = self._forks.spare(torch=self._needs_torch(child.role))
        with child.log.open("ab") as output:
            child.log_start = output.tell()
            arguments += ["--pulse", pulse.child_end]
            process = spare.run(_COMMAND, arguments, child.tag.variables, output.fileno())
        try:
            lifeline.attach(process.pid, whole_group=True)
        except ChildProcessError:  # the next step starts new servers
            os.close(lifeline.child_end)
            self._end(child)
            return
        child.process = process
        self._coordinator.results.note_process(child.role, child.index, process.pid)

    def _needs_torch(self, role: Role) -> bool:
        remote = self._coordinator.config.actors.inference == "remote"
        return role not in ("replay", "relay") and not (role == "actor" and remote)


def _tail(path: Path) -> str:
    """The end of a log file, for an error message."""
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
        return log.read().decode(errors="replace").strip()
