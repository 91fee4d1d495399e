"""The learner's checkpoints: the algorithm's modules, its optimisers and the count of updates."""

import logging
import time

import torch

from ..agents.algorithm import Algorithm
from ..agents.networks.network import TargetNetwork
from ..core.errors import ConfigError, lost_checkpoint
from ..core.experience import Arrays, Weights
from ..storage.archive import ArchiveSeries, DamagedError
from .trainer import Trainer

_log = logging.getLogger(__name__)


def load_weights(algorithm: Algorithm, weights: Arrays) -> None:
    """Sets the acting network and the targets. Other modules and the optimisers stay new."""
    try:
        arrays = {name: torch.tensor(array) for name, array in weights.items()}
        algorithm.network.load_state_dict(arrays)
    except RuntimeError as error:
        raise ConfigError(f"the run's policy file does not fit its network: {error}") from None
    for module in algorithm.modules():
        if isinstance(module, TargetNetwork):
            module.network.load_state_dict(module.source.state_dict())


class Checkpoints:
    """Restores a trainer from the newest whole checkpoint, and saves it `every` so many seconds."""

    def __init__(self, series: ArchiveSeries, every: float, trainer: Trainer) -> None:
        self._series, self._every, self._trainer = series, every, trainer
        self._due_at = time.monotonic() + every
        self.saved_updates: int | None = None  # of the checkpoint last written or read
        self._failing = False

    def restore(self, had_one: bool = False, policy: Weights | None = None) -> None:
        """Loads the newest checkpoint, or else the run's newest `policy`.

        If the run `had_one` with trained weights, finding none is a loss. That raises ConfigError,
        unless `checkpoint.if_lost` allows it.
        """
        trainer, fault = self._trainer, None
        try:
            if saved := self._series.newest(lambda archive: archive):
                trainer.import_state(saved)
                self.saved_updates = trainer.updates
                _log.info("restored the checkpoint of update %d", trainer.updates)
        except DamagedError as error:
            fault = f"{error}. No checkpoint is whole"
        if had_one and not (fault or trainer.updates):
            fault = f"the run has trained, but {self._series.folder} holds no checkpoint of that"
        if fault and trainer.agent.config.checkpoint.if_lost != "use_policy":
            raise lost_checkpoint(fault)
        reached = policy.version.updates if policy else 0
        fault = fault or f"no checkpoint in {self._series.folder}"
        if policy and reached and not trainer.updates:
            load_weights(trainer.algorithm, policy.arrays)
            trainer.algorithm.updates = reached
            _log.warning("%s. Going on from the policy of update %d.", fault, reached)
        elif reached > trainer.updates:
            text = "the newest checkpoint in %s is of update %d, and the run had reached %d"
            _log.warning(text, self._series.folder, trainer.updates, reached)

    def step(self) -> None:
        if time.monotonic() < self._due_at:
            return
        try:
            self.save()
            self._failing = False
        except OSError as error:
            if not self._failing:
                _log.warning("could not write a checkpoint; the earlier ones stand: %s", error)
            self._failing = True
        self._due_at = time.monotonic() + self._every

    def save(self) -> None:
        if self.saved_updates != self._trainer.updates:
            self._series.folder.mkdir(parents=True, exist_ok=True)  # if it was deleted meanwhile
            self._series.add(self._trainer.export_state())
            self.saved_updates = self._trainer.updates
