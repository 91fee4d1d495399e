"""The one way to open an existing run, for every command.

It uses what is whole, names what is not, and changes nothing. Each file is read when it is first
needed, so a command reports the files on which its result depends.
"""

import contextlib
import functools
import json
import logging
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from ..agents.policy.file import StoredPolicy, read_policy
from ..core.errors import ConfigError
from ..core.fitting import misfit
from ..core.spec import EnvSpec
from ..storage.archive import Archive, DamagedError, newest_whole, read_archive, run_id_of
from ..storage.files import UnreadableError, patiently, read_bytes, read_lines
from ..storage.upgrade import CHECKPOINT, ORIGIN, RUN, SNAPSHOT, STATE
from .provenance import Start
from .run_folder import Marker, RunFolder, new_run_id
from .stored_config import StoredConfig
from .summary import Summary

Parsed = TypeVar("Parsed")
_RECENT_BYTES = 2**20  # of the metrics, which grow by about 50 MB a day
_LARGEST_COUNT = 2**63
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, RecursionError)
_LOST = (DamagedError, OSError)  # of an archive
_adapter: Any = functools.cache(TypeAdapter)  # slow to build, and a report opens many runs
_log = logging.getLogger(__name__)


class Contact(BaseModel):
    """`coordinator.json`, with which `qtroupe status` finds a live run."""

    address: str
    key_file: str | None


