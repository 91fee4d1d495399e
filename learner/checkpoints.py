"""The learner's checkpoints: the algorithm's modules, its optimisers and the count of updates."""

import logging
import time

from ..core.archive import Archive, ArchiveSeries, DamagedError
from ..core.errors import ConfigError
from .trainer import Trainer

FORMAT = 2
# Format 1 knew only Q-learning's two networks, and Adam.
_FORMER_PREFIXES = {
    "online": "modules/network.",
    "target": "modules/target.network.",
    "adam": "optimizers/main/",
}
_log = logging.getLogger(__name__)


def _upgraded(archive: Archive) -> Archive:
    """A checkpoint of any format, in today's."""
    if "optimizers" in archive.facts:
        return archive
    names = [name.partition("/") for name in archive.arrays]
    arrays = {
        _FORMER_PREFIXES[part] + name: archive.arrays[f"{part}/{name}"] for part, _, name in names
    }
    return Archive(archive.facts | {"optimizers": {}}, arrays)


class Checkpoints:
    """Restores a trainer from the newest whole checkpoint, and saves it `every` so many seconds."""

    def __init__(self, series: ArchiveSeries, every: float, trainer: Trainer) -> None:
        self._series, self._every, self._trainer = series, every, trainer
        self._due_at = time.monotonic() + every
        self._saved_updates: int | None = None

    def restore(self) -> None:
        try:
            saved = self._series.newest(_upgraded)
        except DamagedError as error:
            # Starting afresh unasked would throw days of training away.
            raise ConfigError(
                f"{error}. No checkpoint is whole. Remove {self._series.folder} to train anew."
            ) from None
        if saved:
            self._trainer.import_state(saved)
            self._saved_updates = self._trainer.updates
            _log.info("restored the checkpoint of update %d", self._trainer.updates)

    def step(self) -> None:
        if time.monotonic() < self._due_at:
            return
        try:
            self.save()
        except OSError as error:
            _log.warning("could not write a checkpoint; the earlier ones stand: %s", error)
        self._due_at = time.monotonic() + self._every

    def save(self) -> None:
        if self._saved_updates != self._trainer.updates:
            self._series.add(self._trainer.export_state())
            self._saved_updates = self._trainer.updates
