"""Keeps steps trained on and steps collected in a fixed ratio."""


class RateLimiter:
    """Each side looks only at the balance so far, never at the size of its next move.

    The learner may go while it is not ahead, and actors until they are `slack` ahead. These
    overlap, so one side can always go, whatever the sizes of batches, blocks and the warm-up.
    """

    def __init__(self, ratio: float | None, warmup: int, slack: float) -> None:
        self.collected = 0
        self.trained = 0
        self._ratio, self._warmup, self._slack = ratio, warmup, slack

    @property
    def warm(self) -> bool:
        return self.collected >= self._warmup

    @property
    def may_insert(self) -> bool:
        if not self.warm or self._ratio is None:
            return True
        return self._ratio * self.collected - self.trained <= self._slack

    @property
    def may_sample(self) -> bool:
        return self.warm and (self._ratio is None or self.trained <= self._ratio * self.collected)
