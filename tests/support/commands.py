"""Runs `qtroupe` as a user would, and ends what it started."""

import contextlib
import json
import subprocess
import sys
import time

import psutil

from qtroupe.launch import ConfigError, RunError
from qtroupe.replay.shard import Shard
from qtroupe.replay.snapshots import Snapshots
from qtroupe.roles.addresses import reserve_port
from qtroupe.storage.archive import ArchiveSeries
from qtroupe.storage.upgrade import SNAPSHOT
from qtroupe.tools.status import fetch_status
from qtroupe.tracking.run_folder import RunFolder
from qtroupe.tracking.stored_run import StoredRun
from support.forked import Forked
from support.rig import plan_of


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


_RESERVED = []


def free_address():
    _RESERVED.append(reserve_port())
    return f"tcp://127.0.0.1:{_RESERVED[-1].getsockname()[1]}"


def restore_shard(run_dir):
    """Replay as the run's newest snapshot has it."""
    folder = RunFolder(run_dir)
    run = StoredRun(folder)
    plan = plan_of(run.config.current, run.spec)
    series = ArchiveSeries(folder.checkpoints / "replay-0", SNAPSHOT, run.id, 2)
    with contextlib.closing(Snapshots(series, 60)) as snapshots:
        return snapshots.restore(lambda: Shard(plan.config, plan.layout))


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _completed(process):
    output = process.communicate(timeout=200)
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


class Commands:
    """`start` and `run` use a new interpreter. `fork` and `invoke` save its seconds of imports."""

    def __init__(self, folder):
        self.folder, self.run_dir = folder, folder / "run"
        self._started = []

    def config(self, tree):
        (self.folder / "config.yaml").write_text(json.dumps(tree))
        return "config.yaml"

    def start(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [sys.executable, "-P", "-m", "qtroupe.launch", *map(str, arguments)]
        self._started.append(subprocess.Popen(command, cwd=self.folder, **options))
        return self._started[-1]

    def fork(self, *arguments, **options):
        self._started.append(Forked(list(map(str, arguments)), self.folder, **options))
        return self._started[-1]

    def run(self, *arguments):
        return _completed(self.start(*arguments))

    def invoke(self, *arguments, **options):
        return _completed(self.fork(*arguments, **options))

    def script(self, code):
        """Runs code as `__main__` of a fork, and returns what it prints."""
        result = self.invoke("-c", code)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def read(self, name):
        return json.loads((self.run_dir / name).read_text())

    def metrics(self, kind):
        path = self.run_dir / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [row for row in map(json.loads, lines) if row["kind"] == kind]

    def wait_for_updates(self):
        until(lambda: any(row["updates"] for row in self.metrics("progress")))

    def pids(self):
        return {(row["role"], row["index"]): row["pid"] for row in self.read("processes.json")}

    def survivors(self):
        return [role for role, pid in self.pids().items() if alive(pid)]

    def end_all(self):
        for process in self._started:
            process.kill()
            process.communicate()


def status(target, key_file=None):
    with contextlib.suppress(RunError, ConfigError):
        return fetch_status(str(target), key_file)
    return {"roles": [], "updates": 0}


def wait_until_whole(target, roles, key_file=None, without=()):
    """Until this many roles are ready, none of them an old process, and training moves again."""

    def whole():
        report = status(target, key_file)
        ready = [r for r in report["roles"] if r["state"] == "ready" and r["pid"] not in without]
        return len(ready) == roles and report

    updates = until(whole)["updates"]
    until(lambda: status(target, key_file)["updates"] > updates + 5)
    return status(target, key_file)
