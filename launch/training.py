"""A whole run, from its checks to its summary. A `Launcher` brings its roles about."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..configs.import_paths import find_user_modules
from ..configs.loading import Overrides, Source, load_config
from ..configs.schema import Config
from ..coordinator.coordinator import Coordinator
from ..core.errors import ConfigError, RunError, describe_error
from ..envs.opening import open_envs
from ..evaluation.role import make_scorer, scored_at_once
from ..evaluation.rounds import finish
from ..processes.interrupts import Interrupts, pausing
from ..processes.logs import logging_to, separate_log, timestamped_handler
from ..processes.watchdog import raising_if_stuck
from ..protocol.messages import Assignment, RunFacts, Score
from ..roles.place import Plan
from ..tracking.provenance import installed_packages
from ..tracking.results import Results
from ..tracking.resumption import Resumption, check_checkpoint, check_environment, open_place
from ..tracking.run_folder import RunFolder
from ..tracking.stored_run import StoredRun
from ..tracking.summary import Summary, describe_scores
from .inline import Inline
from .launchers import ByHand, Launcher, Supervised, serve_alone
from .plan import make_plan
from .preflight.memory import check_fits, describe_memory
from .preflight.origin import Origin
from .preflight.probe import probe
from .preflight.resuming import check_resumption
from .progress import Progress
from .trust import Allow, check_going_on, remember_run

OnEvaluation = Callable[[dict[str, Any]], object]
RunDir = str | os.PathLike[str]
_log = logging.getLogger(__name__)


def train(
    config: Source,
    overrides: Overrides = (),
    *,
    run_dir: RunDir | None = None,
    inline: bool = False,
    quiet: bool = False,
    on_evaluation: OnEvaluation | None = None,
) -> Summary:
    """The same run as `qtroupe train`. Works from a notebook, and from a script with no main guard.

    config: a preset's name, the path of a YAML file, or the same keys as a mapping.
    overrides: `["learner.lr=1e-3"]` or `{"learner.lr": 1e-3}`.
    on_evaluation: gets each evaluation's line of `metrics.jsonl`, and stops the run with True.

    Raises ConfigError for bad input and RunError if the run fails. After Ctrl-C it saves the run
    and then raises KeyboardInterrupt.
    """
    loaded = load_config(config, overrides)
    folder = None if run_dir is None else RunFolder(Path(run_dir))
    if folder:
        folder.check_unused()
    place = folder or run_name(config, loaded)
    return _Session(loaded, quiet, on_evaluation).run(_local(inline), place)


def resume(
    run_dir: RunDir,
    overrides: Overrides = (),
    *,
    inline: bool = False,
    quiet: bool = False,
    on_evaluation: OnEvaluation | None = None,
    allow: Allow = (),
) -> Summary:
    """The same as `qtroupe resume`: goes on with a run. Returns and raises as `train` does.

    allow: modules whose code a run from someone else may call, as in `load_policy`.
    """
    stored = StoredRun(RunFolder(Path(run_dir)))
    config = stored.config.requested(overrides)
    check_going_on(stored, allow)
    return _Session(config, quiet, on_evaluation).run(_local(inline), stored)


def carry_on(config: Config, folder: RunFolder, inline: bool) -> Summary:
    """Starts the run, or goes on with it."""
    place = StoredRun(folder) if folder.holds_run() else folder
    return _Session(config).run(_local(inline), place)


def coordinate(
    source: Source, overrides: Overrides, run_dir: RunDir | None, allow: Allow = ()
) -> Summary:
    """`qtroupe coordinator`, which starts a run or picks up the one that its folder holds."""
    folder = None if run_dir is None else RunFolder(Path(run_dir))
    config, stored = open_place(source, overrides, folder)
    if stored:
        check_going_on(stored, allow, source, overrides)
    return _Session(config).run(ByHand, stored or folder or run_name(source, config))


def watch(
    config: Config, facts: RunFacts, run_dir: Path, seen_enough: Callable[[Coordinator], bool]
) -> None:
    """A run for the sake of its roles' counters, which ends with no evaluation."""
    _Session(config, True, None, seen_enough, facts).run(Supervised, RunFolder(run_dir))


