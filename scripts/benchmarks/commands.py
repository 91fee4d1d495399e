"""Starting `qtroupe` commands, and reading what Linux says about a process."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_CPUS = Path("/proc/cpuinfo")


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", "qtroupe.launch", *map(str, arguments)]


def workload(name: str) -> str:
    """A file in `workloads/`, or else a preset."""
    file = Path(__file__).with_name("workloads") / f"{name}.yaml"
    return str(file) if file.exists() else name


def end(process: subprocess.Popen[Any], patience: float = 0) -> None:
    """Asks first if there is time to, and kills what is left."""
    if patience and process.poll() is None:
        process.terminate()
        try:
            process.wait(patience)
        except subprocess.TimeoutExpired:
            process.kill()
    process.kill()
    process.wait()


def resident_mib(pid: int) -> float | None:
    """None if the process has gone."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    except OSError:
        return None
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20 or None


def proportional_mib(pid: int) -> float:
    """With shared pages divided among those who share them, so that sums are right."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(rollup.partition("\nPss:")[2].split()[0]) / 1024


def cpu_seconds(pid: int) -> float:
    """Of all its threads, in user and kernel mode."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def processor() -> str:
    """The processor's name. Linux adds its model, as a virtual machine may hide it in the name."""
    first = _CPUS.read_text().partition("\n\n")[0] if _CPUS.exists() else ""
    facts = dict(re.findall(r"^(.*?)\s*: (.*?) *$", first, re.MULTILINE))
    if "model name" not in facts:
        return platform.machine()
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"


def machine() -> dict[str, Any]:
    return {
        "cpus": os.cpu_count(),
        "platform": platform.platform(),
        "load": os.getloadavg(),
        "processor": processor(),
    }


def wait_for_seconds(run: subprocess.Popen[Any], folder: str, seconds: float) -> dict[str, Any]:
    """A run's status, once it has been going for this long."""
    from qtroupe.launch import ConfigError, RunError  # late, since peers import this module
    from qtroupe.tools.status import fetch_status

    while run.poll() is None:
        time.sleep(0.5)
        with contextlib.suppress(ConfigError, RunError):
            if (report := fetch_status(folder, None)).get("seconds", 0) >= seconds:
                return report
    raise SystemExit(f"the run ended with status {run.returncode}")
