"""The metrics that an algorithm's loss returns, as running totals for the coordinator."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..agents.shapes import describe
from ..core.errors import ConfigError
from ..protocol.messages import METRIC_COUNT, METRIC_SUM
from ..storage.archive import strip_prefix

MAX_METRICS = 100
_NAME = re.compile(r"[\w./ -]{1,64}")
_log = logging.getLogger(__name__)


class MetricTotals:
    """Each metric's sum, and the number of updates that gave it. `owner` names the algorithm."""

    def __init__(self, owner: str) -> None:
        self.counters: dict[str, float] = {}
        self._source = f"{owner}.loss"
        self._names: set[str] = set()
        self._not_finite: set[str] = set()

    def as_tensors(self, metrics: Any, device: torch.device) -> list[Tensor]:
        """Checks one update's metrics, and gives each as one float32 on the device."""
        if not isinstance(metrics, dict):
            raise ConfigError(
                f"{self._source}: its metrics should be a dict, not {describe(metrics)}"
            )
        tensors = []
        for name, value in metrics.items():
            if name not in self._names:
                self._admit(name)
            if not (isinstance(value, int | float) or getattr(value, "shape", None) == ()):
                raise ConfigError(
                    f"{self._source}: the metric {name} should be a scalar, not {describe(value)}"
                )
            if isinstance(value, Tensor):
                tensors.append(value.detach().to(device, torch.float32)[None])
            else:  # filled on the device, since a CUDA graph cannot copy from the host
                tensors.append(torch.full((1,), float(value), device=device))
        return tensors

    def add(self, names: Sequence[str], values: Sequence[float]) -> None:
        counters = self.counters.copy()  # the heartbeat's thread may be reading the old ones
        for name, value in zip(names, values, strict=True):
            if math.isfinite(value):
                counters[METRIC_SUM + name] = counters.get(METRIC_SUM + name, 0) + value
                counters[METRIC_COUNT + name] = counters.get(METRIC_COUNT + name, 0) + 1
            elif name not in self._not_finite:
                self._not_finite.add(name)
                _log.warning("the metric %s was %s. Such values are left out.", name, value)
        self.counters = counters

    def means(self) -> dict[str, float]:
        """Over all updates so far."""
        counts = strip_prefix(METRIC_COUNT.removesuffix("/"), self.counters)
        return {name: self.counters[METRIC_SUM + name] / count for name, count in counts.items()}

    def _admit(self, name: Any) -> None:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ConfigError(
                f"{self._source}: a metric's name should be up to 64 letters, digits, spaces or "
                f"any of _./-, not {name!r}"
            )
        if len(self._names) == MAX_METRICS:
            raise ConfigError(
                f"{self._source} may give {MAX_METRICS} metrics, and {name} is one more"
            )
        self._names.add(name)
