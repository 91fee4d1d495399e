"""Reads back what the roles have stored, and notes whatever is damaged, lost or doubled."""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from chaos_cluster import WORKLOADS, Cluster, Service
from plans import plan_for

from qtroupe.agents.policy.file import read_policy
from qtroupe.core.errors import ConfigError
from qtroupe.replay.blocks import SERIAL
from qtroupe.replay.shard import Shard
from qtroupe.replay.snapshots import Snapshots
from qtroupe.storage.archive import ArchiveSeries, DamagedError
from qtroupe.storage.upgrade import CHECKPOINT, SNAPSHOT, STATE
from qtroupe.tracking.run_folder import RunFolder
from qtroupe.tracking.stored_run import StoredRun

_FORMATS = {"coordinator": STATE, "replay": SNAPSHOT, "learner": CHECKPOINT}

Problems = dict[str, list[str]]  # by the name of the check that they fail


@dataclass(frozen=True)
class Copy:
    """A role's stored files as they were at one moment."""

    role: str
    folder: Path
    taken_at: float


@dataclass(frozen=True)
class Held:
    """The newest checkpoint or snapshot of a copy."""

    amount: int  # updates of the learner, or steps in replay
    age_seconds: float


class Auditor:
    def __init__(self, cluster: Cluster, scratch: Path, problems: Problems) -> None:
        self.counts: Counter[str] = Counter()
        self._scratch, self._problems = scratch, problems
        self._run = RunFolder(cluster.find("coordinator").folder)
        stored = StoredRun(self._run)
        assert stored.spec
        sys.path.append(str(WORKLOADS))  # for the trial of the run's algorithm
        self._run_id, self._plan = stored.id, plan_for(stored.config.current, stored.spec)
        # Of the snapshot that was restored last.
        self._blocks: dict[int, bytes] = {}
        self._added = self._steps = 0

    def copy(self, service: Service) -> Copy:
        """By hard links, which is quick, so that reading need not hold a restart up."""
        store = service.store
        assert store

        def listing() -> set[Path]:
            return {path for path in store.iterdir() if not path.name.startswith(".")}

        while True:  # a live role may replace a file meanwhile
            folder, paths = Path(tempfile.mkdtemp(dir=self._scratch)), listing()
            with contextlib.suppress(FileNotFoundError):
                for path in paths:
                    os.link(path, folder / path.name)
                if listing() == paths:
                    return Copy(service.role, folder, time.time())
            shutil.rmtree(folder)

    def read(self, copy: Copy) -> Held | None:
        """Copies of replay must be read in the order in which they were taken."""
        series = ArchiveSeries(copy.folder, _FORMATS[copy.role], self._run_id, keep=1)
        try:
            for path in copy.folder.glob("*.damaged"):
                self._problems["readable"].append(f"{copy.role} set {path.name} aside")
            for path in copy.folder.glob("*.npz"):
                self.counts["files_read"] += 1
                for name, *_ in series.read(path).facts.get("pieces", []):
                    if not (copy.folder / name).exists():
                        raise DamagedError(f"{path.name} lacks {name}")
            if copy.role == "coordinator":
                self._read_policies()
            if copy.role == "coordinator" or not series.paths():
                return None
            newest = series.paths()[0]
            age = copy.taken_at - newest.stat().st_mtime
            if copy.role == "learner":
                return Held(series.read(newest).facts["updates"], age)
            return Held(self._restore(series, newest.name), age)
        except (DamagedError, ConfigError) as error:
            self._problems["readable"].append(f"{copy.role}: {error}")
            return None
        finally:
            series.close()
            shutil.rmtree(copy.folder)

    def _read_policies(self) -> None:
        for path in (self._run.best, self._run.last):
            if path.exists():
                self.counts["files_read"] += 1
                read_policy(path)

    def _restore(self, series: ArchiveSeries, name: str) -> int:
        with contextlib.closing(Snapshots(series, every=1)) as snapshots:
            table = snapshots.restore(lambda: Shard(self._plan.config, self._plan.layout)).table
        columns = table.blocks.export(table.blocks.serials(), 2**62)
        serials = columns.pop(SERIAL).tolist()
        blocks = {
            serial: hashlib.sha1(b"".join(row.tobytes() for row in rows)).digest()
            for serial, *rows in zip(serials, *columns.values(), strict=True)
        }
        # CartPole starts from random floats, so two honest blocks never match.
        if doubled := len(blocks) - len(set(blocks.values())):
            self._problems["no_block_twice"].append(f"{name} holds {doubled} blocks twice")
        # A replay that came back with less gives the lost blocks' serial numbers to others.
        changed = sum(blocks[s] != self._blocks.get(s) for s in blocks if s < self._added)
        if changed or table.blocks.added < self._added or table.steps < self._steps:
            self._problems["no_loss"].append(
                f"{name} does not continue the snapshot before: {changed} blocks changed, "
                f"{self._added} → {table.blocks.added} added, {self._steps} → {table.steps} steps"
            )
        self.counts["snapshots_restored"] += 1
        self.counts["blocks_compared"] += sum(serial >= self._added for serial in blocks)
        self.counts["blocks_stored"] = table.blocks.added
        self._blocks, self._added, self._steps = blocks, table.blocks.added, table.steps
        return table.steps
