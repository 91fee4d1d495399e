"""A user's `on_evaluation`, called between the coordinator's steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..coordinator.coordinator import Coordinator
from ..core.errors import ConfigError

OnEvaluation = Callable[[dict[str, Any]], object]


class Callback:
    """Passes it each new evaluation line. If it returns True or raises, the run stops in order."""

    def __init__(self, function: OnEvaluation | None) -> None:
        if not (function is None or callable(function)):
            raise ConfigError("on_evaluation: should be a function that takes a line of metrics")
        self._function = function
        self._error: BaseException | None = None

    def catch_up(self, coordinator: Coordinator) -> None:
        lines = coordinator.results.new_evaluations
        while lines:
            line = lines.popleft()
            if not self._function or self._error:
                continue
            try:
                answer = self._function(line)
            except (Exception, SystemExit) as error:
                self._error, answer = error, True
            if isinstance(answer, bool | np.bool_) and answer:  # and not a logger's receipt
                coordinator.stop("callback")

    def raise_its_error(self) -> None:
        if self._error:
            raise self._error
