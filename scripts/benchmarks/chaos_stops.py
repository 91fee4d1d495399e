"""Faults after which roles must exit by themselves: signals to stop, and hung environments."""

import os
import signal
import time
from collections.abc import Callable

from chaos_audit import Auditor, Problems
from chaos_cluster import INTERRUPTED, Cluster, StuckError
from chaos_faults import RECOVERY_SECONDS, Record, Recovery, came_back_with
from chaos_schedule import Stop

_CRASHED = 1
_HELD = {"learner": "weights_updates", "replay": "stored_steps"}


def deal_stop(cluster: Cluster, auditor: Auditor, problems: Problems, stop: Stop) -> Record:
    """Ends a role, checks that it has saved all that it held, and starts it again."""
    target = cluster.find(stop.role, stop.index)
    leaving = cluster.services if stop.role == "coordinator" else [target]
    what = f"{stop.kind} of {target.name}" + " in a slow update" * stop.in_slow_update
    if stop.in_slow_update:
        request = cluster.ask("slow", cluster.find("learner"))
        _until(lambda: not request.exists(), "a slow update")
    report = cluster.wait_for(
        what, lambda r: all(one.row(r) for one in leaving if one.role in _HELD), RECOVERY_SECONDS
    )
    held = {
        one: row["counters"][_HELD[one.role]]
        for one in leaving
        if one.role in _HELD and (row := one.row(report))
    }
    stacks, started = _stacks_shown(cluster), time.monotonic()
    if stop.kind == "hang":
        cluster.ask("hang", target)
    else:
        os.kill(target.pid, signal.Signals[stop.kind])
    _until(lambda: all(one.status is not None for one in leaving), f"the exit after {what}")
    record: Record = {"role": stop.role, "kind": stop.kind, "in_slow_update": stop.in_slow_update}
    record["exit_seconds"] = round(time.monotonic() - started, 2)

    stored = {}
    for one in leaving:
        if one.status != (_CRASHED if stop.kind == "hang" else INTERRUPTED):
            problems["no_unplanned_exit"].append(f"{what}: {one.name} ended with {one.status}")
        if orphans := one.host.pids():
            problems["no_orphan"].append(f"{what}: {one.name} left {sorted(orphans)} behind")
        if one.store and (newest := auditor.read(auditor.copy(one))):
            stored[one] = newest.amount
    if stop.kind == "hang" and _stacks_shown(cluster) == stacks:
        problems["hang_shown"].append(f"{what}: the coordinator showed no stack")
    for one in leaving:
        cluster.start(one)
    recovery = Recovery(cluster, leaving)
    recovery.wait(what)
    for one, amount in held.items():
        saved, back = stored.get(one, 0), came_back_with(one, recovery.first_counters[one])
        if not amount <= saved <= back:
            problems["no_loss"].append(
                f"{what}: {one.name} held {amount}, saved {saved} and came back with {back}"
            )
    return record | {"recovery_seconds": max(recovery.seconds.values())}


def _stacks_shown(cluster: Cluster) -> int:
    return cluster.output_of(cluster.find("coordinator")).read_text().count("hanging_env.py")


def _until(reached: Callable[[], bool], what: str) -> None:
    """Restarts nothing meanwhile, unlike the cluster's own waits."""
    deadline = time.monotonic() + RECOVERY_SECONDS
    while not reached():
        if time.monotonic() > deadline:
            raise StuckError(f"{what}: not within {RECOVERY_SECONDS} s")
        time.sleep(0.02)
