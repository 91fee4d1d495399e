"""This machine: what a process may really use of it, in a container or a job too, and its name."""

import contextlib
import ctypes
import hashlib
import math
import os
import resource
import socket
import sys
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_VERSION_1_FILES = {"cpu": ["cfs_quota_us", "cfs_period_us"], "memory": ["limit_in_bytes"]}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MACOS_FILES = 10_240
_MAX_LEARNER_THREADS = 8
_MAX_PREFETCH_THREADS = 4
GPU_LEARNER_CPUS = _MAX_PREFETCH_THREADS  # its own thread mostly waits
LEARNER_CPUS = "QTROUPE_LEARNER_CPUS"  # set by a job that knows who else runs on the node
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def usable_cpus() -> int:
    """The number of CPUs to plan for: the least of the affinity mask and any cgroup quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cpus, quota("cpu"))))


def usable_memory() -> tuple[float, str]:
    """The memory limit in bytes, and words for whose limit it is, to use in messages."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = quota("memory")
    return (limit, "this container or job") if limit < installed else (installed, "this machine")


def raise_file_limit() -> float:
    """Raises this process's limit on open files as far as it may, and returns the new limit."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (most, max(allowed, _MACOS_FILES)):  # macOS reports no hard limit, but has one
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
            allowed = wanted
            break
    return math.inf if allowed == resource.RLIM_INFINITY else allowed


def peak_memory() -> int:
    """The most resident memory that this process has had, in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def quota(controller: str) -> float:
    """The tightest limit of this process's cgroups, in CPUs or in bytes, or else infinity."""
    tightest = math.inf
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        names = _VERSION_1_FILES[controller] if controllers else ["max"]
        for folder in (Path(group), *Path(group).parents):
            folder = _CGROUPS / controllers / folder.relative_to("/")
            with contextlib.suppress(OSError):
                texts = [(folder / f"{controller}.{name}").read_text() for name in names]
                amount, *period = " ".join(texts).split()
                if amount.isdecimal():  # else "max" or "-1"
                    tightest = min(tightest, int(amount) / int(period[0] if period else 1))
    return tightest


def keep_freed_memory() -> None:
    """Stops glibc from handing an update's tensors back, only for the next to fault them in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_MMAP_THRESHOLD, 2**25)


def start_with_one_thread() -> None:
    """Limits the thread pools of OpenMP and BLAS to one thread each.

    Call it before NumPy or torch is imported. Left alone, each takes every core of the machine.
    """
    os.environ.update(ONE_THREAD)


def learner_threads(cpus: int, neighbours: int, learners: int, heavy: bool) -> int:
    """How many threads each of this host's `learners` should compute on.

    It leaves a CPU to each of the `neighbours`, the host's actor and replay processes, and shares
    out the rest. A network that is not `heavy` gets one thread, since its operations are shorter
    than the handover to another.
    """
    return max(1, min((cpus - neighbours) // learners, _MAX_LEARNER_THREADS)) if heavy else 1


def prefetch_threads(cpus: float, packed: bool, gpu: bool) -> int:
    """How many threads should prepare the learner's batches. With 0, it does that itself.

    One thread decodes far faster than a CPU updates. A GPU can outrun several.
    """
    return int(min(cpus, _MAX_PREFETCH_THREADS)) if packed and gpu else int(packed or gpu)


def machine_identity() -> str:
    """The same for all processes on one running kernel, in whichever container."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def network_identity() -> str:
    """The same for all processes that share one loopback interface."""
    try:
        namespace = Path("/proc/self/ns/net").readlink()
    except OSError:
        namespace = ""
    return hashlib.sha256(f"{machine_identity()} {namespace}".encode()).hexdigest()[:16]
