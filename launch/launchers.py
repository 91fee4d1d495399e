"""How a run's roles come about: as processes of this machine, by hand, or inline (`inline.py`)."""

import contextlib
import logging
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path

from ..configs.cluster import ClusterConfig
from ..configs.import_paths import MAIN, only_inline
from ..configs.schema import Config
from ..coordinator.coordinator import Coordinator
from ..core.errors import ConfigError, describe_error
from ..core.spec import EnvSpec
from ..processes.interrupts import Interrupts
from ..processes.watchdog import AwakeClock
from ..protocol.sockets import Server
from ..roles.addresses import coordinator_endpoint, open_transport
from ..roles.place import Plan
from ..storage.files import user_path, write_json
from ..tracking.run_folder import RunFolder
from .forks import open_forks
from .preflight.memory import run_bytes
from .preflight.open_files import check_open_files
from .preflight.preflight import preflight, preflight_from_spec
from .preflight.probe import probing
from .progress import Progress
from .supervisor import Supervisor

GoesOn = Callable[[], bool]  # is called between the coordinator's steps, until it gives False
_log = logging.getLogger(__name__)


class Launcher(ABC):
    """All in which one way to start a run differs from another. It lasts until `cleanup` closes."""

    name: str  # of this process, in messages
    starts_roles = True

    def __init__(
        self,
        config: Config,
        cleanup: contextlib.ExitStack,
        interrupts: Interrupts,
        progress: Progress,
    ) -> None:
        self._cleanup, self._interrupts, self._progress = cleanup, interrupts, progress
        self.clock: Callable[[], float] = AwakeClock()  # which times the roles' silences
        self.cluster = config.cluster
        check_open_files(config, self.name)
        self._prepare(config)

    @abstractmethod
    def run(self, plan: Plan, coordinator: Coordinator, folder: RunFolder, goes_on: GoesOn) -> None:
        """Moves the run on, the coordinator included, and leaves no role behind."""

    def calling_user_code(self, speaker: str) -> contextlib.AbstractContextManager[None]:
        """A block in which `probe` may run the user's code, which then prints as `speaker`."""
        return probing(self.cluster.timeout, speaker)

    def preflight(self, config: Config, stored: EnvSpec | None) -> Plan:
        return preflight(config, stored=stored)

    def expected_memory(self, plan: Plan) -> dict[str, float]:
        return run_bytes(plan)

    def listen(self) -> Server:
        """Opens the coordinator's socket."""
        self._transport = self._cleanup.enter_context(open_transport(self.cluster))
        self._server = Server(self._transport, coordinator_endpoint(self.cluster))
        return self._server

    def announce(self, folder: RunFolder) -> None:
        """Tells `qtroupe status` where the coordinator is."""
        keys = self.cluster.key_file and str(user_path(self.cluster.key_file).absolute())
        self._cleanup.callback(folder.contact.unlink, missing_ok=True)
        with contextlib.suppress(OSError):
            write_json(folder.contact, {"address": self.cluster.coordinator, "key_file": keys})

    def process_groups(self) -> list[int]:
        """Those of the roles that a terminal's signals do not reach."""
        return []

    def _prepare(self, config: Config) -> None:
        """Refuses a config that cannot run this way, and chooses the `cluster`."""
        for key, part in config.import_paths:
            if part.module == MAIN:
                raise ConfigError(only_inline(key, part.id))

    def _meet_at(self, address: str) -> None:
        timeout = self.cluster.timeout
        self.cluster = ClusterConfig.model_construct(coordinator=address, timeout=timeout)


class Supervised(Launcher):
    """Starts a process for each role, with their sockets in a private folder."""

    name = "supervisor"
    _supervisor: Supervisor | None = None

    def run(self, plan: Plan, coordinator: Coordinator, folder: RunFolder, goes_on: GoesOn) -> None:
        self._supervisor = Supervisor(
            coordinator, folder, self._private, self._forks, self._server.listen_again
        )
        with contextlib.closing(self._supervisor):
            self._supervisor.run(goes_on)

    def process_groups(self) -> list[int]:
        return self._supervisor.process_groups() if self._supervisor else []

    def _prepare(self, config: Config) -> None:
        super()._prepare(config)
        self._forks = self._cleanup.enter_context(open_forks())
        # Not under TMPDIR, which on clusters can be longer than a socket's path may be.
        private = tempfile.TemporaryDirectory(prefix="qtroupe-", dir="/tmp")
        self._private = Path(self._cleanup.enter_context(private))
        self._meet_at(f"ipc://{self._private}/run")


class ByHand(Launcher):
    """Waits for roles that someone else starts. They leave when they hear that the run is over."""

    name, starts_roles = "coordinator", False

    def run(self, plan: Plan, coordinator: Coordinator, folder: RunFolder, goes_on: GoesOn) -> None:
        serve_alone(coordinator, goes_on)

    @contextlib.contextmanager
    def calling_user_code(self, speaker: str) -> Iterator[None]:
        with open_forks(start=False) as forks:
            with super().calling_user_code(speaker):
                yield
            forks.close()  # they were for the probes alone

    def preflight(self, config: Config, stored: EnvSpec | None) -> Plan:
        if stored and config.env.single_copy:
            # An actor that has outlived the last coordinator holds the only copy.
            return preflight_from_spec(config, stored)
        return super().preflight(config, stored)

    def announce(self, folder: RunFolder) -> None:
        _log.info("listening on %s", coordinator_endpoint(self.cluster))
        super().announce(folder)


def serve_alone(coordinator: Coordinator, goes_on: GoesOn) -> None:
    """Steps a coordinator whose roles are not this process's to start."""
    try:
        while goes_on():
            coordinator.step(0.05)
    except Exception as error:  # the roles save once they hear of it
        coordinator.fail(f"the coordinator failed: {describe_error(error)}")
        while not coordinator.finished:
            coordinator.step(0.05)
