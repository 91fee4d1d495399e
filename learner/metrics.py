"""The metrics that an algorithm's loss returns, as counters for the coordinator."""

import functools
import logging
import math
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..agents.algorithm import Histogram
from ..agents.shapes import describe
from ..agents.tensors import Tensors
from ..core.errors import ConfigError
from ..core.experience import Arrays
from ..protocol.messages import HISTOGRAM, METRIC_COUNT, METRIC_SUM
from ..storage.archive import strip_prefix

MAX_METRICS, MAX_HISTOGRAMS = 100, 16
_BINS = 30  # as many as TensorBoard draws
_NAME = re.compile(r"[\w./ -]{1,64}")
_log = logging.getLogger(__name__)


class Metrics:
    """Each scalar's sum and count over all updates, and each histogram of the newest update.

    `owner` names the algorithm.
    """

    def __init__(self, owner: str) -> None:
        self.counters: dict[str, float] = {}
        self._source = f"{owner}.loss"
        self._names: tuple[set[str], set[str]] = set(), set()  # of scalars, and of histograms
        self._warn_once = functools.cache(_log.warning)

    def as_tensors(self, metrics: Any, device: torch.device) -> Tensors:
        """Checks one update's metrics. A scalar stays one, and a histogram becomes a row."""
        if not isinstance(metrics, dict):
            raise self._mistake(f"its metrics should be a dict, not {describe(metrics)}")
        return {name: self._as_tensor(name, value, device) for name, value in metrics.items()}

    def add(self, metrics: Arrays) -> None:
        counters = self.counters.copy()  # the heartbeat's thread may be reading the old ones
        for name, array in metrics.items():
            if array.ndim:
                row = array.tolist() if np.isfinite(array).all() else []  # as it had no values
                counters |= {f"{HISTOGRAM}/{name}/{i:02}": one for i, one in enumerate(row)}
            elif math.isfinite(value := float(array)):
                counters[METRIC_SUM + name] = counters.get(METRIC_SUM + name, 0) + value
                counters[METRIC_COUNT + name] = counters.get(METRIC_COUNT + name, 0) + 1
            else:
                self._warn_once(f"the metric {name} was {value}. Such values are left out.")
        self.counters = counters

    def means(self) -> dict[str, float]:
        """Of the scalars, over all updates so far."""
        counts = strip_prefix(METRIC_COUNT.removesuffix("/"), self.counters)
        return {name: self.counters[METRIC_SUM + name] / count for name, count in counts.items()}

    def _as_tensor(self, name: str, value: Any, device: torch.device) -> Tensor:
        is_histogram = isinstance(value, Histogram)
        if name not in (names := self._names[is_histogram]):
            if not (isinstance(name, str) and _NAME.fullmatch(name)):
                raise self._mistake(
                    f"a metric's name should be up to 64 letters, digits, spaces or any of _./-, "
                    f"not {name!r}"
                )
            if len(names) == (most := MAX_HISTOGRAMS if is_histogram else MAX_METRICS):
                kind = "histograms" if is_histogram else "metrics"
                raise ConfigError(f"{self._source} may give {most} {kind}, and {name} is one more")
            names.add(name)
        if is_histogram:
            return self._binned(name, value).to(device)
        if not (isinstance(value, int | float) or getattr(value, "shape", None) == ()):
            raise self._mistake(f"the metric {name} should be a scalar, not {describe(value)}")
        if isinstance(value, Tensor):
            return value.detach().to(device, torch.float32)
        return torch.full((), float(value), device=device)  # a graph cannot copy from the host

    def _binned(self, name: str, histogram: Histogram) -> Tensor:
        """The least and the greatest of the finite values, and the counts of the bins between."""
        values, where = histogram.values, histogram.where
        if not isinstance(values, Tensor):
            raise self._mistake(f"the histogram {name} should be of a tensor: {describe(values)}")
        values = values.detach().float()
        if where is not None:
            if not (isinstance(where, Tensor) and where.shape == values.shape[: where.dim()]):
                raise self._mistake(
                    f"`where` of the histogram {name} should have the first axes of its values, "
                    f"{describe(values)}, and is {describe(where)}"
                )
            where = where.bool().reshape(where.shape + (1,) * (values.dim() - where.dim()))
            values = values.where(where, math.nan)
        values = torch.cat([values.flatten(), values.new_full((1,), math.nan)])  # never empty
        counted = values.isfinite()
        low, high = values.where(counted, math.inf).amin(), values.where(counted, -math.inf).amax()
        bins = ((values - low) / (high - low) * _BINS).nan_to_num().clamp(0, _BINS - 1).long()
        counts = values.new_zeros(_BINS).scatter_add(0, bins, counted.float())
        return torch.cat([low[None], high[None], counts])

    def _mistake(self, text: str) -> ConfigError:
        return ConfigError(f"{self._source}: {text}")
