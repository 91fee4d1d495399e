"""The folder in which a run keeps its config, metrics, logs and policies."""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from ..agents.policy_file import BEST, LAST
from ..configs.loading import dump_config, load_config
from ..configs.schema import Config
from ..core.errors import ConfigError
from ..core.files import check_format, user_path, write_atomic

FORMAT = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = user_path(path).absolute()
        self.marker = path / "run.json"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.processes = path / "processes.json"
        self.summary = path / "summary.json"
        self.best = path / BEST
        self.last = path / LAST
        self.tensorboard = path / "tensorboard"
        self.logs = path / "logs"

    @classmethod
    def fresh(cls, name: str) -> Self:
        stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count():
            folder = cls(Path(f"{stem}-{attempt}" if attempt else stem))
            with folder._writing(), contextlib.suppress(FileExistsError):
                folder.path.mkdir(parents=True)
                return folder
        raise AssertionError

    def check_unused(self) -> None:
        with self._writing():
            used = self.marker.exists()
        if used:
            raise ConfigError(f"--run-dir: {self.path} already holds a run. Choose another folder.")
        for file in self._files():
            if file.exists():
                raise ConfigError(
                    f"--run-dir: {self.path} already holds {file.name}, which a run would "
                    "overwrite. Choose another folder."
                )

    def create(self, config: Config) -> None:
        self.check_unused()
        with self._writing():
            self.logs.mkdir(parents=True, exist_ok=True)
            # Exclusive, so of two runs that start together just one gets the folder.
            with self.marker.open("x") as marker:
                json.dump({"format": FORMAT}, marker)
            write_atomic(self.config, dump_config(config).encode())

    def abandon(self) -> None:
        """Frees the folder of a run that never started, for the corrected command to use."""
        for file in (self.marker, *self._files()):
            file.unlink(missing_ok=True)

    def read_config(self) -> Config:
        try:
            check_format(self.marker, json.loads(self.marker.read_bytes())["format"], FORMAT)
        except ConfigError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ConfigError(f"{self.path} is no run folder: {error}") from None
        return load_config(self.config)

    def log_of(self, role: str, index: int) -> Path:
        with self._writing():
            self.logs.mkdir(parents=True, exist_ok=True)
        return self.logs / f"{role}-{index}.log"

    def _files(self) -> tuple[Path, ...]:
        return self.config, self.metrics, self.processes, self.summary, self.best, self.last

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"--run-dir: cannot write to {self.path}: {error}") from None
