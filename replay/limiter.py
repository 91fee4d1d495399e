"""Keeps steps trained on and steps collected in a fixed ratio."""

_UNLIMITED = 1e15


class RateLimiter:
    """Says when actors may insert and the learner may sample, to hold the replay ratio.

    Each side looks only at the balance so far, never at the size of its next move. The learner may
    go while it is not ahead, and actors until they are `slack` ahead. These overlap, so one side
    can always go, whatever the sizes of batches, blocks and the warm-up.
    """

    def __init__(self, ratio: float | None, warmup: int, slack: float) -> None:
        self.collected = 0
        self.trained = 0
        self._ratio, self._warmup, self._slack = ratio, warmup, slack

    @property
    def warm(self) -> bool:
        """Whether the warm-up's steps have been collected."""
        return self.collected >= self._warmup

    @property
    def owed(self) -> float:
        """Steps that the learner has yet to train on. With no ratio, it is never done."""
        return _UNLIMITED if self._ratio is None else self._ratio * self.collected - self.trained

    @property
    def may_insert(self) -> bool:
        # One of several shards is trained on before it has filled the whole warm-up by itself.
        filling = not self.warm and not self.trained
        return self._ratio is None or filling or self.owed <= self._slack

    @property
    def may_sample(self) -> bool:
        return self.warm and self.owed >= 0
