"""One shard over loopback TCP: many actor connections against one, and the cost of each item."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

from plans import plan_for
from scale_chunks import SIZES, record_chunks
from shard_process import PATIENCE_SECONDS, Drawer, Fleet, ShardProcess
from tcp_proxy import Proxy

from qtroupe.configs.loading import load_config
from qtroupe.core.experience import count_bytes
from qtroupe.protocol.keys import Keys
from qtroupe.protocol.sockets import Transport
from qtroupe.roles.place import Plan

CONNECTIONS = 256
ROUNDS = 5
ROUND_SECONDS = 1.0
TURNS = 5  # chunks for each connection on average, over which their shares are compared
LIMITED_RATIO = 1  # low, so that those turns take little time
COST_SECONDS = 1.0
FAIR_SHARE = 0.5  # of the mean: a connection that is served less than this is starved
_RECORDED_CHUNKS = 8
_WIRE_REQUESTS = 8


def _plan(size: str, actors: int, ratio: float | None = None) -> Plan:
    return plan_for(load_config(SIZES[size], {"actors.count": actors, "replay.ratio": ratio}))


@contextlib.contextmanager
def _shard(plan: Plan, keys: Keys | None) -> Iterator[tuple[ShardProcess, Transport]]:
    with contextlib.closing(ShardProcess(plan, keys)) as shard, Transport(keys) as transport:
        yield shard, transport
        counters = shard.counters()
    if counters["dropped_records"] or counters["refused_requests"]:
        raise SystemExit(f"replay did not take all that it was sent: {counters}")


def _fill(shard: ShardProcess, fleet: Fleet, plan: Plan) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while shard.counters()["collected_steps"] < plan.config.replay.capacity:
        if time.monotonic() > deadline:
            raise SystemExit(f"replay was not full after {PATIENCE_SECONDS} s")
        fleet.run(0.2)


def compare_connections(keys: Keys) -> dict[str, Any]:
    """Two full shards with no limiter take turns, so that a change in load meets both."""
    plan = _plan("cartpole", CONNECTIONS)
    chunks = record_chunks(plan, _RECORDED_CHUNKS)
    with contextlib.ExitStack() as cleanup:
        sides = {}
        for count in (1, CONNECTIONS):
            shard, transport = cleanup.enter_context(_shard(plan, keys))
            sides[count] = shard, Fleet(transport, shard.address, plan, chunks, range(count))
            _fill(*sides[count], plan)
        rounds = {count: [] for count in sides}
        for _ in range(ROUNDS):
            for count, (shard, fleet) in sides.items():
                before = shard.counters()
                fleet.run(ROUND_SECONDS)
                rounds[count].append(shard.since(before))
    results = {}
    for count, gains in rounds.items():
        rates = [round(gain["collected_steps"] / gain["seconds"]) for gain in gains]
        costs = [1e6 * gain["cpu_seconds"] / gain["collected_steps"] for gain in gains]
        results[str(count)] = {
            "steps_per_second": statistics.median(rates),
            "rounds": rates,
            "cpu_us_per_step": round(statistics.median(costs), 3),
        }
    return results


def measure_shares(keys: Keys, ratio: float | None) -> dict[str, Any]:
    """One unbroken stretch, since a pause lets a starved connection through.

    With a ratio, the learner is the slower side, so the connections wait in the server's queue.
    """
    plan = _plan("cartpole", CONNECTIONS, ratio)
    chunks = record_chunks(plan, _RECORDED_CHUNKS)
    with _shard(plan, keys) as (shard, transport):
        fleet = Fleet(transport, shard.address, plan, chunks, range(CONNECTIONS))
        drawer = Drawer(transport, shard.address, plan)
        before, deadline = shard.counters(), time.monotonic() + 5 * PATIENCE_SECONDS
        # A connection sends its next chunk once the one before is stored.
        while (served := fleet.sent() - 1).mean() < TURNS:
            if time.monotonic() > deadline:
                raise SystemExit(f"replay took only {served.sum()} chunks")
            fleet.sweep()
            if ratio:
                _draw(drawer, 4 * plan.config.learner.prefetch)
        gain = shard.since(before)
    return {
        "set_ratio": ratio,
        "measured_ratio": round(gain["trained_steps"] / gain["collected_steps"], 3),
        "steps_per_second": round(gain["collected_steps"] / gain["seconds"]),
        "resent_chunks": gain["duplicate_chunks"],
        "least_chunks": int(served.min()),
        "mean_chunks": round(float(served.mean()), 1),
        "most_chunks": int(served.max()),
        "starved": int((served < FAIR_SHARE * served.mean()).sum()),
    }


def measure_costs(size: str, keys: Keys | None) -> dict[str, Any]:
    """CPU is the whole server's, ZeroMQ's threads included. Bytes are TCP payload, both ways."""
    plan = _plan(size, actors=5)
    config, chunks = plan.config, record_chunks(plan, _RECORDED_CHUNKS)
    with _shard(plan, keys) as (shard, transport):
        fleet = Fleet(transport, shard.address, plan, chunks, range(4))
        _fill(shard, fleet, plan)
        before = shard.counters()
        fleet.run(COST_SECONDS)
        inserting = shard.since(before)

        drawer, before = Drawer(transport, shard.address, plan), shard.counters()
        while time.monotonic() < before["seconds"] + COST_SECONDS:
            drawer.draw(0.1)
        _draw(drawer, config.learner.prefetch)
        sampling = shard.since(before)

        # Apart from the timings, which the proxy would slow.
        host, port = shard.address.removeprefix("tcp://").split(":")
        with contextlib.closing(Proxy(host, (host, int(port)))) as proxy:
            address = f"tcp://{proxy.endpoint}"
            fleet = Fleet(transport, address, plan, chunks, range(4, 5))
            drawer = Drawer(transport, address, plan)

            def insert() -> None:
                fleet.senders[0].offer(0)
                fleet.settle()

            def sample() -> None:
                _draw(drawer, config.learner.prefetch)

            wire = {}
            for counter, request in (("collected_steps", insert), ("trained_steps", sample)):
                for _ in range(2):  # the handshake, and a first request that is unlike the rest
                    request()
                sent, before = _quiet_total(proxy), shard.counters()
                for _ in range(_WIRE_REQUESTS):
                    request()
                wire[counter] = (_quiet_total(proxy) - sent) / shard.since(before)[counter]
    return {
        "observation_bytes": count_bytes(plan.layout.rows),
        "rows_per_chunk": config.actors.envs * plan.layout.block_length,
        "items_per_request": config.learner.prefetch * config.learner.batch_size,
        "insert_cpu_us_per_step": round(
            1e6 * inserting["cpu_seconds"] / inserting["collected_steps"], 3
        ),
        "sample_cpu_us_per_item": round(
            1e6 * sampling["cpu_seconds"] / sampling["trained_steps"], 3
        ),
        "insert_bytes_per_step": round(wire["collected_steps"], 1),
        "sample_bytes_per_item": round(wire["trained_steps"], 1),
    }


def _draw(drawer: Drawer, batches: int) -> None:
    for _ in range(batches):
        if not drawer.draw(PATIENCE_SECONDS):
            raise SystemExit(f"replay gave no batch for {PATIENCE_SECONDS} s")


def _quiet_total(proxy: Proxy) -> int:
    """Bytes so far, once a prefetched reply has come through."""
    total = -1
    while total != (total := sum(proxy.bytes.values())):
        time.sleep(0.25)
    return total
