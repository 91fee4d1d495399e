"""The learner's loop for rollouts, which trains on each batch that its rounds give."""

from typing import Any

from ..agents.batch import ALONE
from ..core.experience import Layout
from ..core.rollouts import RolloutChunk
from ..processes.stopwatch import WAITING
from ..storage.archive import Archive
from .learner import BaseLearner
from .rollouts import RolloutTrainer, join_rollouts
from .rounds import RolloutSource


class RolloutLearner(BaseLearner):
    """Trains on the batches of a `source`, which the first learner has, and gives to the others."""

    _waits_for_scores = False  # the actors do, and a round must know of that

    def __init__(
        self, trainer: RolloutTrainer, source: RolloutSource | None, layout: Layout, *parts: Any
    ) -> None:
        super().__init__(trainer, *parts)
        self._trainer, self._source, self._layout = trainer, source, layout
        self._chunks: list[RolloutChunk] = []

    def counters(self) -> dict[str, float]:
        if self._source is None:
            return super().counters()
        own = {"late_steps": self._source.late_steps, "trained_steps": self._trainer.trained_steps}
        return super().counters() | own

    def _train(self, timeout: float) -> None:
        if self._source and not self._chunks:
            self._chunks = self._source.next(timeout)
        ready = bool(self._chunks or not self._source)
        if self._group:
            ready = self._group.agree(1, ready, timeout * ready, self._progress()) is not None
        self._watch.lap(WAITING)
        if ready:
            self._update(1)

    def _update(self, share: float) -> None:
        chunks, self._chunks, watch = self._chunks, [], self._watch
        arrays = join_rollouts(chunks, self._layout) if chunks else {}
        if self._group:
            arrays = self._group.first_learners(Archive({}, arrays)).arrays
        watch.lap("unpacking")
        for _ in self._trainer.train(arrays, self._group or ALONE):
            watch.lap("updating")
            if self._publisher:
                self._publisher.serve()
                watch.lap("weights")
            self._before_update()
        if self._tuner:
            self._tuner.count_update()
        watch.lap("updating")
