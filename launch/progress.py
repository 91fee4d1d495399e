"""What the user sees of a run: a live panel on a terminal, and plain lines anywhere else.

Whatever else writes to the terminal, such as a `print` or a debugger, first takes the panel down.
"""

import contextlib
import datetime
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TextIO

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..coordinator.coordinator import Coordinator
from ..coordinator.status import bottleneck, describe_training
from ..core.readable import readable
from ..tracking.metrics import INFO_PREFIX, Row

_PANEL_SECONDS = 0.25
_LINE_SECONDS = 5.0
_DEBUGGERS = ("bdb", "pdb")


def describe(coordinator: Coordinator) -> dict[str, str]:
    """The facts to show about a run right now, as text by label."""
    if coordinator.phase == "starting":
        return {"starting": f"waiting for {', '.join(coordinator.roster.missing()) or 'nobody'}"}
    if coordinator.phase != "running":
        return {"stopping": f"{coordinator.stop_reason}; saving and scoring the final weights"}
    row = coordinator.progress
    facts = {
        "time": _duration(coordinator.seconds),
        "steps": f"{row.get('env_steps', 0):,} ({row.get('env_steps_per_second', 0):,.0f}/s)",
        "updates": f"{row.get('updates', 0):,} ({row.get('updates_per_second', 0):,.0f}/s)",
        **(_against_opponents if coordinator.yardstick else _returns)(coordinator),
        "waiting": _waiting(coordinator),
        "time left": _time_left(coordinator),
    }
    if "frames" in row:
        facts["steps"] += f", {row['frames']:,} frames"
    return facts


def _returns(coordinator: Coordinator) -> dict[str, str]:
    results = coordinator.results
    facts = {"train return": describe_training(coordinator.progress) or "-", "eval return": "-"}
    if latest := results.latest:
        best = results.best and results.best.reported
        facts["eval return"] = _at_step(latest, "eval_return", best and best.mean_return)
        name = coordinator.config.evaluation.metric
        if (figure := latest.get(f"{INFO_PREFIX}{name}")) is not None and name:
            facts[f"eval {name}"] = readable(figure)
    return facts


def _against_opponents(coordinator: Coordinator) -> dict[str, str]:
    """The scores of a game with opposed sides, whose return in training shows no progress."""
    results, name = coordinator.results, coordinator.yardstick["metric"]
    best = results.best and results.best.reported
    facts = (
        {name: _at_step(results.latest, INFO_PREFIX + name, best and best.metric)} if name else {}
    )
    label = f"return against {', '.join(coordinator.yardstick['opponents'])}"
    return facts | {label: readable(results.latest["eval_return"]) if results.latest else "-"}


def _at_step(latest: Row | None, name: str, best: float | None) -> str:
    if not latest or name not in latest:
        return "-"
    text = f"{readable(latest[name])} at step {latest['env_steps']:,}"
    return text if best is None else f"{text} (best policy {readable(best)})"


def _waiting(coordinator: Coordinator) -> str:
    """Says who waits for whom."""
    row = coordinator.progress
    if not row["updates"]:
        awaited = "first rollouts" if coordinator.items == "rollouts" else "warm-up"
        return f"learner for the {awaited}"
    extra = f"; {row['learner_ahead']:.0%} of updates are extra" if "learner_ahead" in row else ""
    return {
        None: "nobody",
        "evaluator": "training for the evaluator",
        "replay": "actors and learner for replay",
        "inference": "actors for an inference server",
        "learner": f"actors for the learner ({row['actors_waiting']:.0%})",
        "actors": f"learner for the actors ({row['learner_waiting']:.0%}{extra})",
    }[bottleneck(coordinator.roster, row, coordinator.held, coordinator.turns)]


def _time_left(coordinator: Coordinator) -> str:
    """Estimates the time until the first stop rule is met, or says what the run waits for."""
    stop, row = coordinator.config.stop, coordinator.progress
    estimates = [stop.seconds - coordinator.seconds] if stop.seconds else []
    if stop.env_steps and row.get("env_steps"):
        estimates.append((stop.env_steps - row["env_steps"]) * row["seconds"] / row["env_steps"])
    if estimates:
        early = stop.eval_return is not None or stop.eval_metric is not None
        return "at most " * early + _duration(min(estimates))
    if stop.eval_metric is not None:
        return f"until {coordinator.config.evaluation.metric} reaches {stop.eval_metric:g}"
    if stop.eval_return is not None:
        return f"until a return of {readable(stop.eval_return, 6)}"
    return "-" if stop.env_steps else "until Ctrl-C"


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(max(0, seconds), 1e10))))


