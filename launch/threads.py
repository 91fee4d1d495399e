"""How many threads each process may use."""

import math
import os
from pathlib import Path

_POOL_SIZES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_MAX_LEARNER_THREADS = 8
_CGROUPS = Path("/sys/fs/cgroup")


def start_with_one_thread() -> None:
    """Call before NumPy or torch is imported. Left alone, each takes every core of the machine."""
    os.environ.update(dict.fromkeys(_POOL_SIZES, "1"))


def usable_cpus() -> int:
    """The least of the affinity mask and any container or job quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cpus, cpu_quota(_CGROUPS, Path("/proc/self/cgroup")))))


def cpu_quota(root: Path, membership: Path) -> float:
    """The tightest quota of this process's control group and its parents, in version 1 or 2."""
    quota = math.inf
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for folder in (Path(group), *Path(group).parents):
            paths = [root / controllers / folder.relative_to("/") / name for name in files]
            if all(path.exists() for path in paths):
                time, period = " ".join(path.read_text() for path in paths).split()
                if time.isdecimal():  # else "max" or "-1"
                    quota = min(quota, int(time) / int(period))
    return quota


def learner_threads(cpus: int, neighbours: int, learners: int, heavy: bool) -> int:
    """Leaves a CPU to each actor and replay process of this host, and shares out the rest.

    A small network gets one thread, since its operations are shorter than the handover to another.
    """
    return max(1, min((cpus - neighbours) // learners, _MAX_LEARNER_THREADS)) if heavy else 1