class StoredRun:
    """What a run folder holds. Raises ConfigError if it is no run, or one of a later release.

    `notices` lists what was not whole. Each is also logged as a warning, once.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.notices: list[str] = []
        self._policies: dict[Path, StoredPolicy | None] = {}
        self._is_ours = False
        try:
            fields = RUN.read(folder.marker, json.loads(read_bytes(folder.marker)))
            marker = _adapter(Marker).validate_python(fields)
        except ConfigError:
            raise
        except _UNREADABLE as error:
            fault = _fault(folder.marker, error)
            if not folder.has_traces_of_run():
                raise ConfigError(f"{folder.path} is no run folder: {fault}") from None
            self._notice(f"{fault}. Using what the other files say.")
            marker = self._rebuild_marker()
        self.id, self.spec, self._record = marker.id, marker.spec, marker.config

    @functools.cached_property
    def config(self) -> StoredConfig:
        """Parsed only on demand, since a new run has no need of it."""
        return StoredConfig(self.folder.config, self._record, self._notice)

    def lock(self) -> BinaryIO:
        """Takes the folder, as `RunFolder.lock` does. What is read afterwards is final."""
        lock, self._is_ours = self.folder.lock(), True
        return lock

    @property
    def is_live(self) -> bool:
        """Whether another process is writing the run."""
        return not self._is_ours and self.folder.is_held()

    def stream_metrics(self, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
        """The whole lines of `metrics.jsonl`, or of its `last_bytes`."""
        path, summary, row = self.folder.metrics, self.summary, None
        for row in self._read_lines(path, _checked_metrics, self._has_results(), last_bytes):
            yield row
        ends = summary is None or (row and row["seconds"] >= summary.seconds)
        if not (ends or self._has_named(path)):
            self._notice(f"{path} is cut: it ends before the run does")

    def latest(self, kind: str) -> dict[str, Any] | None:
        """The newest line of this kind among the recent metrics."""
        return next((row for row in reversed(self._recent_metrics) if row["kind"] == kind), None)

    @functools.cached_property
    def starts(self) -> list[Start]:
        """The whole lines of `provenance.jsonl`, which the oldest runs do not have."""
        expected = self.config.recorded is not None and self._has_results()
        return list(self._read_lines(self.folder.provenance, Start.model_validate, expected))

    @functools.cached_property
    def summary(self) -> Summary | None:
        """`summary.json`, if it is there and whole."""
        adapter, place = _adapter(Summary), {"run_dir": self.folder.path}
        return self._read(self.folder.summary, lambda one: adapter.validate_python(one | place))

    @functools.cached_property
    def ending(self) -> Summary | None:
        """How the run ended: its summary, or else what the other files say. None if it has not."""
        if self.summary or self.is_live:
            return self.summary
        state = self.state
        if not (state and state["handed_over"] and state["stop_reason"] not in (None, "failed")):
            return None
        last, best = self.policy(self.folder.last), self.policy(self.folder.best)
        if not (self.progress and last and last.reported):
            return None
        if not self.folder.summary.exists():
            self._notice(f"{self.folder.summary} is missing")
        return Summary.at(
            self.progress,
            (best or last).reported,
            last.reported,
            run_dir=self.folder.path,
            held_out=(best or last).held_out,
            stop_reason=state["stop_reason"],
            error=None,
        )

    @functools.cached_property
    def progress(self) -> dict[str, float] | None:
        """The newest counters in the metrics or the summary: steps, updates and seconds."""
        rows = self.latest("progress"), self.summary and self.summary.as_stored()
        newest = max(filter(None, rows), key=operator.itemgetter("env_steps"), default=None)
        return newest and {name: one for name, one in newest.items() if type(one) in (int, float)}

    @functools.cached_property
    def state(self) -> dict[str, Any] | None:
        """The coordinator's newest whole state."""
        folder = self.folder.states
        read = functools.partial(read_archive, kind=STATE, run_id=self.id)
        try:
            state, damaged = newest_whole(folder, STATE, read, _LOST)
        except DamagedError as error:
            self._notice(f"{error}; {folder} holds no whole state")
            return None
        for notice in damaged.values():
            self._notice(notice)
        if not state and self._has_results():
            self._notice(f"{folder} holds no whole state")
        return state and state.facts

    @property
    def confirmed_score(self) -> tuple[float, float | None] | None:
        """For a run that has met a goal: the return and the `evaluation.metric` that did."""
        if not (self.policies and (chosen := self.policies[-1].chosen_by)):
            return None
        # Where a figure chooses the best policy, the return of another may have met the goal.
        if chosen.metric is not None and self.state and (confirmed := self.state["confirmed"]):
            return confirmed[0], confirmed[1]
        return chosen.mean_return, chosen.metric

    @property
    def contact(self) -> Contact | None:
        return self._read(self.folder.contact, Contact.model_validate)

    def policy(self, path: Path) -> StoredPolicy | None:
        """One of the run's policy files, if it is there and whole."""
        if path not in self._policies:
            self._policies[path] = None
            try:
                self._policies[path] = read_policy(path)
            except ConfigError as error:
                if path.exists():
                    self._notice(str(error))
                elif self.summary and self.summary.final_eval_return is not None:
                    self._notice(f"{path} is missing")
        return self._policies[path]

    @property
    def policies(self) -> list[StoredPolicy]:
        """The last and the best policy, as far as they are whole."""
        return [one for path in (self.folder.last, self.folder.best) if (one := self.policy(path))]

    @property
    def best_file(self) -> Path:
        """The policy file that stands for the run: the best, or else the last."""
        best, last = self.folder.best, self.folder.last
        if self.policy(best):
            return best
        if not self.policy(last):
            raise ConfigError(f"there is no policy at {best}, or at {last}, that is whole")
        self._notice(f"using {last.name} in place of {best.name}")
        return last

    @property
    def had_checkpoint(self) -> bool:
        """Whether the learner has saved trained weights. A run that does not say is taken to."""
        if self.state and self.state["had_checkpoint"] is not None:
            summary = self.summary
            return self.state["had_checkpoint"] or bool(
                summary and summary.updates and not summary.error
            )
        trained = any(policy.updates for policy in self.policies)
        return trained or bool(self.progress and self.progress["updates"])

    @property
    def checkpoint_fault(self) -> str | None:
        """Why a learner in this folder cannot have back what it has saved, by the headers."""
        try:
            if newest_whole(self.folder.learner, CHECKPOINT, run_id_of, _LOST)[0]:
                return None
        except DamagedError as error:
            return f"{error}. No checkpoint is whole"
        lost = f"the run has trained, but {self.folder.learner} holds no checkpoint"
        return lost if self.had_checkpoint else None

    def newest_snapshots(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """The folder of each shard that has a whole snapshot, with the newest one's facts."""
        read = functools.partial(read_archive, kind=SNAPSHOT, run_id=self.id, arrays=False)
        for folder in sorted(self.folder.checkpoints.glob("replay-*")):
            with contextlib.suppress(DamagedError):
                if snapshot := newest_whole(folder, SNAPSHOT, read, _LOST)[0]:
                    yield folder, snapshot.facts

    def origin(self, kind: str) -> Archive | None:
        """The run's own copy of its first weights or its demonstrations, if that is whole."""
        with contextlib.suppress(*_LOST):
            return read_archive(self.folder.origin(kind), ORIGIN, self.id)

    def check_spec(self, spec: EnvSpec) -> None:
        """Raises ConfigError unless `spec` is the one with which the run was created."""
        if self.spec and (problem := misfit(spec, self.spec, "resuming")):
            raise ConfigError(
                f"env.id: the environment no longer has the spaces of {self.folder.marker}: "
                f"{problem}. Restore the environment, or its settings in {self.folder.config.name}."
            )

    def survey(self, archives: bool = True) -> None:
        """Names every file that is not whole. Of the roles' `archives` it reads the headers."""
        with self._noting():
            _ = self.config.current
        with self._noting():
            _ = self.ending, self.state
        _ = self.progress, self.starts, self.policies
        self._read(self.folder.processes, list)
        if not archives or self.is_live:  # whose archives come and go
            return
        for path in self._archives():
            if not self._has_named(path):
                with self._noting():
                    run_id_of(path)
        with self._noting():
            if not self._has_named(self.folder.learner) and self.checkpoint_fault:
                self._notice(self.checkpoint_fault)

    @functools.cached_property
    def _recent_metrics(self) -> list[dict[str, Any]]:
        return list(self.stream_metrics(_RECENT_BYTES))

    def _archives(self) -> list[Path]:
        return sorted(self.folder.checkpoints.glob("*/*.npz"))

    def _rebuild_marker(self) -> Marker:
        """Archives know the run's id, and policy files its spaces."""
        spec = next((policy.agent.env for policy in self.policies), None)
        for path in self._archives():
            with contextlib.suppress(*_LOST):
                return Marker(run_id_of(path), spec)
        return Marker(new_run_id(), spec)

    def _has_results(self) -> bool:
        return any(path.exists() for path in self.folder.results)

    def _has_named(self, path: Path) -> bool:
        return any(str(path) in notice for notice in self.notices)

    def _read(self, path: Path, parse: Callable[[Any], Parsed]) -> Parsed | None:
        """A JSON file, if it is there and whole."""
        if not path.exists():
            return None
        try:
            return parse(json.loads(read_bytes(path)))
        except _UNREADABLE as error:
            self._notice(_fault(path, error))
            return None

    def _read_lines(
        self,
        path: Path,
        parse: Callable[[Any], Parsed],
        expected: bool,
        last_bytes: int | None = None,
    ) -> Iterator[Parsed]:
        is_empty, damaged = True, []
        try:
            start = max(0, patiently(path, Path.stat).st_size - last_bytes) if last_bytes else 0
            for number, line in enumerate(read_lines(path, start), 1):
                try:
                    if not line.isspace():
                        yield parse(json.loads(line))
                        is_empty = False
                except _UNREADABLE:
                    # A live run may be in the middle of its last line.
                    if line.endswith(b"\n") or not self.is_live:
                        damaged.append(number)
        except OSError as error:
            if expected or path.exists():
                self._notice(_fault(path, error))
            return
        if damaged:
            first = "a line near its end" if start else f"line {damaged[0]}"
            more = f" and {len(damaged) - 1} more" * (len(damaged) > 1)
            self._notice(f"{path} is damaged: passing over {first}{more}")
        elif expected and is_empty:
            self._notice(f"{path} is empty")

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except (ConfigError, DamagedError, OSError, UnreadableError) as error:
            self._notice(str(error))

    def _notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)
            _log.warning("%s", text)


def _checked_metrics(row: Any) -> dict[str, Any]:
    if not (isinstance(row, dict) and isinstance(row.get("kind"), str)):
        raise ValueError("it has no kind")
    types = [*map(type, row.values())]
    numbers = types.count(str) == 1 and {*types} <= {str, int, float, bool}
    counters = row["seconds"], row["env_steps"], row["updates"]
    if not (numbers and all(0 <= counter < _LARGEST_COUNT for counter in counters)):
        raise ValueError("it should have counters, and only numbers")
    return row


def _fault(path: Path, error: Exception) -> str:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return f"{path} is missing"
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{path} is damaged ({'.'.join(map(str, first['loc']))}: {first['msg']})"
    return f"{path} is damaged ({'it has no ' * isinstance(error, KeyError)}{error})"