@contextlib.contextmanager
def outliving_the_reader(stream: TextIO | None = None) -> Iterator[None]:
    """Drops all further output once a terminal or pipe has closed: the run is worth more."""
    try:
        yield
    except OSError:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), (stream or sys.stdout).fileno())


class _SharedStream:
    """Stands in for a standard stream, and gives what is written to `write` instead."""

    def __init__(self, stream: TextIO, write: Callable[[TextIO, str], None]) -> None:
        self._stream, self._write = stream, write

    def write(self, text: str) -> int:
        self._write(self._stream, text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Progress(logging.Handler):
    """Shows a run's progress. As a log handler, it also shows the coordinator's log above that.

    As a context manager, it takes over the standard streams. Each line that the main thread then
    prints starts with the name of the `speaker`, if there is one.
    """

    def __init__(self, quiet: bool) -> None:
        super().__init__(logging.INFO)
        self.speaker: str | None = None
        self._quiet, self._stdout, self._cleanup = quiet, sys.stdout, contextlib.ExitStack()
        self._shown_at, self._shown_phase = 0.0, ""
        self._writing = threading.RLock()
        self._console: Console | None = None  # on a terminal
        self._panel: Live | None = None  # while it is on the screen
        self._open_line: tuple[TextIO, str] | None = None  # an unfinished one's stream and prefix
        self._prompted_at: float | None = None

    def __enter__(self) -> Self:
        if _in_main_thread():  # two runs would swap the streams under each other
            if not self._quiet and sys.stdout.isatty():
                console = Console(file=sys.stdout)
                self._console = None if console.is_dumb_terminal else console
            for name in ("stdout", "stderr"):
                self._cleanup.callback(setattr, sys, name, stream := getattr(sys, name))
                setattr(sys, name, stream and _SharedStream(stream, self._pass_on))
        return self

    def __exit__(self, *_: object) -> None:
        self._make_room()
        self.speaker = None
        self._cleanup.close()

    @contextlib.contextmanager
    def speaking(self, speaker: str) -> Iterator[None]:
        former, self.speaker = self.speaker, speaker
        try:
            yield
        finally:
            self.speaker = former

    def take_debugger_seconds(self) -> float:
        """How long ago a debugger first spoke since the last call, or 0 if none has."""
        prompted_at, self._prompted_at = self._prompted_at, None
        return time.monotonic() - prompted_at if prompted_at else 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())

    def show(self, coordinator: Coordinator) -> None:
        """Redraws the panel or prints a progress line, if one is due or the phase has changed."""
        pause = _PANEL_SECONDS if self._console else _LINE_SECONDS
        due = time.monotonic() - self._shown_at > pause or coordinator.phase != self._shown_phase
        taken_down = self._console and not (self._panel or self._open_line)
        if coordinator.phase == "ended" or not (due or taken_down):
            return
        self._shown_at, self._shown_phase = time.monotonic(), coordinator.phase
        facts = describe(coordinator)
        if not self._console:
            self._say(" | ".join(f"{name}: {fact}" for name, fact in facts.items()))
            return
        table = Table.grid(padding=(0, 2))
        for name, fact in facts.items():
            table.add_row(Text(name, "bold"), Text(fact))
        with self._writing, outliving_the_reader():
            if not self._panel:
                self._make_room()
                self._panel = Live(
                    console=self._console,
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._panel.start()
            self._panel.update(table, refresh=True)

    def _say(self, line: str) -> None:
        if not self._quiet:
            with self._writing, outliving_the_reader():
                self._make_room()
                print(line, file=self._stdout, flush=True)

    def _pass_on(self, stream: TextIO, text: str) -> None:
        """Writes what others print. A debugger's text goes out as it is."""
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        debugging = any(module in _DEBUGGERS for module in modules)
        if debugging:
            self._prompted_at = self._prompted_at or time.monotonic()
        prefix = f"[{self.speaker}] " if self.speaker and _in_main_thread() else ""
        with self._writing, outliving_the_reader(stream):
            if debugging or not (prefix or self._console):
                self._make_room()
                stream.write(text)
                return
            for line in text.splitlines(keepends=True):
                if self._open_line != (stream, prefix):
                    self._make_room()
                    stream.write(prefix)
                stream.write(line)
                self._open_line = None if line[-1] in "\r\n" else (stream, prefix)
            stream.flush()

    def _make_room(self) -> None:
        """Takes the panel down, or ends a line that was left unfinished."""
        panel, line, self._panel, self._open_line = self._panel, self._open_line, None, None
        with outliving_the_reader():
            if panel:
                panel.stop()
            if line:
                print(file=line[0], flush=True)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
