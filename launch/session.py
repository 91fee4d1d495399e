"""A whole run as its coordinator's process sees it, from the first checks to the summary."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..configs.cluster import ClusterConfig
from ..configs.import_paths import MAIN, find_user_modules, only_inline
from ..configs.schema import Config
from ..coordinator.coordinator import Coordinator
from ..core.errors import ConfigError, RunError, describe_error
from ..envs.opening import open_envs
from ..evaluation.role import make_scorer, scored_at_once
from ..evaluation.rounds import finish
from ..processes.interrupts import Interrupts, pausing
from ..processes.logs import logging_to, separate_log, timestamped_handler
from ..processes.watchdog import AwakeClock
from ..protocol.messages import Assignment, GetRivals, Rivals, RunFacts, Score
from ..protocol.sockets import Server
from ..roles.addresses import coordinator_endpoint, open_transport
from ..roles.place import Plan
from ..storage.files import user_path, write_json
from ..tracking.provenance import installed_packages
from ..tracking.results import Results
from ..tracking.resumption import Resumption, check_checkpoint, check_environment
from ..tracking.run_folder import RunFolder
from ..tracking.stored_run import StoredRun
from ..tracking.summary import Summary, describe_scores
from .forks import open_forks
from .plan import make_plan
from .preflight.memory import check_fits, check_open_files, describe_memory, run_bytes
from .preflight.origin import Origin
from .preflight.preflight import check_resumption, preflight, preflight_from_spec, show_warnings
from .preflight.probe import probe, probing
from .progress import Progress
from .trust import remember_run

OnEvaluation = Callable[[dict[str, Any]], object]
STEP_SECONDS = 0.05  # for which the coordinator waits for a message
_log = logging.getLogger(__name__)


@dataclass
class Session:
    """One process's time as a run's coordinator, with roles that someone else starts.

    `Supervisor` and `Inline` also bring the roles about.
    """

    config: Config
    quiet: bool = False
    on_evaluation: OnEvaluation | None = None
    seen_enough: Callable[[Coordinator], bool] | None = None  # ends a run with no last evaluation
    facts: RunFacts | None = None  # if the caller has made the preflight already
    unwritten: frozenset[str] = frozenset()  # as in `Layers`

    name = "coordinator"  # of this process, in messages
    starts_roles = inline = False

    def __post_init__(self) -> None:
        if not (self.on_evaluation is None or callable(self.on_evaluation)):
            raise ConfigError("on_evaluation: should be a function that takes a line of metrics")
        self._interrupts, self._progress = Interrupts(), Progress(self.quiet)
        self._cleanup, self._cluster = contextlib.ExitStack(), self.config.cluster
        self._clock: Callable[[], float] = AwakeClock()  # which times the roles' silences
        self._resumption: Resumption | None = None  # to undo, if a stored run's new settings fail
        self._callback_error: BaseException | None = None

    def run(self, place: StoredRun | RunFolder | str) -> Summary:
        """Sees the run through. `place` is a run to go on with, an unused folder, or a name.

        Raises KeyboardInterrupt if the run was interrupted and saved, and RunError if it failed.
        """
        stored = place if isinstance(place, StoredRun) else None
        find_user_modules()
        with separate_log(), self._interrupts, self._progress, self._cleanup as cleanup:
            cleanup.enter_context(logging_to(self._progress))
            check_open_files(self.config, self.name)
            for key, part in self.config.import_paths:
                if part.module == MAIN and not self.inline:
                    raise ConfigError(only_inline(key, part.id))
            if address := self._prepare():
                timeout = self._cluster.timeout
                self._cluster = ClusterConfig.model_construct(coordinator=address, timeout=timeout)
            if stored:
                cleanup.enter_context(stored.lock())
                stored.survey(archives=False)  # each role names its own
                check_environment(stored, self.config)
                if self.starts_roles:  # else the learner may have another folder
                    check_checkpoint(stored, self.config)
            packages = installed_packages()  # while the fork server imports torch
            with self._calling_user_code("trial"), self._interrupts.at_once():
                self._plan = plan = self._preflight(stored)
                if stored:
                    self._resumption = check_resumption(plan, stored)
                memory = run_bytes(plan, self.inline)
                if self.starts_roles:  # else each checks its own machine
                    check_fits(plan, memory, stored is not None)
                origin = Origin(plan, stored)
            config = plan.config.model_copy(update={"cluster": self.config.cluster})
            self._transport = cleanup.enter_context(open_transport(self._cluster))
            self._server = Server(self._transport, coordinator_endpoint(self._cluster))

            run = place if isinstance(place, StoredRun) else self._create(place, config)
            self._folder = folder = run.folder
            if not self.seen_enough:
                remember_run(run, config)
            origin.keep(run)
            cleanup.enter_context(logging_to(timestamped_handler(folder.log_of("coordinator", 0))))
            results = Results(run, plan.agent, origin.archives)
            cleanup.callback(results.close)
            self._coordinator = coordinator = Coordinator(
                plan.config, plan.facts, results, self._server, self.starts_roles, self._clock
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
                self._announce()
                for line in [*origin.describe(), describe_memory(plan, memory)]:
                    _log.info("%s", line)
                show_warnings([plan])
            return self._see_through()

    def _prepare(self) -> str | None:
        """Comes before the preflight. Returns the coordinator's address, if not the config's."""

    def _run_roles(self) -> None:
        """Moves the run on, the coordinator included, and leaves no role of its own behind."""
        try:
            while self._goes_on():
                self._coordinator.step(STEP_SECONDS)
        except Exception as error:  # the roles save once they hear of it
            self._coordinator.fail(f"the coordinator failed: {describe_error(error)}")
            while not self._coordinator.finished:
                self._coordinator.step(STEP_SECONDS)

    def _process_groups(self) -> list[int]:
        """Those of the roles that a terminal's signals do not reach."""
        return []

    @contextlib.contextmanager
    def _calling_user_code(self, speaker: str) -> Iterator[None]:
        """A block in which `probe` may run the user's code, which then prints as `speaker`.

        An inline run calls it here, since it goes on to use what the user's modules have started.
        """
        with open_forks(start=False) as forks:
            with self._progress.speaking(speaker) if self.inline else probing(speaker):
                yield
            if not self.starts_roles:  # they were for the probes alone
                forks.close()

    def _preflight(self, stored: StoredRun | None) -> Plan:
        config = self.config.model_copy(update={"cluster": self._cluster})
        spec = stored and stored.spec
        if self.facts:
            return make_plan(config, self.facts)
        if spec and config.env.single_copy and not self.starts_roles:
            # An actor that has outlived the last coordinator holds the only copy.
            return preflight_from_spec(config, spec, stored)
        return preflight(config, self.inline, stored, self.unwritten)

    def _create(self, place: RunFolder | str, config: Config) -> StoredRun:
        folder = RunFolder.fresh(place) if isinstance(place, str) else place
        self._cleanup.enter_context(folder.lock())
        folder.create(config, self._plan.spec)
        return StoredRun(folder)

    def _announce(self) -> None:
        """Tells `qtroupe status` where the coordinator is."""
        cluster, contact = self._cluster, self._folder.contact
        if not self.starts_roles:
            _log.info("listening on %s", coordinator_endpoint(cluster))
        keys = cluster.key_file and str(user_path(cluster.key_file).absolute())
        self._cleanup.callback(contact.unlink, missing_ok=True)
        with contextlib.suppress(OSError):
            if self.inline:  # nobody can reach it, but an earlier start may have left an address
                contact.unlink()
            else:
                write_json(contact, {"address": cluster.coordinator, "key_file": keys})

    def _see_through(self) -> Summary:
        interrupts, coordinator = self._interrupts, self._coordinator
        identity = self._folder.read_identity()
        try:
            with pausing(self._process_groups, on_continue=coordinator.discount_pause):
                if coordinator.phase == "ended":  # it only sends away any role that still waits
                    Session._run_roles(self)
                else:
                    self._run_roles()
            if not (interrupts.caught or self.seen_enough):
                with interrupts.at_once():  # all is saved
                    self._score_what_is_left()
        except KeyboardInterrupt:
            coordinator.interrupt()
        except Exception as error:  # an inline role's, which a debugger should see as it is
            coordinator.fail(describe_error(error), isinstance(error, ConfigError))
            self._conclude(identity)
            raise
        summary = self._conclude(identity)
        if summary is None or summary.error:
            raise (RunError if summary else ConfigError)(coordinator.error)
        if summary.stop_reason == "interrupted" or interrupts.caught:
            raise KeyboardInterrupt
        self._call_back()
        if self._callback_error:
            raise self._callback_error
        return summary

    def _goes_on(self) -> bool:
        """Does what lies between two of the coordinator's steps."""
        coordinator = self._coordinator
        self._progress.show(coordinator)
        try:
            self._call_back()
        except KeyboardInterrupt:  # one that the callback raises is as good as a first Ctrl-C
            if self._interrupts.caught:
                raise
            self._interrupts.caught = True
        if self._interrupts.caught:
            coordinator.interrupt()
        if self.seen_enough and self.seen_enough(coordinator):
            coordinator.dismiss()
        return not coordinator.finished

    def _call_back(self) -> None:
        """Gives `on_evaluation` each new line. If it returns True or raises, the run stops."""
        lines = self._coordinator.results.new_evaluations
        while lines:
            line = lines.popleft()
            if not self.on_evaluation or self._callback_error:
                continue
            try:
                answer = self.on_evaluation(line)
            except (Exception, SystemExit) as error:
                self._callback_error, answer = error, True
            if isinstance(answer, bool | np.bool_) and answer:  # and not a logger's receipt
                self._coordinator.stop("callback")

    def _score_what_is_left(self) -> None:
        """Does the evaluator's last work, if it died at the end or was never started."""
        coordinator, plan = self._coordinator, self._plan
        if coordinator.error or not coordinator.results.final_weights:
            return
        lease = coordinator.roster.starts["evaluator-0"] + 1
        with self._calling_user_code("evaluator"):
            while task := coordinator.assignment():
                rivals = coordinator.results.pool.answer(GetRivals(for_rating=True))
                score = probe(_score, plan.config, plan, lease, task, rivals, torch=True)
                coordinator.add_score(score)

    def _conclude(self, identity: dict[Path, bytes]) -> Summary | None:
        """Writes and reports the results, or takes back a start whose settings did not work."""
        coordinator, folder = self._coordinator, self._folder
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
            describe_scores(summary.as_stored() | coordinator.yardstick),
            folder.path,
        )
        return summary


def _score(_: Config, plan: Plan, lease: int, assignment: Assignment, rivals: Rivals) -> Score:
    envs = open_envs(*plan.evaluation, scored_at_once(plan), scoring=True)
    with contextlib.closing(envs):
        return finish(make_scorer(plan, envs, lease, rivals).carry_out(assignment, ""))
