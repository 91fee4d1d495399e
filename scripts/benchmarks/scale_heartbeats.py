"""What heartbeats cost a real coordinator, when stand-ins for a large run's roles send them."""

import contextlib
import os
import subprocess
import tempfile
import time
import uuid
from collections import deque
from pathlib import Path
from typing import Any

from commands import command, cpu_seconds, end
from tcp_proxy import Proxy

from qtroupe.configs.loading import dump_config, load_config
from qtroupe.protocol.keys import read_keys, write_keys
from qtroupe.protocol.messages import Heartbeat, Orders, Register, Role, Welcome
from qtroupe.protocol.sockets import Client, Transport
from qtroupe.roles.addresses import reserve_port

ACTORS = 1000
SECONDS = 12.0
_HOST = "127.0.0.1"
_PATIENCE_SECONDS = 60
_COUNTERS = {  # an actor's, some hours into a run
    "env_steps": 12_345_678,
    "episodes": 54_321,
    "return_sum": 12_345_678.5,
    "reward_sum": 12_345_678.5,
    "waited_seconds": 1234.5,
    "weights_updates": 1_234_567,
}


class StandIn:
    def __init__(self, transport: Transport, address: str, role: Role, config: str) -> None:
        self.client = Client(transport, address, "the coordinator")
        incarnation, serves = uuid.uuid4().hex[:16], role in ("replay", "learner")
        self.registration = Register(
            role=role, incarnation=incarnation, pid=os.getpid(), host="stand-in", config=config
        )
        addresses = {f"{role}-0": f"tcp://{_HOST}:65535"} if serves else {}  # never dialled
        self.heartbeat = Heartbeat(
            incarnation=incarnation, ready=True, addresses=addresses, counters=_COUNTERS
        )


def _answer(client: Client, message: Any, kind: Any) -> Any:
    if (reply := client.call(message, kind, _PATIENCE_SECONDS)) is None:
        raise SystemExit(f"the coordinator did not answer for {_PATIENCE_SECONDS} s")
    return reply


def measure_heartbeats() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_keys(key_file := Path(folder, "run.key"))
        return _measure(Path(folder), key_file)


def _measure(folder: Path, key_file: Path) -> dict[str, Any]:
    reservation = reserve_port()
    port = reservation.getsockname()[1]
    address = f"tcp://{_HOST}:{port}"
    settings = [
        f"actors.count={ACTORS}",
        f"cluster.coordinator={address}",
        f"cluster.key_file={key_file}",
    ]
    config = dump_config(load_config("cartpole", settings))
    with contextlib.ExitStack() as cleanup:
        output = cleanup.enter_context((folder / "coordinator.out").open("wb"))
        arguments = command("coordinator", "cartpole", *settings, "--run-dir", folder / "run")
        process = subprocess.Popen(arguments, stdout=output, stderr=output)
        cleanup.callback(end, process)
        transport = cleanup.enter_context(Transport(read_keys(key_file)))

        members: list[StandIn] = []
        for role in ("replay", "learner", "evaluator", *["actor"] * ACTORS):
            if len(members) == 1:  # the coordinator is up by now
                started, cpu = time.monotonic(), cpu_seconds(process.pid)
            members.append(member := StandIn(transport, address, role, config))
            _answer(member.client, member.registration, Welcome)
        joining = {
            "join_seconds": round(time.monotonic() - started, 1),
            "join_cpu_seconds": round(cpu_seconds(process.pid) - cpu, 1),
        }

        for member in members:
            member.client.send(member.heartbeat)
        for member in members:
            member.client.receive(Orders, _PATIENCE_SECONDS)
        orders, deadline = None, time.monotonic() + _PATIENCE_SECONDS
        while not (orders and orders.phase == "running"):
            if time.monotonic() > deadline:
                raise SystemExit("the coordinator did not start the run")
            orders = _answer(members[-1].client, members[-1].heartbeat, Orders)
        started, cpu = time.monotonic(), cpu_seconds(process.pid)
        beats = _beat(members, orders.beat_seconds)
        seconds, cpu = time.monotonic() - started, cpu_seconds(process.pid) - cpu

        proxy = cleanup.enter_context(contextlib.closing(Proxy(_HOST, (_HOST, port))))
        client = Client(transport, f"tcp://{proxy.endpoint}", "the coordinator")
        _answer(client, members[-1].heartbeat, Orders)
        handshake = dict(proxy.bytes)
        _answer(client, members[-1].heartbeat, Orders)
        return joining | {
            "actors": ACTORS,
            "beat_seconds": orders.beat_seconds,
            "beats_per_second": round(beats / seconds),
            "cpu_us_per_beat": round(1e6 * cpu / beats),
            "cpu_share": round(cpu / seconds, 3),
            "heartbeat_bytes": proxy.bytes["up"] - handshake["up"],
            "reply_bytes": proxy.bytes["down"] - handshake["down"],
        }


def _beat(members: list[StandIn], period: float) -> int:
    """Evenly spread, which is the dearest: a burst shares one reply. Returns those answered."""
    started, answered = time.monotonic(), 0
    waiting: deque[StandIn] = deque()
    for number in range(int(SECONDS / period * len(members))):
        time.sleep(max(0, started + number * period / len(members) - time.monotonic()))
        if len(waiting) == len(members):
            answered += bool(waiting.popleft().client.receive(Orders, _PATIENCE_SECONDS))
        waiting.append(member := members[number % len(members)])
        member.client.send(member.heartbeat)
    return answered + sum(bool(one.client.receive(Orders, _PATIENCE_SECONDS)) for one in waiting)
