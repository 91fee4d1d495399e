"""A whole run: the coordinator, with its roles as processes, inline, or started by someone else."""

import contextlib
import functools
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from ..configs.cluster import ClusterConfig
from ..configs.import_paths import MAIN, find_user_modules, only_inline
from ..configs.loading import Overrides, Source, load_config
from ..configs.schema import Config
from ..coordinator.coordinator import Coordinator
from ..core.errors import ConfigError, describe_error
from ..core.spec import EnvSpec
from ..processes.interrupts import Interrupts
from ..processes.logs import logging_to, separate_log, timestamped_handler
from ..processes.own_process import tag_descendants
from ..processes.watchdog import AwakeClock
from ..protocol.messages import RunFacts
from ..protocol.sockets import Server
from ..roles.addresses import coordinator_endpoint, open_transport
from ..roles.place import Plan
from ..storage.files import user_path, write_json
from ..tracking.provenance import installed_packages
from ..tracking.results import Results
from ..tracking.resumption import Resumption, check_checkpoint, check_environment, open_place
from ..tracking.run_folder import RunFolder
from ..tracking.stored_run import StoredRun
from ..tracking.summary import Summary
from .callback import Callback, OnEvaluation
from .ending import Ending, Roles
from .forks import open_forks
from .inline import InlineRoles
from .plan import make_plan
from .preflight.memory import check_fits, describe_memory, run_bytes
from .preflight.open_files import check_open_files
from .preflight.origin import Origin
from .preflight.preflight import preflight, preflight_from_spec
from .preflight.probe import probing
from .progress import Progress
from .supervisor import Supervisor
from .trust import Allow, check_going_on, remember_run

Mode = Literal["processes", "inline", "by hand"]
_PROCESSES = {"processes": "supervisor", "inline": "inline", "by hand": "coordinator"}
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
    mode = "inline" if inline else "processes"
    return _Session(loaded, mode, quiet, on_evaluation).run(folder or run_name(config, loaded))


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
    return _Session(config, "inline" if inline else "processes", quiet, on_evaluation).run(stored)


def carry_on(config: Config, folder: RunFolder, inline: bool) -> Summary:
    """Starts the run, or goes on with it."""
    place = StoredRun(folder) if folder.holds_run() else folder
    return _Session(config, "inline" if inline else "processes", False).run(place)


def coordinate(
    source: Source, overrides: Overrides, run_dir: RunDir | None, allow: Allow = ()
) -> Summary:
    """`qtroupe coordinator`, which starts a run or picks up the one that its folder holds."""
    folder = None if run_dir is None else RunFolder(Path(run_dir))
    config, stored = open_place(source, overrides, folder)
    if stored:
        check_going_on(stored, allow, source, overrides)
    return _Session(config, "by hand", False).run(stored or folder or run_name(source, config))


def watch(
    config: Config, facts: RunFacts, run_dir: Path, seen_enough: Callable[[Coordinator], bool]
) -> None:
    """A run for the sake of its roles' counters, which ends with no evaluation."""
    _Session(config, "processes", True, None, seen_enough, facts).run(RunFolder(run_dir))


def run_name(source: Source, config: Config) -> str:
    name = config.env.id if isinstance(source, Mapping) else Path(source).stem
    return re.sub(r"[^\w.-]+", "-", name)