def run_name(source: Source, config: Config) -> str:
    name = config.env.id if isinstance(source, Mapping) else Path(source).stem
    return re.sub(r"[^\w.-]+", "-", name)


def _local(inline: bool) -> type[Launcher]:
    return Inline if inline else Supervised


@dataclass
class _Session:
    """One process's time as a run's coordinator."""

    config: Config
    quiet: bool = False
    on_evaluation: OnEvaluation | None = None
    seen_enough: Callable[[Coordinator], bool] | None = None  # ends a run that is thrown away
    facts: RunFacts | None = None  # if the caller has made the preflight already

    def __post_init__(self) -> None:
        if not (self.on_evaluation is None or callable(self.on_evaluation)):
            raise ConfigError("on_evaluation: should be a function that takes a line of metrics")
        self._interrupts, self._progress = Interrupts(), Progress(self.quiet)
        self._resumption: Resumption | None = None  # to undo, if a stored run's new settings fail
        self._callback_error: BaseException | None = None

    def run(self, kind: type[Launcher], place: StoredRun | RunFolder | str) -> Summary:
        """Sees the run through. `place` is a run to go on with, an unused folder, or a name.

        Raises KeyboardInterrupt if the run was interrupted and saved, and RunError if it failed.
        """
        stored = place if isinstance(place, StoredRun) else None
        find_user_modules()
        with separate_log(), self._interrupts, self._progress, contextlib.ExitStack() as cleanup:
            cleanup.enter_context(logging_to(self._progress))
            launcher = kind(self.config, cleanup, self._interrupts, self._progress)
            if stored:
                cleanup.enter_context(stored.lock())
                stored.survey(archives=False)  # each role names its own
                check_environment(stored, self.config)
                if launcher.starts_roles:  # else the learner may have another folder
                    check_checkpoint(stored, self.config)
            packages = installed_packages()  # while the fork server imports torch
            plan, origin, expectations = self._preflight(launcher, stored)
            config = plan.config.model_copy(update={"cluster": self.config.cluster})
            server = launcher.listen()

            run = place if isinstance(place, StoredRun) else _create(place, config, plan, cleanup)
            folder = run.folder
            if not self.seen_enough:
                remember_run(run, config)
            origin.keep(run)
            cleanup.enter_context(logging_to(timestamped_handler(folder.log_of("coordinator", 0))))
            results = Results(run, plan.agent, origin.archives)
            cleanup.callback(results.close)
            coordinator = Coordinator(
                plan.config, plan.facts, results, server, launcher.starts_roles, launcher.clock
            )
            if coordinator.phase == "ended":
                reason = coordinator.stop_reason
                _log.info("the run has met stop.%s already. Raise or clear that to go on.", reason)
            else:
                results.note_start(packages)
                if self._resumption:
                    self._resumption.begin(config)
                    _log.info("going on from step %s", f"{coordinator.progress['env_steps']:,}")
                _log.info("%s on %s, in %s", config.algorithm.id, config.env.id, folder.path)
                launcher.announce(folder)
                for line in expectations:
                    _log.info("%s", line)
                for warning in plan.facts.algorithm.warnings:
                    _log.warning("warning: %s", warning)
            return self._see_through(launcher, plan, coordinator, folder)

    def _preflight(
        self, launcher: Launcher, stored: StoredRun | None
    ) -> tuple[Plan, Origin, list[str]]:
        """Refuses what does not suit the run or the machine. Also gives what to tell the user."""
        config = self.config.model_copy(update={"cluster": launcher.cluster})
        with launcher.calling_user_code("trial"), self._interrupts.at_once():
            if self.facts:
                plan = make_plan(config, self.facts)
            else:
                plan = launcher.preflight(config, stored and stored.spec)
            if stored:
                self._resumption = check_resumption(plan, stored)
            memory = launcher.expected_memory(plan)
            if launcher.starts_roles:  # else each checks its own machine
                check_fits(plan, memory, stored is not None)
            origin = Origin(plan, stored)
        return plan, origin, [*origin.describe(), describe_memory(plan, memory)]

    def _see_through(
        self, launcher: Launcher, plan: Plan, coordinator: Coordinator, folder: RunFolder
    ) -> Summary:
        interrupts, identity = self._interrupts, folder.read_identity()
        goes_on = functools.partial(self._goes_on, coordinator)
        try:
            with pausing(launcher.process_groups, on_continue=coordinator.discount_pause):
                if coordinator.phase == "ended":
                    serve_alone(coordinator, goes_on)
                else:
                    launcher.run(plan, coordinator, folder, goes_on)
            if not (interrupts.caught or self.seen_enough):
                with interrupts.at_once():  # all is saved
                    _score_what_is_left(launcher, plan, coordinator)
        except KeyboardInterrupt:
            coordinator.interrupt()
        except Exception as error:  # an inline role's, which a debugger should see as it is
            coordinator.fail(describe_error(error), isinstance(error, ConfigError))
            self._conclude(coordinator, folder, identity)
            raise
        summary = self._conclude(coordinator, folder, identity)
        if summary is None or summary.error:
            raise (RunError if summary else ConfigError)(coordinator.error)
        if summary.stop_reason == "interrupted" or interrupts.caught:
            raise KeyboardInterrupt
        self._call_back(coordinator)
        if self._callback_error:
            raise self._callback_error
        return summary

    def _goes_on(self, coordinator: Coordinator) -> bool:
        """Does what lies between two of the coordinator's steps."""
        self._progress.show(coordinator)
        try:
            self._call_back(coordinator)
        except KeyboardInterrupt:  # one that the callback raises is as good as a first Ctrl-C
            if self._interrupts.caught:
                raise
            self._interrupts.caught = True
        if self._interrupts.caught:
            coordinator.interrupt()
        if self.seen_enough and self.seen_enough(coordinator):
            coordinator.dismiss()
        return not coordinator.finished

    def _call_back(self, coordinator: Coordinator) -> None:
        """Gives `on_evaluation` each new line. If it returns True or raises, the run stops."""
        lines = coordinator.results.new_evaluations
        while lines:
            line = lines.popleft()
            if not self.on_evaluation or self._callback_error:
                continue
            try:
                answer = self.on_evaluation(line)
            except (Exception, SystemExit) as error:
                self._callback_error, answer = error, True
            if isinstance(answer, bool | np.bool_) and answer:  # and not a logger's receipt
                coordinator.stop("callback")

    def _conclude(
        self, coordinator: Coordinator, folder: RunFolder, identity: dict[Path, bytes]
    ) -> Summary | None:
        """Writes and reports the results, or takes back a start whose settings did not work."""
        self._interrupts.settle()
        if coordinator.misconfigured:
            if self._resumption:
                coordinator.conclude()
                self._resumption.undo()
            else:
                folder.abandon()
            return None
        folder.restore_identity(identity)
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


def _create(
    place: RunFolder | str, config: Config, plan: Plan, cleanup: contextlib.ExitStack
) -> StoredRun:
    folder = RunFolder.fresh(place) if isinstance(place, str) else place
    cleanup.enter_context(folder.lock())
    folder.create(config, plan.spec)
    return StoredRun(folder)


def _score_what_is_left(launcher: Launcher, plan: Plan, coordinator: Coordinator) -> None:
    """Does the evaluator's last work, if it died at the end or was never started."""
    if coordinator.error or not coordinator.results.final_weights:
        return
    lease = coordinator.roster.starts["evaluator-0"] + 1
    with launcher.calling_user_code("evaluator"):
        while assignment := coordinator.assignment():
            coordinator.add_score(probe(_score, plan, lease, assignment, torch=True))


def _score(plan: Plan, lease: int, assignment: Assignment) -> Score:
    with raising_if_stuck(plan.config.cluster.timeout), contextlib.ExitStack() as cleanup:
        envs = open_envs(*plan.evaluation, scored_at_once(plan), scoring=True)
        cleanup.callback(envs.close)
        return finish(make_scorer(plan, envs, lease).carry_out(assignment, ""))
