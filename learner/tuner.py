"""A learner's choices by timing, and their record in its checkpoints."""

import dataclasses
import functools
import logging
from typing import Any

import torch

from ..agents.algorithm import Algorithm
from ..agents.devices import may_mix
from ..agents.graphs.obstacles import graph_obstacles
from ..agents.networks.network import Network
from ..agents.tensors import Tensors
from ..agents.tuning import Tuning, alternatives, learning, tune
from ..configs.schema import Config
from ..processes.machine import processor

_log = logging.getLogger(__name__)


class Tuner:
    """Settles on a `Tuning` once in a run, and again only on another kind of processor.

    Unless `timed`, it only repeats what a checkpoint has. `threads` is the `ThreadTuner`'s choice.
    """

    def __init__(self, config: Config, device: torch.device, timed: bool) -> None:
        self.is_open = device.type == "cpu"
        self.threads: int | None = None
        self._timed, self._chosen = timed, None
        self._setting = f"{processor()}, {device.type}, precision {config.learner.precision}"

    @property
    def record(self) -> dict[str, Any] | None:
        """JSON values for `recall`."""
        chosen = self._chosen and dataclasses.asdict(self._chosen)
        return chosen and {"setting": self._setting, "threads": self.threads, "tuning": chosen}

    def recall(self, record: dict[str, Any] | None) -> None:
        if record and record["setting"] == self._setting:
            self._chosen, self.threads = Tuning(**record["tuning"]), record["threads"]

    def settle(self, algorithm: Algorithm, rows: Tensors, start: Tuning, taped: bool) -> Tuning:
        """The choice, given a first batch's rows, and whether updates will replay from a tape."""
        self.is_open, network = False, algorithm.network
        if self._chosen:
            _log.info("computing as before: %s", self._chosen)
        elif self._timed and isinstance(network, Network):
            # Two passes differ from one where a layer looks at the whole batch, as a user's may.
            transitions = algorithm.items == "transitions" and not (
                graph_obstacles(algorithm) or algorithm.config.agent.network.head
            )
            changes = alternatives(network, may_mix(algorithm.config, network.spec), transitions)
            work = functools.partial(learning, taped=taped)
            self._chosen = tune(network, network.arrange(rows), start, changes, work)
            _log.info("the fastest way here: %s", self._chosen)
        return self._chosen or start
