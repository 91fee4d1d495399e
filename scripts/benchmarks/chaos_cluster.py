"""A CartPole run with a host and a folder for each role, restarted as Compose would."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commands import command, end
from namespaces import HUB, Host, Network
from tcp_proxy import Proxy

from qtroupe.protocol.keys import read_keys
from qtroupe.protocol.messages import GetStatus, Status
from qtroupe.protocol.sockets import Client, Transport

ROLES = ("coordinator", "replay", "learner", "inference", "actor", "evaluator")
ACTORS = 2
CHECKPOINT_SECONDS = 2
DECAY_UPDATES = 20_000
INTERRUPTED = 130
_BAD_CONFIG = 2
_SLOW_UPDATE_SECONDS = 10
_HANG_SECONDS = 30  # above a burst of faults, since it is also the wait for the coordinator
WORKLOADS = Path(__file__).with_name("workloads")
_PORT = 7700
_STORES = {"coordinator": "coordinator", "replay": "replay-0", "learner": "learner"}

Report = dict[str, Any]


class StuckError(Exception):
    """The run did not get where it should in time."""


@dataclass(eq=False)
class Service:
    role: str
    index: int
    host: Host
    folder: Path
    process: subprocess.Popen[bytes] | None = None

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"

    @property
    def pid(self) -> int:
        assert self.process
        return self.process.pid

    @property
    def status(self) -> int | None:
        assert self.process
        return self.process.poll()

    @property
    def store(self) -> Path | None:
        """Where it writes its checkpoints, if it has any."""
        return self.folder / "checkpoints" / _STORES[self.role] if self.role in _STORES else None

    def row(self, report: Report) -> Report | None:
        """What the coordinator says of its present process, once that is ready."""
        rows = (row for row in report["roles"] if row["pid"] == self.pid)
        return next((row for row in rows if row["state"] == "ready"), None)


class Cluster:
    """The coordinator and replay are reached through proxies, and the learner directly."""

    def __init__(
        self, folder: Path, seed: int, inference: str, cleanup: contextlib.ExitStack
    ) -> None:
        self.roles = tuple(role for role in ROLES if role != "inference" or inference == "remote")
        self._inference = inference
        self.network = Network()
        cleanup.callback(self.network.close)
        self.restarting = True
        self.unplanned_exits: list[str] = []
        self._folder, self._seed, self._key_file = folder, seed, folder / "run.key"
        subprocess.run(command("keygen", self._key_file), check=True, stdout=subprocess.DEVNULL)
        self.services = [
            Service(role, index, self.network.add_host(), folder / f"{role}-{index}")
            for role in self.roles
            for index in range(ACTORS if role == "actor" else 1)
        ]
        self.proxies = {}
        for role in ("coordinator", "replay"):
            self.proxies[role] = Proxy(HUB, (self.find(role).host.address, _PORT), seed)
            cleanup.callback(self.proxies[role].close)
        self._transport = cleanup.enter_context(Transport(read_keys(self._key_file)))
        self.reconnect()
        cleanup.callback(self._kill_all)
        for service in self.services:
            self.start(service)

    def find(self, role: str, index: int = 0) -> Service:
        return next(one for one in self.services if (one.role, one.index) == (role, index))

    def start(self, service: Service) -> None:
        asks = {"folder": str(self._folder)}
        slow = asks | {"seconds": _SLOW_UPDATE_SECONDS}
        settings = {
            "seed": self._seed,
            "algorithm": json.dumps({"id": "slow_apex:SlowApeX", "kwargs": slow}),
            "env.wrappers": json.dumps([{"id": "hanging_env:Hanging", "kwargs": asks}]),
            "actors.count": ACTORS,
            "actors.envs": 32,
            "actors.inference": self._inference,
            # At a constant rate the score swings, whether or not there are faults.
            "learner.lr_decay_updates": DECAY_UPDATES,
            "checkpoint.every": CHECKPOINT_SECONDS,
            "stop.eval_return": "null",  # the benchmark ends the run, once the faults are over
            "stop.seconds": "null",
            "cluster.key_file": self._key_file,
            "cluster.coordinator": f"tcp://{self.proxies['coordinator'].endpoint}",
        }
        if proxy := self.proxies.get(service.role):
            settings |= {"cluster.port": _PORT, "cluster.advertise": proxy.endpoint}
        if service.role in ("actor", "evaluator"):
            settings["cluster.timeout"] = _HANG_SECONDS
        arguments = [f"{key}={value}" for key, value in settings.items()]
        arguments += ["--run-dir", service.folder]
        if service.role == "actor":
            arguments += ["--index", service.index]
        tied = ["setpriv", "--pdeathsig", "KILL"]  # in case the benchmark itself is killed
        with self.output_of(service).open("ab") as output:
            service.process = subprocess.Popen(
                [*service.host.enter, *tied, *command(service.role, "cartpole", *arguments)],
                cwd=WORKLOADS,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def output_of(self, service: Service) -> Path:
        return self._folder / f"{service.name}.out"

    def ask(self, trouble: str, service: Service) -> Path:
        """Asks the user code in this process for a slow update or a hang, by the file returned."""
        request = self._folder / f"{trouble}-{service.pid}"
        request.touch()
        return request

    def reconnect(self) -> None:
        """So that the observer's own TCP back-off does not count as the run's."""
        address = f"tcp://{self.find('coordinator').host.address}:{_PORT}"
        self._client = Client(self._transport, address, "the coordinator")

    def wait_for(self, what: str, reached: Callable[[Report], bool], seconds: float) -> Report:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            status = self._client.call(GetStatus(), Status, 1)
            if status and reached(status.report):
                return status.report
            self.pass_time(0.1)
        raise StuckError(f"{what}: not within {seconds:g} s")

    def pass_time(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))
            for service in self.services:
                if self.restarting and service.process and (status := service.process.poll()):
                    self.unplanned_exits.append(f"{service.name} exited with status {status}")
                    if status == _BAD_CONFIG:
                        raise StuckError(
                            f"{service.name} cannot start: see {self.output_of(service)}"
                        )
                    self.start(service)

    def interrupt(self, seconds: float) -> dict[str, int | None]:
        """Signals the coordinator alone. Returns each role's exit status, or None if it stayed."""
        self.restarting = False
        os.kill(self.find("coordinator").pid, signal.SIGTERM)
        processes = {one.name: one.process for one in self.services if one.process}
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(p.poll() is None for p in processes.values()):
            time.sleep(0.1)
        return {name: process.poll() for name, process in processes.items()}

    def _kill_all(self) -> None:
        for service in self.services:
            if service.process:
                end(service.process)
            for pid in service.host.pids():  # only what we started can be in our namespace
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
