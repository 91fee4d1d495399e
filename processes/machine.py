"""This machine: what a process may really use of it, in a container or a job too, and its name."""

import contextlib
import ctypes
import hashlib
import math
import os
import platform
import resource
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/proc/cpuinfo")
_MEMBERSHIP = Path("/proc/self/cgroup")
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
    return max(1, int(min(cpus, cpu_quota(_CGROUPS, _MEMBERSHIP))))


def usable_memory() -> tuple[float, str]:
    """The memory limit in bytes, and words for whose limit it is, to use in messages."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    quota = memory_quota(_CGROUPS, _MEMBERSHIP)
    return (quota, "this container or job") if quota < installed else (installed, "this machine")


def raise_file_limit() -> float:
    """Raises this process's limit on open files as far as it may, and returns the new limit."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (most, max(allowed, _MACOS_FILES)):  # macOS reports no hard limit, but has one
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
            allowed = wanted
            break
    return math.inf if allowed == resource.RLIM_INFINITY else allowed


def open_files() -> list[int]:
    """This process's file descriptors, with the one that listing them has used and closed."""
    return [int(name) for name in os.listdir("/dev/fd")]  # noqa: PTH208


def processor() -> str:
    """The processor's name. Linux adds its model, as a virtual machine may hide it in the name."""
    facts = {}
    for line in _CPUS.read_text().partition("\n\n")[0].splitlines() if _CPUS.exists() else []:
        name, _, value = line.partition(":")
        facts[name.strip()] = value.strip()
    if "model name" not in facts:
        return platform.machine()
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"


def peak_memory() -> int:
    """The most resident memory that this process has had, in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def cpu_quota(root: Path, membership: Path) -> float:
    """The tightest cgroup limit on CPU time, in CPUs, or infinity."""
    limits = _limits(root, membership, "cpu", ["cfs_quota_us", "cfs_period_us"])
    return min((time / period for time, period in limits), default=math.inf)


def memory_quota(root: Path, membership: Path) -> float:
    """The tightest cgroup limit on memory, in bytes, or infinity."""
    limits = _limits(root, membership, "memory", ["limit_in_bytes"])
    return min((size for (size,) in limits), default=math.inf)


def _limits(root: Path, membership: Path, controller: str, v1: list[str]) -> Iterator[list[int]]:
    """Yields a controller's limits on this process's cgroup and its parents, in version 1 or 2."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for folder in (Path(group), *Path(group).parents):
            folder = root / controllers / folder.relative_to("/")
            paths = [folder / f"{controller}.{name}" for name in (v1 if controllers else ["max"])]
            if all(path.exists() for path in paths):
                numbers = " ".join(path.read_text() for path in paths).split()
                if numbers[0].isdecimal():  # else "max" or "-1"
                    yield [int(number) for number in numbers]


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
