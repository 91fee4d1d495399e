"""What the user sees of a run: a live panel on a terminal, and plain lines anywhere else."""

import contextlib
import datetime
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..coordinator.coordinator import Coordinator
from ..coordinator.status import bottleneck
from ..core.readable import readable
from ..tracking.metrics import INFO_PREFIX

_PANEL_SECONDS = 0.25
_LINE_SECONDS = 5.0


def describe(coordinator: Coordinator) -> dict[str, str]:
    """The facts to show about a run right now, as text by label."""
    if coordinator.phase == "starting":
        return {"starting": f"waiting for {', '.join(coordinator.roster.missing()) or 'nobody'}"}
    if coordinator.phase != "running":
        return {"stopping": f"{coordinator.stop_reason}; saving and scoring the final weights"}
    row, results = coordinator.progress, coordinator.results
    facts = {
        "time": _duration(coordinator.seconds),
        "steps": f"{row.get('env_steps', 0):,} ({row.get('env_steps_per_second', 0):,.0f}/s)",
        "updates": f"{row.get('updates', 0):,} ({row.get('updates_per_second', 0):,.0f}/s)",
        "train return": readable(row["train_return"]) if "train_return" in row else "-",
        "eval return": "-",
        "waiting": _waiting(coordinator),
        "time left": _time_left(coordinator),
    }
    if "frames" in row:
        facts["steps"] += f", {row['frames']:,} frames"
    if latest := results.latest:
        facts["eval return"] = f"{readable(latest['eval_return'])} at step {latest['env_steps']:,}"
        if best := results.best and results.best.reported:
            facts["eval return"] += f" (best policy {readable(best.mean_return)})"
        name = coordinator.config.evaluation.metric
        if (figure := latest.get(f"{INFO_PREFIX}{name}")) is not None and name:
            facts[f"eval {name}"] = readable(figure)
    return facts


def _waiting(coordinator: Coordinator) -> str:
    """Says who waits for whom."""
    row = coordinator.progress
    if not row["updates"]:
        return "learner for the warm-up"
    return {
        None: "nobody",
        "evaluator": "training for the evaluator",
        "replay": "actors and learner for replay",
        "inference": "actors for an inference server",
        "learner": f"actors for the learner ({row['actors_waiting']:.0%})",
        "actors": f"learner for the actors ({row['learner_waiting']:.0%})",
    }[bottleneck(coordinator.roster, row, coordinator.held)]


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
def outliving_the_reader() -> Iterator[None]:
    """Drops all further output once a terminal or pipe has closed: the run is worth more."""
    try:
        yield
    except OSError:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


class Progress(logging.Handler):
    """Shows a run's progress. As a log handler, it also shows the coordinator's log above that."""

    def __init__(self, quiet: bool) -> None:
        super().__init__(logging.INFO)
        self._quiet = quiet
        self._shown_at, self._shown_phase = 0.0, ""
        self._live = None
        # Two panels would swap `sys.stdout` under each other.
        main = threading.current_thread() is threading.main_thread()
        if not quiet and main and sys.stdout.isatty():
            console = Console()
            if not console.is_dumb_terminal:
                self._live = Live(console=console, auto_refresh=False, transient=True)

    def __enter__(self) -> Self:
        if self._live:
            with outliving_the_reader():
                self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with outliving_the_reader():
                self._live.stop()

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage())

    def say(self, line: str) -> None:
        """Prints a line, above the panel if there is one."""
        with outliving_the_reader():
            if self._live:
                self._live.console.print(Text(line), soft_wrap=True)
            elif not self._quiet:
                print(line, flush=True)

    def show(self, coordinator: Coordinator) -> None:
        """Redraws the panel or prints a progress line, if one is due or the phase has changed."""
        due = time.monotonic() - self._shown_at > (_PANEL_SECONDS if self._live else _LINE_SECONDS)
        if coordinator.phase == "ended" or not (due or coordinator.phase != self._shown_phase):
            return
        self._shown_at, self._shown_phase = time.monotonic(), coordinator.phase
        facts = describe(coordinator)
        if self._live:
            panel = Table.grid(padding=(0, 2))
            for name, fact in facts.items():
                panel.add_row(Text(name, "bold"), Text(fact))
            with outliving_the_reader():
                self._live.update(panel, refresh=True)
        else:
            self.say(" | ".join(f"{name}: {fact}" for name, fact in facts.items()))
