"""Sees a run through to its end, whatever asks for that, and turns the end into a result."""

import contextlib
import logging
from collections.abc import Callable
from typing import Protocol

from ..coordinator.coordinator import Coordinator
from ..core.errors import ConfigError, RunError, describe_error
from ..envs.opening import open_envs
from ..evaluation.role import make_scorer, scored_at_once
from ..evaluation.rounds import finish
from ..processes.interrupts import Interrupts, pausing
from ..processes.watchdog import raising_if_stuck
from ..protocol.messages import Assignment, Score
from ..roles.place import Plan
from ..tracking.resumption import Resumption
from ..tracking.run_folder import RunFolder
from ..tracking.summary import Summary, describe_scores
from .callback import Callback
from .preflight.probe import probe, probing
from .progress import Progress

_log = logging.getLogger(__name__)


class Roles(Protocol):
    """A run's roles, as processes, inline, or started by someone else."""

    def run(self, after_step: Callable[[], bool]) -> None:
        """Moves the run on, the coordinator included, for as long as `after_step` returns True."""

    def process_groups(self) -> list[int]:
        """Those that a terminal's signals do not reach."""
        ...

    def close(self) -> None: ...


class Ending:
    """Runs the roles until the coordinator has finished, and writes and reports the results.

    `resumption` is that of a stored run, which is undone if its new settings do not work.
    """

    def __init__(
        self,
        plan: Plan,
        coordinator: Coordinator,
        folder: RunFolder,
        resumption: Resumption | None,
        callback: Callback,
        inline: bool,
    ) -> None:
        self._plan, self._coordinator, self._folder = plan, coordinator, folder
        self._resumption, self._callback = resumption, callback
        self._inline, self._identity = inline, folder.read_identity()

    def see_through(
        self,
        roles: Roles,
        interrupts: Interrupts,
        progress: Progress,
        seen_enough: Callable[[Coordinator], bool] | None,
    ) -> Summary:
        """Raises KeyboardInterrupt if the run was interrupted and saved, RunError if it failed."""
        coordinator = self._coordinator

        def goes_on() -> bool:
            progress.show(coordinator)
            try:
                self._callback.catch_up(coordinator)
            except KeyboardInterrupt:  # one that the callback raises is as good as a first Ctrl-C
                if interrupts.caught:
                    raise
                interrupts.caught = True
            if interrupts.caught:
                coordinator.interrupt()
            if seen_enough and seen_enough(coordinator):
                coordinator.dismiss()
            return not coordinator.finished

        try:
            pauses = pausing(roles.process_groups, on_continue=coordinator.discount_pause)
            with progress, contextlib.closing(roles), pauses:
                roles.run(goes_on)
            if not (interrupts.caught or seen_enough):
                with interrupts.at_once():  # all is saved
                    self._score_if_nobody_has()
        except KeyboardInterrupt:
            coordinator.interrupt()
        except Exception as error:  # an inline role's, which a debugger should see as it is
            coordinator.fail(describe_error(error), isinstance(error, ConfigError))
            self._conclude(interrupts)
            raise
        summary = self._conclude(interrupts)
        if summary is None or summary.error:
            raise (RunError if summary else ConfigError)(coordinator.error)
        if summary.stop_reason == "interrupted" or interrupts.caught:
            raise KeyboardInterrupt
        self._callback.catch_up(coordinator)
        self._callback.raise_its_error()
        return summary

    def _score_if_nobody_has(self) -> None:
        """Scores what is left, if the evaluator died at the end or was never started."""
        coordinator = self._coordinator
        if coordinator.error or not coordinator.results.final_weights:
            return
        lease = coordinator.roster.starts["evaluator-0"] + 1
        timeout = self._plan.config.cluster.timeout
        with contextlib.nullcontext() if self._inline else probing(timeout):
            while assignment := coordinator.assignment():
                coordinator.add_score(probe(_score, self._plan, lease, assignment, torch=True))

    def _conclude(self, interrupts: Interrupts) -> Summary | None:
        interrupts.settle()
        coordinator, folder = self._coordinator, self._folder
        if coordinator.misconfigured:
            if self._resumption:
                coordinator.conclude()
                self._resumption.undo()
            else:
                folder.abandon()
            return None
        folder.restore_identity(self._identity)
        if self._resumption and coordinator.has_run:
            self._resumption.confirm()
        summary = coordinator.conclude()
        if summary.error:
            _log.debug("%s", summary.error)
        _log.info(
            "stopped (%s) after %s steps, %s updates and %.1f s. Scores: %s. The run is in %s",
            summary.stop_reason,
            f"{summary.env_steps:,}",
            f"{summary.updates:,}",
            summary.seconds,
            describe_scores(summary.as_stored()),
            folder.path,
        )
        return summary


def _score(plan: Plan, lease: int, assignment: Assignment) -> Score:
    with raising_if_stuck(plan.config.cluster.timeout), contextlib.ExitStack() as cleanup:
        envs = open_envs(*plan.evaluation, scored_at_once(plan), scoring=True)
        cleanup.callback(envs.close)
        return finish(make_scorer(plan, envs, lease).carry_out(assignment, ""))
