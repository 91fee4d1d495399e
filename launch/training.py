"""A whole run: the coordinator, with its roles as processes, inline, or started by someone else."""

import contextlib
import logging
import os
import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Protocol

from ..actors.episodes import finish
from ..configs.loading import Overrides, Source, load_config
from ..configs.schema import Config
from ..core import seeds
from ..core.errors import ConfigError, RunError
from ..envs.opening import probe_env
from ..protocol.sockets import Server, Transport
from .coordinator import Coordinator
from .inline import InlineRoles
from .interrupts import Interrupts
from .logs import logging_to, stamped
from .plan import Plan, make_plan
from .progress import Progress
from .results import Summary
from .role_process import describe_error
from .run_folder import RunFolder
from .supervisor import Supervisor
from .user_modules import find_user_modules
from .workers import open_scorer

Mode = Literal["processes", "inline", "by hand"]
_log = logging.getLogger(__name__)


class Roles(Protocol):
    def start(self) -> None: ...

    def step(self) -> None:
        """Moves the run on, the coordinator included."""

    def close(self) -> None: ...


class _RolesByHand:
    def __init__(self, coordinator: Coordinator, address: str) -> None:
        self._coordinator, self._address = coordinator, address

    def start(self) -> None:
        _log.info("listening on %s", self._address)

    def step(self) -> None:
        self._coordinator.step(0.05)

    def close(self) -> None:
        """They leave by themselves, when they hear that the run has ended."""


def train(
    config: Source,
    overrides: Overrides = (),
    *,
    run_dir: str | os.PathLike[str] | None = None,
    inline: bool = False,
    quiet: bool = False,
) -> Summary:
    """The same run as `qtroupe train`. Works from a notebook, and from a script with no main guard.

    config: a preset's name, the path of a YAML file, or the same keys as a mapping.
    overrides: `["learner.lr=1e-3"]` or `{"learner.lr": 1e-3}`.

    Raises ConfigError for bad input and RunError if the run fails. After Ctrl-C it saves the policy
    and then raises KeyboardInterrupt.
    """
    return coordinate(config, overrides, run_dir, "inline" if inline else "processes", quiet)


def coordinate(
    source: Source,
    overrides: Overrides,
    run_dir: str | os.PathLike[str] | None,
    mode: Mode,
    quiet: bool = False,
) -> Summary:
    config = load_config(source, overrides)
    folder = RunFolder(Path(run_dir)) if run_dir is not None else None
    if folder:
        folder.check_unused()
    find_user_modules()
    with contextlib.ExitStack() as cleanup:
        progress = Progress(quiet)
        cleanup.enter_context(logging_to(progress))
        plan = make_plan(config, probe_env(config.env, seeds.evaluation_seed(config.seed) - 1))
        address = _address(config, mode, cleanup)
        transport = cleanup.enter_context(Transport())
        server = Server(transport, address)

        interrupts = cleanup.enter_context(Interrupts())
        folder = folder or RunFolder.fresh(_run_name(source, config))
        folder.create(config)
        cleanup.enter_context(logging_to(stamped(folder.log_of("coordinator", 0))))
        _log.info("%s on %s, in %s", config.algorithm, config.env.id, folder.path)
        clock = (lambda: 0.0) if mode == "inline" else time.monotonic
        coordinator = Coordinator(plan, folder, server, mode != "by hand", clock)
        cleanup.callback(coordinator.results.close)
        if mode == "inline":
            roles: Roles = InlineRoles(plan, coordinator, transport, address)
        elif mode == "processes":
            roles = Supervisor(coordinator, folder, address)
        else:
            roles = _RolesByHand(coordinator, address)

        try:
            with progress, contextlib.closing(roles):
                _run(coordinator, roles, interrupts, progress)
            if not interrupts.caught:
                interrupts.caught = True  # all is saved, so a signal may stop this at once
                _score_if_nobody_has(plan, coordinator, cleanup)
                interrupts.caught = False
        except KeyboardInterrupt:
            coordinator.interrupt()
        except Exception as error:  # an inline role's, which a debugger should see as it is
            coordinator.fail(describe_error(error), isinstance(error, ConfigError))
            _conclude(coordinator, folder)
            raise
        summary = _conclude(coordinator, folder)
        if summary is None or summary.error:
            raise (RunError if summary else ConfigError)(coordinator.error)
        if summary.stop_reason == "interrupted" or interrupts.caught:
            raise KeyboardInterrupt
        return summary


def _run(
    coordinator: Coordinator, roles: Roles, interrupts: Interrupts, progress: Progress
) -> None:
    roles.start()
    while not coordinator.finished:
        if interrupts.caught:
            coordinator.interrupt()
        roles.step()
        progress.show(coordinator)


def _score_if_nobody_has(
    plan: Plan, coordinator: Coordinator, cleanup: contextlib.ExitStack
) -> None:
    """A run that was started by hand may have no evaluator."""
    results, weights = coordinator.results, coordinator.results.final_weights
    if (
        weights
        and results.final_return is None
        and coordinator.stop_reason not in ("failed", "interrupted")
    ):
        score = finish(open_scorer(plan, cleanup).score(weights, "", final=True))
        results.add_score(score, coordinator.seconds)


def _conclude(coordinator: Coordinator, folder: RunFolder) -> Summary | None:
    if coordinator.misconfigured:
        folder.abandon()
        return None
    summary = coordinator.conclude()
    if summary.error:
        _log.debug("%s", summary.error)
    score = "none" if summary.eval_return is None else f"{summary.eval_return:.4g}"
    _log.info(
        "stopped (%s) after %s steps, %s updates and %.1f s. Best evaluation: %s. The run is in %s",
        summary.stop_reason,
        f"{summary.env_steps:,}",
        f"{summary.updates:,}",
        summary.seconds,
        score,
        folder.path,
    )
    return summary


def _address(config: Config, mode: Mode, cleanup: contextlib.ExitStack) -> str:
    if mode == "by hand":
        return config.cluster.coordinator
    if mode == "inline":
        return "inproc://coordinator"
    # Not under TMPDIR, which on clusters can be longer than the 107 bytes of a socket's path.
    private = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="qtroupe-", dir="/tmp"))
    return f"ipc://{private}/run"


def _run_name(source: Source, config: Config) -> str:
    name = config.env.id if isinstance(source, Mapping) else Path(source).stem
    return re.sub(r"[^\w.-]+", "-", name)
