"""The CPUs, memory and files that this process may really use, in a container or a job too."""

import contextlib
import ctypes
import math
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/proc/cpuinfo")
_MEMBERSHIP = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MACOS_FILES = 10_240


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
