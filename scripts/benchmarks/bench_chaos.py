"""Kills, freezes, signals, hangs and network faults on a CartPole run, with a namespace per role.

Needs Linux, root, iproute2, nftables and util-linux. Exits with status 1 if a check fails.
"""

import argparse
import contextlib
import json
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from chaos_audit import Auditor, Problems
from chaos_cluster import DECAY_UPDATES, INTERRUPTED, ROLES, WORKLOADS, Cluster, Report, StuckError
from chaos_faults import RECOVERY_SECONDS, Record, Recovery, deal_network_fault, deal_round
from chaos_schedule import NetworkFault, Stop, draw_schedule
from chaos_stops import deal_stop
from commands import command, machine
from namespaces import check_requirements

from qtroupe.agents.policy.file import BEST, LAST, read_policy

MARK = 475
EPISODES = 100
UPDATES_AFTER_FAULTS = 500
TRAIN_SECONDS = 900
EXIT_SECONDS = 60
CHECKS = (
    "recovered",
    "faults_landed",
    "no_unplanned_exit",
    "readable",
    "no_block_twice",
    "no_loss",
    "hang_shown",
    "score",
    "no_orphan",
)


def evaluate(policy: Path) -> float:
    arguments = command("eval", policy, "--episodes", EPISODES, "--json")
    played = subprocess.check_output(arguments, cwd=WORKLOADS, timeout=300)
    return json.loads(played)["mean_return"]


def train_on(cluster: Cluster) -> float:
    """Waits for weights that are newer than every fault, and returns their least updates."""
    learner = cluster.find("learner")

    def updates(report: Report) -> float:
        return row["counters"]["weights_updates"] if (row := learner.row(report)) else 0

    healed = updates(cluster.wait_for("the learner", lambda r: updates(r) > 0, EXIT_SECONDS))
    goal = max(healed + UPDATES_AFTER_FAULTS, DECAY_UPDATES)
    cluster.wait_for("updates after the faults", lambda r: updates(r) >= goal, TRAIN_SECONDS)
    return goal


def run(cluster: Cluster, folder: Path, faults: int, seed: int, result: Record) -> None:
    """Fills `result` in as it goes, so that a run that gets stuck still has a report."""
    problems: Problems = result["problems"]
    cluster.wait_for("the start", lambda report: report["phase"] == "running", RECOVERY_SECONDS)
    Recovery(cluster, []).wait("the start")
    auditor, replay = Auditor(cluster, folder, problems), cluster.find("replay")
    result["audit"] = auditor.counts
    for event in draw_schedule(faults, seed, cluster.roles):
        if isinstance(event, NetworkFault):
            records = [deal_network_fault(cluster, event)]
            result["network_faults"] += records
        elif isinstance(event, Stop):
            records = [deal_stop(cluster, auditor, problems, event)]
            result["stops"] += records
        else:
            records = deal_round(cluster, auditor, problems, event)
            result["faults"] += records
        print(*records, sep="\n", file=sys.stderr, flush=True)
        auditor.read(auditor.copy(replay))  # before a doubled block can be evicted

    goal = train_on(cluster)
    last: Report = cluster.wait_for("the last status", lambda _: True, EXIT_SECONDS)
    result["run"] = {key: last[key] for key in ("env_steps", "updates", "duplicate_chunks")}
    result["exit_statuses"] = cluster.interrupt(EXIT_SECONDS)
    for service in cluster.services:
        if pids := service.host.pids():
            problems["no_orphan"].append(f"{sorted(pids)} outlived the run on {service.name}")
        elif (status := result["exit_statuses"][service.name]) != INTERRUPTED:
            problems["no_unplanned_exit"].append(f"{service.name} ended with status {status}")
        if service.store:
            auditor.read(auditor.copy(service))
    policies = cluster.find("coordinator").folder
    result["score"] = {"best": evaluate(policies / BEST), "final": evaluate(policies / LAST)}
    if read_policy(policies / LAST).updates < goal:
        problems["score"].append("the final policy file is older than the run's end")
    for name, score in result["score"].items():
        if score < MARK:
            problems["score"].append(f"the {name} weights score {score}, below {MARK}")

    aimed = [fault for fault in result["faults"] if fault["aimed_at_write"]]
    if aimed and not any(fault["in_write"] for fault in aimed):
        problems["faults_landed"].append("no fault came in the middle of a write")
    for fault in result["network_faults"]:
        if not fault["hits"]:
            problems["faults_landed"].append(f"{fault['kind']} touched no traffic")


