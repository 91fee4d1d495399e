"""What weights cost a real learner, with one subscriber and with 256, which all want each version.

The subscribers are stand-ins in this process. The run has one real actor too.
"""

import contextlib
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from commands import command, end, wait_for_seconds

from qtroupe.processes.stopwatch import PREFIX
from qtroupe.protocol.messages import GetStatus, Status
from qtroupe.protocol.sockets import Client, Transport
from qtroupe.protocol.weights import WeightsReader

MANY, ROUNDS, SECONDS, PUBLISH_EVERY = 256, 3, 6.0, 100
# 7 MB of weights, and a version a second or so. Two cores could not copy more to 256 readers.
SETTINGS = [
    "agent.network.hidden=[1320,1320]",
    "learner.batch_size=32",
    "learner.threads=1",
    f"learner.publish_every={PUBLISH_EVERY}",
    "learner.relays=1",
    "replay.ratio=64",
    "evaluation.every=1e9",
    "stop.eval_return=null",
    "stop.seconds=null",
    "checkpoint.every=1e6",
]


def compare_subscribers() -> tuple[dict[str, Any], dict[str, float]]:
    """Medians for each version, and their ratios of 256 to one."""
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        log = cleanup.enter_context((folder / "output").open("wb"))
        address = f"ipc://{folder}/run"
        for role in ("coordinator", "replay", "learner", "relay", "actor", "evaluator"):
            arguments = ["cartpole", *SETTINGS, f"cluster.coordinator={address}"]
            arguments += ["--run-dir", folder / "run-dir"]
            process = subprocess.Popen(command(role, *arguments), stdout=log, stderr=log)
            cleanup.callback(end, process)
        wait_for_seconds(process, address, 5)
        transport = cleanup.enter_context(Transport())
        coordinator = Client(transport, address, "the coordinator")
        servers = {role: _address_of(folder, coordinator, role) for role in ("relay", "learner")}
        sides = {"1": ("relay", 1), "256": ("relay", MANY), "256, no relay": ("learner", MANY)}
        readers = {
            name: [WeightsReader(transport, servers[role]) for _ in range(count)]
            for name, (role, count) in sides.items()
        }
        rounds = [
            {name: _measure(coordinator, own) for name, own in readers.items()}
            for _ in range(ROUNDS)
        ]
    found = {
        name: {key: statistics.median(one[name][key] for one in rounds) for key in figures}
        for name, figures in rounds[0].items()
    }
    keys = "learner_cpu_seconds", "learner_bytes"
    return found, {f"{key}_256_vs_1": found["256"][key] / found["1"][key] for key in keys}


def _roles(coordinator: Client) -> dict[str, dict[str, Any]]:
    status = coordinator.call(GetStatus(), Status, 60)
    assert status
    return {row["role"]: row for row in status.report["roles"]}


def _address_of(folder: Path, coordinator: Client, role: str) -> str:
    own = psutil.Process(_roles(coordinator)[role]["pid"]).net_connections("unix")
    return next(f"ipc://{one.laddr}" for one in own if one.laddr.startswith(f"{folder}/run."))


def _measure(coordinator: Client, readers: list[WeightsReader]) -> dict[str, float]:
    """Between two versions that the learner has just sent, so that only whole ones count."""
    received = 0

    def read_until_a_version() -> dict[str, float]:
        nonlocal received
        for reader in readers:
            reader.ask(wait=True)
        for reader in readers:
            received += reader.collect(60) is not None
        time.sleep(0.25)  # for a heartbeat
        return _roles(coordinator)["learner"]["counters"]

    read_until_a_version()
    first = last = read_until_a_version()
    received, deadline = 0, time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        last = read_until_a_version()
    gain = {key: last[key] - first[key] for key in first}
    return {
        "learner_cpu_seconds": gain["cpu_seconds"] / gain["updates"] * PUBLISH_EVERY,
        "learner_seconds_on_weights": gain[PREFIX + "weights"] / gain["versions"],
        "learner_bytes": gain["sent_weights_bytes"] / gain["versions"],
        "deliveries": received / gain["versions"],
    }
