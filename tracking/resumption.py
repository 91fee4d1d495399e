"""Going on with a stored run: the checks that come first, and writing its new settings."""

import contextlib
from operator import attrgetter
from pathlib import Path

from ..agents.spec import AgentSpec
from ..configs.changes import describe_changes, load_recorded, refuse_changes
from ..configs.loading import Overrides, Source, read_layers
from ..configs.schema import Config
from ..core.errors import ConfigError, lost_checkpoint
from ..storage.files import user_path
from .policies import same_network
from .run_folder import Marker, RunFolder
from .stored_run import StoredRun
from .warm_start import load_new_config

# What policy files of every format tell about the config.
_POLICY_KEYS = ("algorithm.id", "env.id", "agent.value_rescaling", "agent.reward_clip")


def open_place(
    source: Source, overrides: Overrides, folder: RunFolder | None
) -> tuple[Config, StoredRun | None]:
    """For a command that starts a run or goes on with one: its config, and any stored run."""
    if not (folder and folder.holds_run()):
        return load_new_config(source, overrides), None
    run = StoredRun(folder)
    if isinstance(source, str | Path) and user_path(source).resolve() == folder.config.resolve():
        return run.config.requested(overrides), run
    run.config.check_unedited()
    return load_recorded(read_layers(source, overrides), run.config.trained), run


def check_checkpoint(run: StoredRun, config: Config) -> None:
    """Raises the ConfigError with which a learner in the run's folder would refuse to start."""
    if config.checkpoint.if_lost == "refuse" and (fault := run.checkpoint_fault):
        raise lost_checkpoint(fault)


def check_environment(run: StoredRun, config: Config) -> None:
    """Refuses other `env` settings before they are tried, and so can fail in their own ways."""
    trained = run.config.trained
    run.config.check_changes(trained.model_copy(update={"env": config.env}), trained)


class Resumption:
    """One start of a stored run as `agent`. Raises ConfigError if what is stored does not fit.

    `trained` is the run's config, with the algorithm's defaults for what it does not state.
    """

    def __init__(self, run: StoredRun, agent: AgentSpec, trained: Config) -> None:
        self._run, self._spec = run, agent.env
        self._former: dict[Path, bytes] = {}
        self._text = ""
        run.config.check_changes(agent.config, trained)
        run.check_spec(agent.env)
        if not run.config.recorded:
            self._check_policies(agent)
        if agent.config.replay.alpha != trained.replay.alpha:
            self._check_priorities(agent.config.replay.alpha, trained.replay.alpha)

    def begin(self, config: Config) -> None:
        """Writes the new settings into the run folder."""
        folder = self._run.folder
        self._text = self._run.config.text_for(config)
        self._write(folder.config, self._text.encode())
        # An edit of an older run's file may yet fail, and must then be possible to take back.
        self._write_marker(self._text if self._run.config.recorded else None)
        with contextlib.suppress(OSError):
            self._former[folder.summary] = folder.summary.read_bytes()
        folder.summary.unlink(missing_ok=True)  # it would say that the run is over

    def confirm(self) -> None:
        """Records the settings, with which the run has now trained."""
        self._write_marker(self._text)

    def undo(self) -> None:
        """Puts back the former settings and summary, because the new settings do not work."""
        for path, data in self._former.items():
            self._run.folder.write(path, data)

    def _write_marker(self, record: str | None) -> None:
        marker = Marker(self._run.id, self._spec, record)
        with contextlib.suppress(ConfigError):  # a full disk stops no training
            self._write(self._run.folder.marker, marker.dump())

    def _write(self, path: Path, data: bytes) -> None:
        with contextlib.suppress(OSError):
            former = path.read_bytes()
            if former == data:
                return
            self._former.setdefault(path, former)
        self._run.folder.write(path, data)

    def _check_priorities(self, new: float, old: float) -> None:
        """A snapshot holds priority^α, so replay can apply a new α only if it states the old."""
        for folder, facts in self._run.newest_snapshots():
            if facts["alpha"] is None:
                raise refuse_changes(
                    describe_changes({"replay.alpha": (new, old)}),
                    f"The snapshot in {folder} is from an earlier release. Train on briefly with "
                    "the run's value first, or remove that folder for replay to fill anew.",
                )

    def _check_policies(self, agent: AgentSpec) -> None:
        """An older run's only other word on its settings."""
        for policy in self._run.policies:
            ours, theirs = agent.config, policy.agent.config
            keys = [key for key in _POLICY_KEYS if attrgetter(key)(ours) != attrgetter(key)(theirs)]
            if keys or not same_network(agent.network, policy.agent.network):
                raise ConfigError(
                    f"a run cannot go on with other settings: its policy files have another "
                    f"{' and '.join(keys) or 'agent.network'} than {self._run.folder.config}"
                )
