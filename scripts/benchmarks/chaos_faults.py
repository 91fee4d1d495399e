"""Deals faults to a cluster, and times its recovery."""

import os
import signal
import time
import zipfile
from pathlib import Path
from typing import Any

from chaos_audit import Auditor, Copy, Problems
from chaos_cluster import CHECKPOINT_SECONDS, Cluster, Report, Service
from chaos_schedule import NetworkFault, Round
from commands import end

RECOVERY_SECONDS = 120
_WORK = {
    "replay": "collected_steps",
    "learner": "updates",
    "inference": "answered_steps",
    "actor": "env_steps",
}

Record = dict[str, Any]


class Recovery:
    """A role has recovered when it is heard from again and its count of work has risen."""

    def __init__(self, cluster: Cluster, replaced: list[Service]) -> None:
        self.seconds: dict[Service, float] = {}
        self.first_counters: dict[Service, dict[str, float]] = {}
        self._cluster, self._replaced, self._started = cluster, replaced, time.monotonic()

    def wait(self, what: str) -> None:
        self._cluster.wait_for(f"recovery from {what}", self._observe, RECOVERY_SECONDS)

    def _observe(self, report: Report) -> bool:
        elapsed, services = time.monotonic() - self._started, self._cluster.services
        rows = {
            service: row
            for service in services
            if (row := service.row(report)) and row["silent_seconds"] < elapsed
        }
        for service, row in rows.items():
            if row["counters"] and self._works(service, row["counters"]):
                self.seconds.setdefault(service, round(elapsed, 2))
        if report["phase"] == "running" and len(rows) == len(services) - 1:
            self.seconds.setdefault(self._cluster.find("coordinator"), round(elapsed, 2))
        return len(self.seconds) == len(services)

    def _works(self, service: Service, counters: dict[str, float]) -> bool:
        first, new = self.first_counters.setdefault(service, counters), service in self._replaced
        if service.role == "evaluator":  # one that was only frozen may be between evaluations
            return not new or counters["played_steps"] > 0
        work = _WORK[service.role]
        return counters[work] > (0 if new else first[work])


def deal_round(cluster: Cluster, auditor: Auditor, problems: Problems, plan: Round) -> list[Record]:
    # The learner first: it writes no checkpoint once another fault has stopped its updates.
    faults = sorted(plan.faults, key=lambda fault: fault.role != "learner")
    victims = {cluster.find(fault.role, fault.index): fault for fault in faults}
    records: dict[Service, Record] = {}
    copies: dict[Service, Copy] = {}

    def replace(service: Service) -> None:
        assert service.process
        end(service.process)
        if service.store:
            copies[service] = auditor.copy(service)
        if orphans := service.host.pids():
            problems["no_orphan"].append(f"{service.name} left {sorted(orphans)} behind")
        cluster.start(service)

    for service, fault in victims.items():
        draft = _freeze_in_write(service) if fault.in_write else None
        records[service] = {
            "role": fault.role,
            "kind": fault.kind,
            "alone": len(victims) == 1,
            "aimed_at_write": fault.in_write,
            "in_write": draft is not None,
            "draft_incomplete": draft is not None and not zipfile.is_zipfile(draft),
        }
        if fault.kind == "kill":
            replace(service)
        else:
            _freeze(service)
    if frozen := [service for service, fault in victims.items() if fault.kind != "kill"]:
        cluster.pass_time(plan.frozen_seconds)
    for service in frozen:
        records[service]["frozen_seconds"] = round(plan.frozen_seconds, 1)
        if victims[service].kind == "freeze":
            os.kill(service.pid, signal.SIGCONT)
        else:
            replace(service)

    recovery = Recovery(cluster, [one for one, fault in victims.items() if fault.kind != "freeze"])
    recovery.wait(" and ".join(f"{fault.kind} of {one.name}" for one, fault in victims.items()))
    for service, record in records.items():
        record["recovery_seconds"] = recovery.seconds[service]
        record["run_recovery_seconds"] = max(recovery.seconds.values())
    for service, copy in copies.items():
        if held := auditor.read(copy):
            came_with = came_back_with(service, recovery.first_counters[service])
            records[service] |= {
                "stored": held.amount,
                "came_back_with": came_with,
                "stored_age_seconds": round(held.age_seconds, 1),
            }
            if came_with < held.amount:
                problems["no_loss"].append(
                    f"{service.name} had stored {held.amount}, and came back with {came_with}"
                )
    return list(records.values())


def deal_network_fault(cluster: Cluster, fault: NetworkFault) -> Record:
    proxies = cluster.proxies.values()

    def proxy_hits() -> int:
        return sum(proxy.cuts + proxy.delayed for proxy in proxies)

    before = proxy_hits()
    if fault.kind == "partition":
        cluster.network.isolate(cluster.find(fault.role).host)
    elif fault.kind == "loss":
        cluster.network.lose_packets(round(100 * fault.amount))
    for proxy in proxies:
        proxy.delay = fault.amount if fault.kind == "delay" else 0
        proxy.cut_chance = fault.amount if fault.kind == "cuts" else 0
    cluster.pass_time(fault.seconds)
    for proxy in proxies:
        proxy.delay = proxy.cut_chance = 0
    hits = cluster.network.heal() if fault.kind in ("partition", "loss") else proxy_hits() - before
    cluster.reconnect()
    recovery = Recovery(cluster, [])
    recovery.wait(fault.kind)
    return {
        "kind": f"{fault.kind} of {fault.role}" if fault.role else fault.kind,
        "seconds": fault.seconds,
        "hits": hits,  # packets dropped, reads delayed or connections cut
        "recovery_seconds": max(recovery.seconds.values()),
    }


def came_back_with(service: Service, counters: dict[str, float]) -> int:
    if service.role == "learner":
        return int(counters["weights_updates"] - counters["updates"])
    return int(counters["stored_steps"])


def _freeze(service: Service) -> None:
    os.kill(service.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, service.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def _freeze_in_write(service: Service) -> Path | None:
    """The draft that the frozen process was writing. None, and not frozen, if none was caught."""
    assert service.store
    deadline, suffix = time.monotonic() + 4 * CHECKPOINT_SECONDS, f".{service.pid}.tmp"
    while time.monotonic() < deadline:
        if any(path.name.endswith(suffix) for path in service.store.iterdir()):
            _freeze(service)
            if draft := next(service.store.glob(f".*{suffix}"), None):
                return draft
            os.kill(service.pid, signal.SIGCONT)
        time.sleep(0.0003)
    return None