class _RolesByHand:
    """Roles that someone else starts, or none at all where the run is over already."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def run(self, after_step: Callable[[], bool]) -> None:
        coordinator = self._coordinator
        try:
            while after_step():
                coordinator.step(0.05)
        except Exception as error:  # the roles save once they hear of it
            coordinator.fail(f"the coordinator failed: {describe_error(error)}")
            while not coordinator.finished:
                coordinator.step(0.05)

    def process_groups(self) -> list[int]:
        return []

    def close(self) -> None:
        """They leave by themselves, when they hear that the run has ended."""


class _Session:
    """One process's time as a run's coordinator."""

    def __init__(
        self,
        config: Config,
        mode: Mode,
        quiet: bool,
        on_evaluation: OnEvaluation | None = None,
        seen_enough: Callable[[Coordinator], bool] | None = None,
        facts: RunFacts | None = None,
    ) -> None:
        for key, part in config.import_paths:
            if part.module == MAIN and mode != "inline":
                raise ConfigError(only_inline(key, part.id))
        self._config, self._mode, self._seen_enough = config, mode, seen_enough
        self._facts = facts  # if the caller has made the preflight already
        self._progress, self._callback = Progress(quiet), Callback(on_evaluation)
        self._interrupts = Interrupts()
        self._cleanup = contextlib.ExitStack()
        self._resumption: Resumption | None = None

    def run(self, place: StoredRun | RunFolder | str) -> Summary:
        """Sees the run through. `place` is a run to go on with, an unused folder, or a name."""
        config, cleanup = self._config, self._cleanup
        stored = place if isinstance(place, StoredRun) else None
        find_user_modules()
        check_open_files(config, _PROCESSES[self._mode])
        with separate_log(), cleanup:
            cleanup.enter_context(self._interrupts)
            forks = cleanup.enter_context(open_forks(start=self._mode == "processes"))
            if self._mode == "inline":
                tag_descendants()
            cleanup.enter_context(logging_to(self._progress))
            if stored:
                cleanup.enter_context(stored.lock())
                stored.survey(archives=False)  # each role names its own
                check_environment(stored, config)
                if self._mode != "by hand":  # where the learner may have another folder
                    check_checkpoint(stored, config)
            packages = installed_packages()  # while the fork server imports torch
            cluster = self._cluster()
            placed = config.model_copy(update={"cluster": cluster})
            with self._calling_user_code():
                plan = self._plan(placed, stored and stored.spec)
                self._config = config = plan.config.model_copy(update={"cluster": config.cluster})
                memory = self._check(plan, stored)
                origin = Origin(plan, stored)
            if self._mode != "processes":
                forks.pause()  # they were for the probes alone
            transport = cleanup.enter_context(open_transport(cluster))
            server = Server(transport, coordinator_endpoint(cluster))

            stored = place if isinstance(place, StoredRun) else self._create(place, plan)
            folder = stored.folder
            if not self._seen_enough:  # whose run is thrown away
                remember_run(stored, config)
            origin.keep(stored)
            cleanup.enter_context(logging_to(timestamped_handler(folder.log_of("coordinator", 0))))
            results = cleanup.enter_context(
                contextlib.closing(Results(stored, plan.agent, origin.archives))
            )
            clock = (lambda: 0.0) if self._mode == "inline" else AwakeClock()
            coordinator = Coordinator(
                plan.config, plan.facts, results, server, self._mode != "by hand", clock
            )
            self._announce(coordinator, folder, cluster, packages)
            if coordinator.phase != "ended":
                for line in (*origin.describe(), describe_memory(plan, memory)):
                    _log.info("%s", line)
                for warning in plan.facts.algorithm.warnings:
                    _log.warning("warning: %s", warning)

            roles: Roles = _RolesByHand(coordinator)
            if self._mode == "inline" and coordinator.phase != "ended":
                roles = InlineRoles(plan, coordinator, transport, folder, self._interrupts)
            elif self._mode == "processes" and coordinator.phase != "ended":
                roles = Supervisor(coordinator, folder, self._private, forks, server.listen_again)
            ending = Ending(
                plan, coordinator, folder, self._resumption, self._callback, self._mode == "inline"
            )
            return ending.see_through(roles, self._interrupts, self._progress, self._seen_enough)

    def _create(self, place: RunFolder | str, plan: Plan) -> StoredRun:
        folder = RunFolder.fresh(place) if isinstance(place, str) else place
        self._cleanup.enter_context(folder.lock())
        folder.create(self._config, plan.spec)
        return StoredRun(folder)

    def _plan(self, config: Config, stored: EnvSpec | None) -> Plan:
        if self._facts:
            return make_plan(config, self._facts)
        if stored and self._mode == "by hand" and config.env.single_copy:
            # An actor that has outlived the last coordinator holds the only copy.
            return preflight_from_spec(config, stored)
        return preflight(config, self._mode == "inline", stored)

    def _check(self, plan: Plan, stored: StoredRun | None) -> dict[str, float]:
        """Refuses a plan that does not suit the mode, the run or the machine. Gives its memory."""
        if self._mode == "inline" and plan.config.learner.count > 1:
            raise ConfigError("learner.count: an inline run has one process, so it must be 1")
        if stored:
            self._resumption = Resumption(stored, plan.agent, plan.facts.algorithm.defaults)
        memory = run_bytes(plan, self._mode == "inline")
        if self._mode != "by hand":  # where each role checks its own machine
            check_fits(plan, memory, stored is not None)
        return memory

    @contextlib.contextmanager
    def _calling_user_code(self) -> Iterator[None]:
        # An inline run goes on to use what its modules have started.
        timeout = self._config.cluster.timeout
        apart = contextlib.nullcontext() if self._mode == "inline" else probing(timeout)
        with apart, self._interrupts.at_once():
            yield

    @functools.cached_property
    def _private(self) -> Path:
        # Not under TMPDIR, which on clusters can be longer than a socket's path may be.
        folder = tempfile.TemporaryDirectory(prefix="qtroupe-", dir="/tmp")
        return Path(self._cleanup.enter_context(folder))

    def _cluster(self) -> ClusterConfig:
        if self._mode == "by hand":
            return self._config.cluster
        address = "inproc://coordinator"
        if self._mode == "processes":
            address = f"ipc://{self._private}/run"
        return ClusterConfig.model_construct(
            coordinator=address, timeout=self._config.cluster.timeout
        )

    def _announce(
        self,
        coordinator: Coordinator,
        folder: RunFolder,
        cluster: ClusterConfig,
        packages: dict[str, str],
    ) -> None:
        config = self._config
        if coordinator.phase == "ended":
            reason = coordinator.stop_reason
            _log.info("the run has met stop.%s already. Raise or clear that to go on.", reason)
            return
        coordinator.results.note_start(packages)
        if self._resumption:
            self._resumption.begin(config)
            _log.info("going on from step %s", f"{coordinator.progress['env_steps']:,}")
        _log.info("%s on %s, in %s", config.algorithm.id, config.env.id, folder.path)
        self._cleanup.callback(folder.contact.unlink, missing_ok=True)
        if self._mode == "by hand":
            _log.info("listening on %s", coordinator_endpoint(cluster))
        if self._mode != "inline":
            keys = cluster.key_file and str(user_path(cluster.key_file).absolute())
            with contextlib.suppress(OSError):  # only `qtroupe status` needs it
                write_json(folder.contact, {"address": cluster.coordinator, "key_file": keys})
