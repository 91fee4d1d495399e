"""Starts a run's roles as processes on this machine, and sees to it that none is left."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from .coordinator import Coordinator
from .run_folder import RunFolder

_EXIT_SECONDS = 2.0
_LOG_TAIL_BYTES = 2000


@dataclass(frozen=True)
class _Child:
    name: str
    process: subprocess.Popen
    log: Path


class Supervisor:
    def __init__(self, coordinator: Coordinator, folder: RunFolder, address: str) -> None:
        self._coordinator, self._folder, self._address = coordinator, folder, address
        self._children: list[_Child] = []
        self._lifeline, self._our_end = os.pipe()

    def start(self) -> None:
        for role, slots in self._coordinator.roster.slots.items():
            for index in range(slots):
                self._start(role, index)

    def step(self) -> None:
        self._coordinator.step(0.05)
        for child in self._children:
            status = child.process.poll()
            # A role that ends in an orderly way has told the coordinator why.
            if status is None or self._coordinator.phase == "ended" or self._has_left(child):
                continue
            if status == 130:
                self._coordinator.interrupt()
            else:
                self._coordinator.fail(_describe_death(child, status))

    def close(self) -> None:
        # Only a role that has left is tidying up. Any other is stuck, or still starting.
        deadline = time.monotonic() + _EXIT_SECONDS
        try:
            for child in self._children:
                if self._has_left(child):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.process.wait(max(0, deadline - time.monotonic()))
        finally:
            for child in self._children:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.process.pid, signal.SIGKILL)
                child.process.wait()
            os.close(self._lifeline)
            os.close(self._our_end)

    def _has_left(self, child: _Child) -> bool:
        members = self._coordinator.roster.members.values()
        return any(member.left and member.pid == child.process.pid for member in members)

    def _start(self, role: str, index: int) -> None:
        # -P keeps the working directory from shadowing the standard library; the CLI adds it last.
        command = [sys.executable, "-P", "-m", "qtroupe.launch", role, str(self._folder.config)]
        command += [f"cluster.coordinator={json.dumps(self._address, ensure_ascii=False)}"]
        command += [f"--index={index}", f"--lifeline={self._lifeline}"]
        # Roles find the modules that this process finds, such as those beside a user's script.
        search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        log = self._folder.log_of(role, index)
        with log.open("ab") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"},
                pass_fds=[self._lifeline],
                start_new_session=True,  # so Ctrl-C reaches the coordinator alone
            )
        self._children.append(_Child(f"actor {index}" if role == "actor" else role, process, log))
        self._coordinator.note_process(role, index, process.pid)


def _describe_death(child: _Child, status: int) -> str:
    how = (
        f"was killed ({signal.strsignal(-status)})"
        if status < 0
        else f"exited with status {status}"
    )
    with child.log.open("rb") as log:
        log.seek(max(0, child.log.stat().st_size - _LOG_TAIL_BYTES))
        tail = log.read().decode(errors="replace").strip()
    return f"{child.name} {how}. The end of {child.log}:\n{tail}"
