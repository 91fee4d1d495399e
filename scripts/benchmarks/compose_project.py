"""The repository's compose.yaml under an engine, and what its containers and its run report."""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from compose_engine import Engine

from qtroupe.coordinator.status import Report
from qtroupe.launch import RunError
from qtroupe.tools.status import fetch_status

REPOSITORY = Path(__file__).resolve().parents[2]
_WAIT_SECONDS = 600  # enough for a machine that is busy with other work


class CheckError(Exception):
    """The cluster did not do what it should."""


class Container(NamedTuple):
    id: str
    service: str
    address: str
    started: str
    running: bool
    exit_code: int
    restarts: int
    health: str | None

    @property
    def host(self) -> str:
        return self.id[:12]


class Project:
    """Runs `docker compose` with one set of the variables that compose.yaml reads."""

    def __init__(self, engine: Engine, variables: dict[str, str]) -> None:
        self.engine, self._variables = engine, variables

    def compose(self, *arguments: object) -> str:
        files = ["--file", REPOSITORY / "compose.yaml", "--env-file", "/dev/null"]
        return self.engine.run("docker", "compose", *files, *arguments, env=self._variables)

    def containers(self, *services: str) -> list[Container]:
        """Those of the given services, or of all."""
        ids = self.engine.run("docker", "ps", "--all", "--quiet").split()
        found = [
            Container(
                facts["Id"],
                facts["Config"]["Labels"].get("com.docker.compose.service"),
                "".join(net["IPAddress"] for net in facts["NetworkSettings"]["Networks"].values()),
                facts["State"]["StartedAt"],
                facts["State"]["Running"],
                facts["State"]["ExitCode"],
                facts["RestartCount"],
                facts["State"].get("Health", {}).get("Status"),
            )
            for facts in json.loads(self.engine.run("docker", "inspect", *ids))
        ]
        return sorted(one for one in found if not services or one.service in services)

    def volume(self, name: str) -> Path:
        [facts] = json.loads(self.engine.run("docker", "volume", "inspect", f"qtroupe_{name}"))
        return Path(facts["Mountpoint"])

    def wait_for_report(self, what: str, accept: Callable[[Report], Any]) -> Report:
        """Asks the coordinator from this process, which costs far less than `docker exec`."""
        keys = str(self.volume("keys") / "qtroupe.key")

        def ask() -> Report | None:
            [coordinator] = self.containers("coordinator")
            if not coordinator.running:
                raise CheckError(f"the coordinator exited with {coordinator.exit_code}")
            with contextlib.suppress(RunError):  # it is not listening yet
                report = fetch_status(f"tcp://{coordinator.address or '127.0.0.1'}:7700", keys)
                return report if accept(report) else None
            return None

        return wait_for(what, ask)


def wait_for(what: str, probe: Callable[[], Any]) -> Any:
    """The first true result of `probe`."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise CheckError(f"waited {_WAIT_SECONDS} s for {what}")
        time.sleep(0.5)
    return result
