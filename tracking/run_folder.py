"""The folder in which a run keeps its config, metrics, logs, policies and checkpoints."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Self

from ..agents.policy.file import BEST, LAST
from ..configs.loading import RUN_CONFIG, RUN_MARKER, dump_config
from ..configs.schema import Config
from ..core.errors import ConfigError
from ..core.spec import EnvSpec
from ..storage.files import BusyError, is_locked, lock_folder, read_bytes, user_path, write_atomic
from ..storage.upgrade import RUN

POLICIES = "policies"
# The kinds of what a run starts from.
WEIGHTS, DEMONSTRATIONS, OPPONENTS = "weights", "demonstrations", "opponents"
_LOCK_TRIES = 5
_LONGEST_NAME = 120


@dataclasses.dataclass(frozen=True)
class Marker:
    """`run.json`, which makes a folder a run. `config` is the text with which it last trained."""

    id: str
    spec: EnvSpec | None
    config: str | None = None

    def dump(self) -> bytes:
        fields = {"format": RUN.number} | dataclasses.asdict(self)
        return json.dumps(fields, indent=2).encode() + b"\n"


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


class RunFolder:
    """The paths in a run's folder, and what creates and locks it. `StoredRun` reads it."""

    def __init__(self, path: Path) -> None:
        self.path = path = user_path(path).absolute()
        self.marker = path / RUN_MARKER
        self.config = path / RUN_CONFIG
        self.metrics = path / "metrics.jsonl"
        self.provenance = path / "provenance.jsonl"
        self.processes = path / "processes.json"
        self.contact = path / "coordinator.json"
        self.summary = path / "summary.json"
        self.best = path / BEST
        self.last = path / LAST
        self.checkpoints = path / "checkpoints"
        self.states = self.checkpoints / "coordinator"
        self.learner = self.checkpoints / "learner"
        self.policies = path / POLICIES
        self.tensorboard = path / "tensorboard"
        self.logs = path / "logs"
        self.results = self.summary, self.best, self.last
        records = self.metrics, self.provenance, self.processes, self.contact
        self._files = self.config, *records, *self.results

    @classmethod
    def fresh(cls, name: str) -> Self:
        """Creates a new, empty folder in `runs/`, named after `name` and the time."""
        stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count():
            folder = cls(Path(f"{stem}-{attempt}" if attempt else stem))
            with folder.writing(), contextlib.suppress(FileExistsError):
                folder.path.mkdir(parents=True)
                return folder
        raise AssertionError

    def holds_run(self) -> bool:
        with self.writing():
            return self.marker.exists() or self.has_traces_of_run()

    def runs_inside(self) -> list["RunFolder"]:
        return [one for one in map(RunFolder, sorted(self.path.glob("*/"))) if one.holds_run()]

    def has_traces_of_run(self) -> bool:
        """Whether its other files show it to be a run, even if it has lost its marker."""
        has_policy = self.best.exists() or self.last.exists()
        return (has_policy and self.config.exists()) or any(self.states.glob("state-*.npz"))

    def check_unused(self) -> None:
        """Raises ConfigError if the folder holds a run, or any file that one would overwrite."""
        if self.holds_run():
            raise ConfigError(
                f"--run-dir: {self.path} already holds a run. Go on with `qtroupe resume`, "
                "or choose another folder."
            )
        for file in (*self._files, self.checkpoints):
            if file.exists():
                raise ConfigError(
                    f"--run-dir: {self.path} already holds {file.name}, which a run would "
                    "overwrite. Choose another folder."
                )

    def lock(self) -> BinaryIO:
        """Takes the folder for this process until the result is closed, or raises ConfigError."""
        for _ in range(_LOCK_TRIES):  # `is_held` takes the lock for an instant
            with contextlib.suppress(BusyError):
                return lock_folder(self.path)
            time.sleep(0.02)
        raise ConfigError(f"{self.path} is in use by a live run, and two cannot own one folder")

    def is_held(self) -> bool:
        """Whether a live run has the folder locked."""
        return is_locked(self.path)

    def create(self, config: Config, spec: EnvSpec) -> None:
        """Makes an unused folder a new run, by writing its config and its marker."""
        self.check_unused()
        text = dump_config(config)
        self.write(self.config, text.encode())
        self.write(self.marker, Marker(new_run_id(), spec, text).dump())

    def write(self, path: Path, data: bytes) -> None:
        """Writes one of the folder's files atomically, or raises ConfigError."""
        with self.writing():
            write_atomic(path, data)

    def read_identity(self) -> dict[Path, bytes]:
        """The files without which its checkpoints are no run, for `restore_identity`."""
        return {path: read_bytes(path) for path in (self.config, self.marker) if path.exists()}

    def restore_identity(self, files: dict[Path, bytes]) -> None:
        """Makes the folder a run again if it was deleted meanwhile, as far as the disk allows."""
        with contextlib.suppress(OSError):
            self.states.mkdir(parents=True, exist_ok=True)
            for path, data in files.items():
                if not path.exists():
                    write_atomic(path, data)

    def abandon(self) -> None:
        """Frees the folder of a run that never started, for the corrected command to use."""
        for file in (self.marker, *self._files):
            file.unlink(missing_ok=True)
        shutil.rmtree(self.checkpoints, ignore_errors=True)

    def origin(self, kind: str) -> Path:
        return self.checkpoints / "start" / f"{kind}.npz"

    def log_of(self, role: str, index: int) -> Path:
        """The path of a role's log file. It creates `logs/` if need be."""
        with self.writing():
            self.logs.mkdir(parents=True, exist_ok=True)
        return self.logs / f"{role}-{index}.log"

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns an OSError within this block into a ConfigError about `--run-dir`."""
        try:
            yield
        except OSError as error:
            raise ConfigError(f"--run-dir: cannot write to {self.path}: {error}") from None


def short_names(paths: Sequence[Path]) -> list[str]:
    """Names for some paths: each without the leading folders that all share."""
    paths = [path.absolute() for path in paths]
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]


def run_name(point: list[str], seed: int) -> str:
    """A sweep's name for a run, as in `agent.n_step=3,seed=2`. One that is cut ends in a digest."""
    whole = ",".join([*(one for one in point if not one.startswith("seed=")), f"seed={seed}"])
    name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", whole.replace(", ", "-"))
    if name == whole and len(name) <= _LONGEST_NAME:
        return name
    return f"{name[-_LONGEST_NAME:]},{hashlib.sha256(whole.encode()).hexdigest()[:6]}"


def grid_keys(name: str) -> list[str] | None:
    """The keys of the grid, apart from the seed. None if a sweep did not give this name."""
    if not (match := re.fullmatch(r"(.*,)?seed=\d+(,[0-9a-f]{6})?", name)):
        return None
    return re.findall(r"(?:^|,)([\w.+-]+)=", match[1] or "")