def recovery_by_role(faults: list[Record]) -> dict[str, dict[str, Any]]:
    """From the kill or the thaw. In a burst, from the last of those, and roles wait for others."""
    table = {}
    for role in ROLES:
        groups: dict[str, list[float]] = {"killed": [], "thawed": [], "in_burst": []}
        for fault in faults:
            if fault["role"] == role:
                alone = "thawed" if fault["kind"] == "freeze" else "killed"
                groups[alone if fault["alone"] else "in_burst"].append(fault["recovery_seconds"])
        table[role] = {
            name: {
                "count": len(times),
                "median": round(statistics.median(times), 2),
                "max": max(times),
            }
            for name, times in groups.items()
            if times
        }
    return table


def measure(folder: Path, faults: int, seed: int, inference: str) -> Record:
    problems: Problems = {check: [] for check in CHECKS}
    result: Record = {"seed": seed, "problems": problems}
    result |= {"faults": [], "stops": [], "network_faults": []}
    started = time.monotonic()
    with contextlib.ExitStack() as cleanup:
        cluster = Cluster(folder, seed, inference, cleanup)
        try:
            run(cluster, folder, faults, seed, result)
        except StuckError as error:
            problems["recovered"].append(str(error))
            for check in ("score", "no_orphan"):
                problems[check].append("not checked to the end")
        problems["no_unplanned_exit"] += cluster.unplanned_exits
    dealt, stops = result["faults"], result["stops"]
    return {
        "passed": not any(problems.values()),
        "seconds": round(time.monotonic() - started, 1),
        "counts": {
            "faults": len(dealt) + len(stops),
            "sighups": sum(stop["kind"] == "SIGHUP" for stop in stops),
            "in_slow_update": sum(stop["in_slow_update"] for stop in stops),
            "hangs": sum(stop["kind"] == "hang" for stop in stops),
            "kills": sum(fault["kind"] != "freeze" for fault in dealt),
            "in_write": sum(fault["in_write"] for fault in dealt),
            "kills_in_write": sum(f["in_write"] and f["kind"] != "freeze" for f in dealt),
            "drafts_incomplete": sum(fault["draft_incomplete"] for fault in dealt),
        },
        "recovery_seconds": recovery_by_role(dealt),
    } | result


def show(result: Record) -> None:
    print(
        "{faults} faults, of which {kills} kills. {in_write} came in the middle of a write "
        "({kills_in_write} kills). {sighups} SIGHUPs, {in_slow_update} signals in a slow update, "
        "{hangs} hung environments.".format(**result["counts"])
    )
    for role, groups in result["recovery_seconds"].items():
        times = (
            "{}: median {median} s, max {max} s, of {count}".format(name.replace("_", " "), **group)
            for name, group in groups.items()
        )
        print(f"{role} recovers, " + "; ".join(times))
    for fault in result["network_faults"]:
        print("{kind} for {seconds} s: the run recovers in {recovery_seconds} s".format(**fault))
    if score := result.get("score"):
        print(f"score: best {score['best']}, final {score['final']}")
    for check, problems in result["problems"].items():
        print(f"{check}: {'FAILED: ' + '; '.join(problems) if problems else 'ok'}")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench chaos", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--faults", type=int, default=200, help="other than those of the network")
    parser.add_argument("--seed", type=int, default=0, help="of the faults and of the run")
    parser.add_argument("--inference", choices=["local", "remote"], default="remote")
    parser.add_argument("--keep", action="store_true", help="keep the logs of a run that passes")
    options = parser.parse_args()
    if options.faults < 0 or options.seed < 0:
        parser.error("--faults and --seed cannot be negative")
    check_requirements()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up too
    signal.signal(signal.SIGHUP, signal.default_int_handler)  # under nohup, roles would ignore it

    folder = Path(tempfile.mkdtemp(prefix="qtroupe-chaos-"))
    print(f"each role's folder and output are in {folder}", file=sys.stderr, flush=True)
    result = measure(folder, options.faults, options.seed, options.inference)
    if result["passed"] and not options.keep:
        shutil.rmtree(folder)
    if options.json:
        # Ratios are ours ÷ a peer's, and this benchmark has only checks.
        print(json.dumps({"machine": machine(), **result, "ratios": {}}, indent=2))
    else:
        show(result)
    sys.exit(0 if result["passed"] else 1)


if __name__ == "__main__":
    main()
