"""What many actors cost replay, the coordinator and the learner, and memory over a long run.

Needs Linux. Exits with status 1 if a check fails.
"""

import argparse
import json
import resource
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from commands import machine

from qtroupe.processes.machine import start_with_one_thread

LEAST_RATIO = 0.7
PARTS = "connections", "heartbeats", "weights", "memory"


def measure_connections() -> dict[str, Any]:
    # Late, so that NumPy loads after the thread count is set.
    from scale_chunks import SIZES
    from scale_connections import LIMITED_RATIO, compare_connections, measure_costs, measure_shares

    from qtroupe.protocol.keys import read_keys, write_keys

    with tempfile.TemporaryDirectory() as folder:
        write_keys(key_file := Path(folder, "run.key"))
        keys = read_keys(key_file)
        return {
            "inserts": compare_connections(keys),
            "shares": {
                "free": measure_shares(keys, None),
                "limited": measure_shares(keys, LIMITED_RATIO),
            },
            "costs": {
                size: {"curve": measure_costs(size, keys), "plain": measure_costs(size, None)}
                for size in SIZES
            },
        }


def show_connections(result: dict[str, Any]) -> None:
    for count, side in result["inserts"].items():
        print(f"{count} connected: {side['steps_per_second']:,} steps/s")
    for name, shares in result["shares"].items():
        print(
            f"{name}:",
            "each connection had {least_chunks} to {most_chunks} chunks stored, {mean_chunks} on "
            "average; {starved} starved".format(**shares),
        )
    for size, modes in result["costs"].items():
        for mode, cost in modes.items():
            print(
                f"{size}, {mode}:",
                "{insert_cpu_us_per_step} µs and {insert_bytes_per_step:,} bytes per inserted "
                "step, {sample_cpu_us_per_item} µs and {sample_bytes_per_item:,} bytes per "
                "sampled item".format(**cost),
            )


def show_heartbeats(result: dict[str, Any]) -> None:
    print(
        "coordinator of {actors:,} actors: {beats_per_second} heartbeats/s at {cpu_us_per_beat} µs "
        "each ({cpu_share:.0%} of a CPU), {heartbeat_bytes} bytes in and {reply_bytes} out; all "
        "joined in {join_seconds} s".format(**result)
    )


def show_memory(result: dict[str, Any]) -> None:
    print(
        "{env_steps:,} steps in {seconds:.0f} s, with {snapshots:.0f} snapshots. Memory from "
        "{measured_from_seconds:.0f} s on:".format(**result)
    )
    for name, role in result["roles"].items():
        print(
            f"{name}:",
            "{first_mib} → {last_mib} MiB ({mib_per_hour:+} MiB/h), peak {peak_mib}, "
            "{restarts} restarts".format(**role),
        )


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench scale", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--minutes", type=float, default=30, help="of the memory run (default: 30)")
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes should be above 0")
    start_with_one_thread()  # as the roles do
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up too

    results, checks, ratios = {"machine": machine()}, {}, {}
    parts, most = options.part or PARTS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each connection takes two files
    if "heartbeats" in parts:
        from scale_heartbeats import measure_heartbeats

        results["heartbeats"] = measure_heartbeats()
        if not options.json:
            show_heartbeats(results["heartbeats"])
    if "weights" in parts:
        from scale_weights import compare_subscribers

        results["weights"], found = compare_subscribers()
        ratios |= found
        if not options.json:
            print(json.dumps(results["weights"] | found, indent=2))
    if "connections" in parts:
        results["connections"] = result = measure_connections()
        one, many = result["inserts"]["1"], result["inserts"]["256"]
        ratios["256_vs_1"] = round(many["steps_per_second"] / one["steps_per_second"], 3)
        checks["keeps_rate"] = ratios["256_vs_1"] >= LEAST_RATIO
        checks["starves_none"] = not any(one["starved"] for one in result["shares"].values())
        if not options.json:
            show_connections(result)
            print(f"256 against 1: {ratios['256_vs_1']} of the insert rate", flush=True)
    if "memory" in parts:
        from scale_memory import measure_memory

        results["memory"] = result = measure_memory(60 * options.minutes)
        checks["flat_memory"] = result["flat"]
        if not options.json:
            show_memory(result)
    if options.json:
        print(json.dumps(results | {"checks": checks, "ratios": ratios}, indent=2))
    else:
        for check, passed in checks.items():
            print(f"{check}: {'ok' if passed else 'FAILED'}")
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
